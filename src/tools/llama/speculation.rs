//! What `--spec-type` and the draft's flags ask for, in the estimate's terms.

use anyhow::Result;

use super::args::Args;
use super::build::Build;
use super::devices::GpusInUse;
use super::flags::Role;
use super::models::Models;
use super::settings;
use crate::estimate::ggml::{Draft, Load, Spread};
use crate::model::file_name::HEAD_MARKS;
use crate::request::{MAX_BATCH, MAX_CONTEXT, MAX_SLOTS};

const OVERRIDES: [Role; 3] = [Role::DraftOverride, Role::DraftAllExperts, Role::DraftExperts];
/// The defaults of `--spec-draft-n-max`, and of the longest guess from n-grams (common/common.h).
const DRAFT_TOKENS: i64 = 3;
const NGRAM_TOKENS: u32 = 64;

pub fn kinds(args: &Args) -> Vec<&str> {
    let lists = args.all(Role::DraftKind).filter_map(|given| given.value.to_str());
    let by_default = args.last(Role::DraftByDefault).map(|_| "ngram-mod");
    lists.flat_map(|list| list.split(',')).filter(|kind| *kind != "none").chain(by_default).collect()
}

/// The heads that serve these kinds. DFlash has several variants, which share its files' mark.
pub fn head_marks(kinds: &[&str]) -> Vec<&'static str> {
    let serves = |mark: &str, kind: &str| {
        kind.contains(mark.trim_end_matches('-')) || (mark, kind) == ("dflash-", "draft-lilicorr")
    };
    HEAD_MARKS.into_iter().filter(|mark| kinds.iter().any(|kind| serves(mark, kind))).collect()
}

pub fn add(load: &mut Load, args: &Args, build: &Build, models: &Models, devices: &mut GpusInUse) -> Result<()> {
    let kinds = kinds(args);
    let typed = args.number(Role::DraftTokens, -1..=MAX_SLOTS.into())?;
    let tokens = typed.or(build.default_number(Role::DraftTokens)).unwrap_or(DRAFT_TOKENS).max(0) as u32;
    // Where no kind is named, a draft with prediction blocks is taken for a head.
    let is_head = models.draft.as_ref().is_some_and(|model| model.blocks.iter().any(|block| block.predicts));
    let predicts = kinds.contains(&"draft-mtp") || kinds.is_empty() && is_head && build.engine().finds_draft_heads;

    load.self_draft_tokens = predicts.then_some(tokens);
    load.self_draft_cache = settings::cache_types(args, Role::DraftCacheKey, Role::DraftCacheValue)?;
    load.drafted_tokens = if models.draft.is_some() { tokens } else { 0 };
    load.ngram_tokens = if kinds.iter().any(|kind| kind.starts_with("ngram")) { NGRAM_TOKENS } else { 0 };
    load.draft_batch = args.number(Role::DraftBatch, 0..=MAX_BATCH.into())?.filter(|&n| n > 0).map(|n| n as u32);
    load.draft = draft(args, build, models, load, devices)?;
    Ok(())
}

fn draft(
    args: &Args,
    build: &Build,
    models: &Models,
    main: &Load,
    devices: &mut GpusInUse,
) -> Result<Option<Box<Draft>>> {
    let Some(model) = &models.draft else { return Ok(None) };
    let follows_main = args.last(Role::DraftDevices).is_none()
        && (args.text(Role::SplitMode) == Some("none") || build.engine().draft_follows_devices);
    let gpu_indices =
        if follows_main { (0..devices.own).collect() } else { devices.select(args.last(Role::DraftDevices))? };
    let mut overrides = devices.overrides(args, &OVERRIDES, model)?;
    for rule in &mut overrides {
        rule.gpu = rule.gpu.and_then(|gpu| gpu_indices.iter().position(|&own| own == gpu));
    }
    let gpus = devices.gpus();
    let load = Load {
        spread: if main.spread == Spread::Tensors && gpu_indices.len() > 1 { main.spread } else { Spread::Layers },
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
        cache: Some(main.self_draft_cache),
        context: args.number(Role::DraftContext, 0..=MAX_CONTEXT as i64)?.filter(|&n| n > 0).map(|n| n as u64),
    })))
}
