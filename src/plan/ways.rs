//! The ladder's order is fixed until weights must move. Then each way of moving them is tried, and the fastest wins.

use super::ladder::{self, Way};
use super::{Keep, Knob, Planner, Refusal};
use crate::request::{GpuSet, Settings};

/// A way that is less usual, or changes more, must be this many times as fast to be worth it.
const WORTHWHILE: f64 = 1.03;

pub(super) fn is_clearly_faster(seconds: f64, than: f64) -> bool {
    seconds * WORTHWHILE < than
}

/// As the last rung, GPUs that cannot hold even their least part are left out, and the ladder starts again.
pub(super) fn find(planner: Planner, mut start: Settings) -> Result<Settings, Box<Refusal>> {
    let optional = if planner.policy.keeps(Keep::Gpus) { GpuSet::NONE } else { planner.request.allowed.optional_gpus };
    loop {
        let refusal = match fastest(planner, &start) {
            Ok(settings) => return Ok(settings),
            Err(refusal) => refusal,
        };
        let full = planner.budget.misses(&refusal.usage).filter_map(|miss| miss.gpu);
        let unused = full.filter(|&gpu| optional.has(gpu)).fold(start.unused_gpus, GpuSet::with);
        if unused == start.unused_gpus {
            return Err(refusal);
        }
        start.unused_gpus = unused;
    }
}

fn fastest(planner: Planner, start: &Settings) -> Result<Settings, Box<Refusal>> {
    let (allowed, policy) = (&planner.request.allowed, planner.policy);
    let choices = |is_allowed: bool| if is_allowed { &[false, true][..] } else { &[false] };
    let mut ways = Vec::new();
    for &draft_first in choices(allowed.draft && start.draft_on_gpu && !policy.keeps(Keep::Draft)) {
        for &projector_first in choices(allowed.projector && start.projector_on_gpu && !policy.keeps(Keep::Projector)) {
            let way = |&whole_layers| Way { projector_first, draft_first, whole_layers, enough_context: None };
            ways.extend(choices(allowed.feed_forward > start.cpu_feed_forward).iter().map(way));
        }
    }
    let usual = ladder::climb(planner, start.clone(), ways[0])?;
    if ways.len() == 1 || !Knob::changed(planner.request, &usual).into_iter().any(Knob::moves_weights) {
        return Ok(usual);
    }
    // The VRAM that another way frees must bring weights back before it lengthens the context.
    let enough_context = (planner.request.context_parts(start) == 1).then_some(usual.context);
    let timed = |settings: Settings| (planner.seconds(&planner.usage(&settings)), settings);
    let others = ways[1..]
        .iter()
        .filter_map(|&way| ladder::climb(planner, start.clone(), Way { enough_context, ..way }).ok())
        .map(timed);
    Ok(others.fold(timed(usual), |best, other| if is_clearly_faster(other.0, best.0) { other } else { best }).1)
}
