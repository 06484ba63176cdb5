//! What the ladder may change in a command, given the flags that this build has.

use anyhow::{Context, Result};

use super::args::Args;
use super::build::Build;
use super::flags::Role;
use super::settings::{self, Slots};
use crate::estimate::ggml::{Load, Spread};
use crate::request::{AllowedChanges, ContextLimits, Fitter, Flash, MAX_CONTEXT, Origin, Settings, USUAL_FIT_MARGIN};
use crate::size::MIB;
use crate::tools::ggml::{self, CONTEXT_STEP};

const DEFAULT_FIT_TARGET_MIB: u32 = (USUAL_FIT_MARGIN / MIB) as u32;

pub fn changes(args: &Args, build: &Build, load: &Load, asked: &Settings, slots: Slots) -> Result<AllowedChanges> {
    let has = |role| build.with_role(role).is_some();
    let on_gpu = !load.gpus.is_empty();
    let context_typed = args.last(Role::Context).or(args.last(Role::ContextPerSlot)).is_some();
    let context_origin = if context_typed { Origin::Typed } else { Origin::Default };
    let moves_experts = on_gpu && (has(Role::Experts) || has(Role::Override));
    let is_untyped = |role| has(role) && args.last(role).is_none();
    let per_slot = args.number(Role::ContextPerSlot, 0..=MAX_CONTEXT as i64)?.filter(|&tokens| tokens > 0);
    // Only typed slots count as asking for more than one request can use.
    let (cap, typed_slots) =
        (slot_cap(args, build, load), if slots.origin == Origin::Typed { slots.count.into() } else { 1 });
    Ok(AllowedChanges {
        split: has(Role::Split) && load.spread == Spread::Layers,
        flash: has(Role::Flash) && load.supports_flash() && args.is_on(Role::Flash) != Some(false),
        context: Some(ContextLimits { origin: context_origin, divided: slots.divided, step: CONTEXT_STEP }),
        useful_context: cap.map(|tokens| tokens.saturating_mul(typed_slots)),
        longest_request: cap.into_iter().chain(per_slot.map(|tokens| tokens as u64)).min(),
        least_context: args.number(Role::FitContext, 0..=MAX_CONTEXT as i64)?.filter(|_| !context_typed).unwrap_or(0)
            as u64,
        slots: has(Role::Slots).then_some(slots.origin),
        caches: if has(Role::CacheKey) && has(Role::CacheValue) { load.smaller_caches() } else { Vec::new() },
        caches_need_flash: true,
        experts: if moves_experts { load.model.expert_blocks } else { 0 },
        feed_forward: if has(Role::FeedForward) { ggml::feed_forward_blocks(load) } else { 0 },
        expert_cache: on_gpu && has(Role::ExpertCache),
        // An input to embed must fit one batch.
        batch: (has(Role::MicroBatch) && !load.embeddings).then_some(ggml::batch_limits(load)),
        projector: on_gpu && load.projector.is_some() && has(Role::ProjectorOnGpu),
        draft: on_gpu && has(Role::DraftDevices) && load.draft_can_move(),
        draft_cache: has(Role::DraftCacheKey) && asked.flash != Flash::Off && load.draft_cache_can_shrink(),
        prompt_cache: is_untyped(Role::PromptCache),
        checkpoints: is_untyped(Role::Checkpoints),
        layers: on_gpu && has(Role::Layers),
        cache_to_ram: on_gpu && has(Role::CacheOnGpu),
        fitter: fitter(args, build, load, asked)?,
        ..AllowedChanges::default()
    })
}

/// Recent builds cap each slot at the trained length.
fn slot_cap(args: &Args, build: &Build, load: &Load) -> Option<u64> {
    let trained = load.model.trained_context;
    (build.engine().caps_slot_context && trained > 0 && args.last(Role::Rope).is_none()).then_some(trained)
}

/// `--fit` decides only what the command leaves open.
fn fitter(args: &Args, build: &Build, load: &Load, asked: &Settings) -> Result<Option<Fitter>> {
    let is_off = build.with_role(Role::Fit).is_none() || args.is_on(Role::Fit) == Some(false);
    if is_off || load.gpus.is_empty() || load.spread == Spread::Tensors {
        return Ok(None);
    }
    let spread_is_open = load.gpus.len() == 1 || (asked.split.is_none() && load.spread == Spread::Layers);
    let context = args.number(Role::Context, 0..=i64::MAX)?;
    Ok(Some(Fitter {
        margins: margins(args, load.gpus.len())?,
        projector_margin: 0,
        margins_are_typed: args.last(Role::FitTarget).is_some(),
        adjustable_gpus: usize::MAX,
        is_forced: false,
        places_layers: settings::layers(args, Role::Layers)?.is_none() && load.overrides.is_empty() && spread_is_open,
        // Until `-c 0` came to mean "the trained length, and keep it", it was the same as no `-c`.
        shortens_context: context.is_none() || (context == Some(0) && !build.engine().fit_keeps_zero_context),
    }))
}

/// One value serves every GPU. A shorter list leaves the rest at the default.
fn margins(args: &Args, gpus: usize) -> Result<Vec<u64>> {
    let mut mib = vec![DEFAULT_FIT_TARGET_MIB];
    if let Some(given) = args.last(Role::FitTarget) {
        let values: Result<_, _> = given.text()?.split([',', '/']).map(|text| text.trim().parse()).collect();
        mib = values.ok().with_context(|| format!("{given} is not a list of MiB"))?;
    }
    mib.resize(gpus, if let [only] = mib[..] { only } else { DEFAULT_FIT_TARGET_MIB });
    Ok(mib.into_iter().map(|mib| u64::from(mib) * MIB).collect())
}
