//! The cheapest changes that make a request fit. Pure, and free of flag names.

mod budget;
mod change;
mod decision;
mod faster;
mod fitter;
mod knob;
mod ladder;
mod longest;
mod policy;
mod prompt_caches;
mod share;
mod shared;
mod split;
mod together;
mod ways;

pub use budget::{Budget, Demand};
pub use change::{Change, Outcome, Plan, Refusal};
pub use decision::{Decision, Terms};
pub use knob::Knob;
pub use longest::Longest;
pub use policy::{Keep, Margin, Policy};
pub use shared::{Fate, Forecast, Outlook};
pub use together::{Tenant, most_together, smallest_together};

use crate::request::{Request, Settings, Usage};

#[derive(Clone, Copy)]
struct Planner<'a> {
    request: &'a Request,
    policy: &'a Policy,
    budget: &'a Budget,
}

impl Planner<'_> {
    /// The context stays within `max_context` even where more would fit.
    fn plan(self, max_context: Option<u64>) -> Outcome {
        let mut plan = self.evened(self.own_plan(max_context)?);
        if let Some(budget) = fitter::within_typed_margins(self, &plan) {
            // Where nothing leaves them free, the fitter is left to do what it can.
            let narrower = Planner { budget: &budget, ..self };
            let Ok(roomier) = narrower.own_plan(max_context) else { return Ok(prompt_caches::limit(self, plan)) };
            plan = narrower.evened(roomier);
        }
        Ok(prompt_caches::limit(self, fitter::reconcile(self, plan)))
    }

    /// The plan as if the tool had no fitter of its own, with the first split that fits.
    fn own_plan(self, max_context: Option<u64>) -> Outcome {
        let mut start = self.request.asked.clone();
        if let (Some(most), Some(_)) = (max_context, self.request.allowed.context) {
            start.context = start.context.min(most);
        }
        let mut settings = ways::find(self, start)?;
        if let Some(most) = self.request.allowed.most_written_context
            && settings.context != self.request.asked.context
        {
            settings.context = settings.context.min(most);
        }
        Ok(self.plan_of(settings))
    }

    fn evened(self, plan: Plan) -> Plan {
        self.plan_of(split::even_out(self, plan.settings))
    }

    fn plan_of(self, settings: Settings) -> Plan {
        let usage = self.usage(&settings);
        Plan::new(self.request, settings, usage)
    }

    fn usage(self, settings: &Settings) -> Usage {
        self.request.workload.usage(settings)
    }

    fn may_rebalance(self) -> bool {
        self.request.allowed.split && !self.policy.keeps(Keep::Split)
    }

    fn seconds(self, usage: &Usage) -> f64 {
        self.budget.seconds(self.request, usage)
    }

    /// Makes `settings` fit the GPUs by the changes that cost nothing, if any are needed: the split and the share.
    fn settle(self, settings: &Settings) -> Option<(Settings, Usage)> {
        if self.request.objection(settings).is_some() {
            return None;
        }
        let asked = &self.request.asked;
        let mut settings = Settings { split: asked.split.clone(), share: asked.share, ..settings.clone() };
        let mut usage = self.usage(&settings);
        if !self.budget.gpus_hold(&usage) {
            (settings, usage) = split::rebalance(self, settings)?;
        }
        if let Some(percent) = asked.share {
            settings.share = Some(share::fit(self, percent, &usage)?);
        }
        Some((settings, usage))
    }
}

/// The highest of `0..=most` that `attempt` accepts, with its result. If it accepts one, it must accept all below.
fn highest<T>(most: u64, mut attempt: impl FnMut(u64) -> Option<T>) -> Option<T> {
    if let Some(result) = attempt(most) {
        return Some(result);
    }
    let (mut low, mut high, mut best) = (0, most, None);
    while low < high {
        let middle = low + (high - low) / 2;
        match attempt(middle) {
            Some(result) => (best, low) = (Some(result), middle + 1),
            None => high = middle,
        }
    }
    best
}
