//! For a tool that takes a share of each card whatever the model needs.

use super::{Budget, Keep, Planner};
use crate::request::{Request, Usage};

/// The percentage nearest to `asked` that covers the need and is free on every GPU.
pub(super) fn fit(planner: Planner, asked: f64, usage: &Usage) -> Option<f64> {
    let (least, most) = planner.budget.share_bounds(planner.request, usage);
    if (least..=most).contains(&asked) {
        return Some(asked);
    }
    let limits = planner.request.allowed.share.filter(|_| !planner.policy.keeps(Keep::Share))?;
    let nearest = if asked > most { most.floor() } else { least.ceil() };
    (nearest <= asked.max(limits.highest) && (least..=most).contains(&nearest)).then_some(nearest)
}

impl Budget {
    /// The least percentage that covers the need on every GPU, and the most with which the tool starts.
    pub fn share_bounds(&self, request: &Request, usage: &Usage) -> (f64, f64) {
        let (mut least, mut most) = (0.0_f64, 100.0_f64);
        for ((gpu, room), used) in request.gpus.iter().zip(&self.gpus).zip(&usage.gpus) {
            let percent = |bytes: u64| 100.0 * bytes as f64 / gpu.total.saturating_sub(gpu.reserved).max(1) as f64;
            // The runtime is there before the tool measures anything, so it lies outside the share.
            let inside = self.rule(used).max(used.itemised() - used.runtime);
            least = least.max(percent(inside.saturating_add(room.shortfall)));
            if request.allowed.share.is_some_and(|limits| limits.must_be_free) {
                most = most.min(percent(room.limit.saturating_sub(used.runtime)));
            }
        }
        (least, most)
    }
}
