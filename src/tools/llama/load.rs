//! The parts of a command that the ladder leaves alone, in the estimate's terms.

use anyhow::Result;

use super::args::Args;
use super::build::Build;
use super::devices::GpusInUse;
use super::flags::Role;
use super::models::Models;
use super::settings::Slots;
use super::speculation;
use crate::estimate::ggml::{Load, Spread};
use crate::request::MAX_CONTEXT;

const OVERRIDES: [Role; 4] = [Role::Override, Role::AllExperts, Role::Experts, Role::FeedForward];

pub fn describe(args: &Args, build: &Build, models: &Models, slots: Slots, devices: &mut GpusInUse) -> Result<Load> {
    let mut load = Load {
        spread: devices.spread(args)?,
        overrides: devices.overrides(args, &OVERRIDES, &models.main)?,
        unified: slots.unified,
        full_windows: args.is_on(Role::FullWindows) == Some(true),
        op_offload: args.is_on(Role::OpOffload) != Some(false),
        mapped: is_mapped(args),
        embeddings: args.last(Role::Embeddings).is_some(),
        projector: models.projector.clone(),
        adapters: models.adapters.clone(),
        image_tokens: args.number(Role::ImageTokens, -1..=MAX_CONTEXT as i64)?.filter(|&n| n > 0).map(|n| n as u64),
        ..Load::new(build.number, models.main.clone(), Vec::new())
    };
    match args.text(Role::LazyMode) {
        Some("on") => load.lazy_above = 0,
        Some("off") => load.lazy_above = u64::MAX,
        _ => {}
    }
    speculation::add(&mut load, args, build, models, devices)?;
    if load.projector.is_some() && args.is_on(Role::ProjectorOnGpu) != Some(false) {
        load.projector_gpu = devices.projector_gpu(args, build.with_role(Role::ProjectorDevice).is_some())?;
    }
    let row_shares =
        if load.spread == Spread::Rows && devices.own > 0 { Some(devices.row_shares(args)?) } else { None };
    load.gpus = devices.gpus();
    let share_of =
        |shares: &[(usize, f32)], gpu| shares.iter().find(|share| share.0 == gpu).map_or(0.0, |share| share.1);
    load.row_split = row_shares.map(|shares| (0..load.gpus.len()).map(|gpu| share_of(&shares, gpu)).collect());
    Ok(load)
}

fn is_mapped(args: &Args) -> bool {
    let copied = args.is_on(Role::Mmap) == Some(false) || args.is_on(Role::DirectIo) == Some(true);
    let locked = args.is_on(Role::Mlock) == Some(true);
    !copied && !locked && matches!(args.text(Role::LoadMode), None | Some("auto" | "mmap"))
}
