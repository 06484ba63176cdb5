//! The parts of a command that the ladder leaves alone, in the estimate's terms.

use anyhow::Result;

use super::args::Args;
use super::build::Build;
use super::devices::GpusInUse;
use super::flags::Role;
use super::models::Models;
use super::settings::{self, Slots};
use crate::estimate::ggml::{Draft, Load};
use crate::request::{MAX_CONTEXT, MAX_SLOTS};
use crate::size::{LARGEST, MIB};

const OVERRIDES: [Role; 4] = [Role::Override, Role::AllExperts, Role::Experts, Role::FeedForward];
const DRAFT_OVERRIDES: [Role; 3] = [Role::DraftOverride, Role::DraftAllExperts, Role::DraftExperts];
const MOST_MIB: i64 = (LARGEST / MIB) as i64;

pub fn describe(args: &Args, build: &Build, models: &Models, slots: Slots, devices: &mut GpusInUse) -> Result<Load> {
    // The newest release's defaults stand in where there is no `--help` to read them from.
    let number = |role, most: i64, newest: i64| {
        let default = build.with_role(role).map(|_| build.default_number(role).unwrap_or(newest));
        anyhow::Ok(args.number(role, -1..=most)?.or(default).unwrap_or(0).max(0) as u64)
    };
    let drafts_itself = args.all(Role::DraftKind).any(|given| given.value.to_string_lossy().contains("draft-mtp"));
    let draft_tokens = number(Role::DraftTokens, MAX_SLOTS.into(), 3)? as u32;
    let mut load = Load {
        spread: devices.spread(args)?,
        overrides: devices.overrides(args, &OVERRIDES, &models.main)?,
        unified: slots.unified,
        full_windows: args.is_on(Role::FullWindows) == Some(true),
        op_offload: args.is_on(Role::OpOffload) != Some(false),
        mapped: is_mapped(args),
        embeddings: args.last(Role::Embeddings).is_some(),
        prompt_cache: number(Role::PromptCache, MOST_MIB, 8192)? * MIB,
        checkpoints: number(Role::Checkpoints, MAX_SLOTS.into(), 32)? as u32,
        projector: models.projector.clone(),
        adapters: models.adapters.clone(),
        self_draft_tokens: drafts_itself.then_some(draft_tokens),
        extra_bytes: number(Role::ExpertCache, MOST_MIB, 0)? * MIB,
        ..Load::new(build.number, models.main.clone(), Vec::new())
    };
    load.draft = draft(args, build, models, &load, devices)?;
    load.gpus = devices.gpus();
    Ok(load)
}

fn is_mapped(args: &Args) -> bool {
    let copied = args.is_on(Role::Mmap) == Some(false) || args.is_on(Role::DirectIo) == Some(true);
    let locked = args.is_on(Role::Mlock) == Some(true);
    !copied && !locked && matches!(args.text(Role::LoadMode), None | Some("auto" | "mmap"))
}

fn draft(
    args: &Args,
    build: &Build,
    models: &Models,
    main: &Load,
    devices: &mut GpusInUse,
) -> Result<Option<Box<Draft>>> {
    let Some(model) = &models.draft else { return Ok(None) };
    let follows_main = args.text(Role::SplitMode) == Some("none") && args.last(Role::DraftDevices).is_none();
    let gpu_indices =
        if follows_main { (0..devices.own).collect() } else { devices.select(args.last(Role::DraftDevices))? };
    let mut overrides = devices.overrides(args, &DRAFT_OVERRIDES, model)?;
    for rule in &mut overrides {
        rule.gpu = rule.gpu.and_then(|gpu| gpu_indices.iter().position(|&own| own == gpu));
    }
    let gpus = devices.gpus();
    let load = Load {
        overrides,
        unified: main.unified,
        full_windows: main.full_windows,
        op_offload: main.op_offload,
        mapped: main.mapped,
        ..Load::new(build.number, model.clone(), gpu_indices.iter().map(|&index| gpus[index].clone()).collect())
    };
    Ok(Some(Box::new(Draft {
        load,
        gpu_layers: settings::layers(args, Role::DraftLayers)?
            .unwrap_or(settings::default_layers(build))
            .min(model.layers),
        gpu_indices,
        cache: Some(settings::cache_types(args, Role::DraftCacheKey, Role::DraftCacheValue)?),
        context: args.number(Role::DraftContext, 0..=MAX_CONTEXT as i64)?.filter(|&n| n > 0).map(|n| n as u64),
    })))
}
