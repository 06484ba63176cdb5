//! For a tool that takes a share of each card whatever the model needs.

use super::{Keep, Planner};
use crate::estimate::Usage;

/// A share is never raised past this: the tool's own accounting needs some slack.
const HIGHEST_RAISE: f64 = 95.0;

/// The percentage nearest to `asked` that covers the need and is free on every GPU.
pub(super) fn fit(planner: Planner, asked: f64, usage: &Usage) -> Option<f64> {
    let Planner { request, policy, budget } = planner;
    let (mut least, mut most) = (0.0_f64, 100.0_f64);
    for ((gpu, room), used) in request.gpus.iter().zip(&budget.gpus).zip(&usage.gpus) {
        let percent = |bytes: u64| 100.0 * bytes as f64 / gpu.total.saturating_sub(gpu.reserved).max(1) as f64;
        // The runtime is there before the tool measures anything, so it lies outside the share.
        let inside = budget.rule(used).max(used.itemised() - used.runtime);
        least = least.max(percent(inside.saturating_add(room.shortfall)));
        // Without the lever the share is only a cap, which the tool does not check against free memory.
        if request.levers.share {
            most = most.min(percent(room.limit.saturating_sub(used.runtime)));
        }
    }
    if (least..=most).contains(&asked) {
        return Some(asked);
    }
    let nearest = if asked > most { most.floor() } else { least.ceil() };
    let allowed = request.levers.share && !policy.keeps(Keep::Share) && nearest <= asked.max(HIGHEST_RAISE);
    (allowed && (least..=most).contains(&nearest)).then_some(nearest)
}
