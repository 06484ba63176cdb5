//! The settings that a command runs with, once the build's defaults are filled in.

use anyhow::{Context, Result, bail};

use super::args::Args;
use super::build::Build;
use super::flags::Role;
use crate::model::Model;
use crate::request::{CacheType, CacheTypes, Flash, MAX_BATCH, MAX_CONTEXT, MAX_SLOTS, Origin, Settings};
use crate::tools::ggml::{DEFAULT_BATCH, DEFAULT_CHECKPOINTS, DEFAULT_PROMPT_CACHE_MIB};

/// `n_batch` in common/common.h.
const DEFAULT_LOGICAL_BATCH: i64 = 2048;
/// What an automatic slot count comes to (tools/server/server.cpp).
const AUTOMATIC_SLOTS: u32 = 4;

/// How the slots share the cache.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub count: u32,
    pub origin: Origin,
    /// One pool for all.
    pub unified: bool,
    /// Each slot may use only its part of the context, even of one pool.
    pub divided: bool,
    /// Before -1 stood for an automatic count, 1 did, unless `-kvu` came with it.
    one_is_automatic: bool,
}

impl Slots {
    pub fn read(args: &Args, build: &Build) -> Result<Self> {
        let typed = args.number(Role::Slots, -1..=MAX_SLOTS.into())?.filter(|&count| count > 0);
        let asked_unified = args.is_on(Role::Unified) == Some(true);
        let default = build.default_number(Role::Slots).filter(|&count| count > 0).or(build.is_chat.then_some(1));
        let one_is_automatic = default.is_some() && !build.is_chat && build.engine().automatic_slots && !asked_unified;
        let automatic = typed.or(default).is_none_or(|count| count == 1 && one_is_automatic);
        let unified = automatic || asked_unified || !build.engine().streams;
        Ok(Self {
            count: if automatic { AUTOMATIC_SLOTS } else { typed.unwrap_or(1) as u32 },
            origin: if automatic { Origin::Default } else { Origin::Typed },
            unified,
            divided: !unified || !build.engine().shares_unified_cache,
            one_is_automatic,
        })
    }

    /// Whether a written `count` needs `-kvu` beside it to mean what the plan means.
    pub fn need_unifying(self, count: u32) -> bool {
        if count == 1 { self.one_is_automatic } else { self.origin == Origin::Default }
    }
}

/// All but the split and the experts, which depend on the devices.
pub fn asked(args: &Args, build: &Build, model: &Model, slots: Slots) -> Result<Settings> {
    let logical = args.number(Role::Batch, 1..=MAX_BATCH.into())?.unwrap_or(DEFAULT_LOGICAL_BATCH);
    let physical = args.number(Role::MicroBatch, 0..=MAX_BATCH.into())?.unwrap_or(DEFAULT_BATCH.into());
    // The newest release's defaults stand in where there is no `--help` to read them from.
    let limit = |role, most: u32, newest: u32| {
        let default = build.with_role(role).map(|_| build.default_number(role).unwrap_or(newest.into()));
        anyhow::Ok(args.number(role, -1..=most.into())?.or(default).unwrap_or(0).max(0) as u32)
    };
    Ok(Settings {
        prompt_cache_mib: limit(Role::PromptCache, i32::MAX as u32, DEFAULT_PROMPT_CACHE_MIB)?,
        checkpoints: limit(Role::Checkpoints, MAX_SLOTS, DEFAULT_CHECKPOINTS)?,
        context: context(args, build, model, slots)?,
        slots: slots.count,
        cache: cache_types(args, Role::CacheKey, Role::CacheValue)?,
        flash: flash(args, build)?,
        batch: if physical == 0 { logical } else { physical.min(logical) } as u32,
        gpu_layers: layers(args, Role::Layers)?.unwrap_or(default_layers(build)).min(model.layers),
        expert_cache_mib: args.number(Role::ExpertCache, 0..=i32::MAX.into())?.unwrap_or(0) as u32,
        cache_on_gpu: args.is_on(Role::CacheOnGpu) != Some(false),
        projector_on_gpu: args.is_on(Role::ProjectorOnGpu) != Some(false)
            && args.text(Role::ProjectorDevice) != Some("none"),
        ..Settings::default()
    })
}

fn context(args: &Args, build: &Build, model: &Model, slots: Slots) -> Result<u64> {
    let read = |role| args.number(role, 0..=MAX_CONTEXT as i64);
    let per_slot = read(Role::ContextPerSlot)?.map(|tokens| tokens * i64::from(slots.count));
    // The fitter does not run with a split by tensors.
    let fits = args.is_on(Role::Fit) != Some(false) && args.text(Role::SplitMode) != Some("tensor");
    let fitter_multiplies = fits && build.engine().fit_multiplies_context && !slots.unified;
    let tokens = match read(Role::Context)?.or(per_slot).or(build.default_number(Role::Context)) {
        Some(tokens @ 1..) => tokens as u64,
        _ if fitter_multiplies => model.trained_context * u64::from(slots.count),
        _ => model.trained_context,
    };
    Ok(tokens.clamp(1, MAX_CONTEXT))
}

pub fn cache_types(args: &Args, key: Role, value: Role) -> Result<CacheTypes> {
    let read = |role| match args.last(role) {
        Some(given) => CacheType::named(given.text()?).with_context(|| format!("{given} is not a cache type")),
        None => Ok(CacheType::F16),
    };
    Ok(CacheTypes { key: read(key)?, value: read(value)? })
}

fn flash(args: &Args, build: &Build) -> Result<Flash> {
    Ok(match (args.last(Role::Flash), args.is_on(Role::Flash)) {
        (_, Some(true)) => Flash::On,
        (_, Some(false)) => Flash::Off,
        (Some(given), None) if given.value == "auto" || given.value == "-1" => Flash::Auto,
        (Some(given), None) => bail!("{given} is not on, off or auto"),
        (None, _) if build.default_of(Role::Flash) == Some("on") => Flash::On,
        (None, _) if !build.engine().uses_gpu_by_default => Flash::Off,
        (None, _) => Flash::Auto,
    })
}

/// `None`: left to the build's default, or to its fitter.
pub fn layers(args: &Args, role: Role) -> Result<Option<u32>> {
    let count = match args.text(role) {
        Some("auto") => None,
        Some("all") => Some(i64::MAX),
        _ => args.number(role, i64::MIN..=i64::MAX)?.filter(|&count| count != -1),
    };
    Ok(count.map(|count| count.try_into().unwrap_or(u32::MAX)))
}

/// Old builds offload nothing unless asked, except to Metal.
pub fn default_layers(build: &Build) -> u32 {
    if !build.engine().uses_gpu_by_default && !cfg!(target_os = "macos") { 0 } else { u32::MAX }
}
