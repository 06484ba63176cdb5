//! The cheapest changes that make a request fit. Pure, and free of flag names.

mod budget;
mod fitter;
mod knob;
mod ladder;
mod policy;
mod share;
mod split;

pub use budget::{Budget, Miss};
pub use knob::Knob;
pub use policy::{Keep, Margin, Policy};

use crate::request::{Request, Settings, Usage};

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    /// With `Knob::Fitter`, at the placement that the ladder would have chosen.
    pub usage: Usage,
    /// What differs from the request, cheapest first. Empty: the command fits as typed.
    pub changes: Vec<Knob>,
    /// With `Knob::Fitter`: the bytes that the tool's own fitter must leave free on each GPU.
    pub fitter_margins: Option<Vec<u64>>,
}

/// Even the last rung does not fit.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The settings that came closest.
    pub settings: Settings,
    pub usage: Usage,
}

pub type Outcome = Result<Plan, Box<Refusal>>;

pub fn plan(request: &Request, policy: &Policy) -> Outcome {
    Planner { request, policy, budget: &Budget::new(request, policy) }.plan(None)
}

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub request: &'a Request,
    pub policy: &'a Policy,
    pub budget: &'a Budget,
}

impl Planner<'_> {
    /// The context stays within `max_context` even where more would fit.
    pub fn plan(self, max_context: Option<u64>) -> Outcome {
        let mut plan = self.evened(self.own_plan(max_context)?);
        if let Some(budget) = fitter::within_typed_margins(self, &plan) {
            // Where nothing leaves them free, the fitter is left to do what it can.
            let narrower = Planner { budget: &budget, ..self };
            let Ok(roomier) = narrower.own_plan(max_context) else { return Ok(plan) };
            plan = narrower.evened(roomier);
        }
        Ok(fitter::reconcile(self, plan))
    }

    /// The plan as if the tool had no fitter of its own, with the first split that fits.
    pub fn own_plan(self, max_context: Option<u64>) -> Outcome {
        let mut start = self.request.asked.clone();
        if let (Some(most), Some(_)) = (max_context, self.request.allowed.context) {
            start.context = start.context.min(most);
        }
        Ok(self.plan_of(ladder::climb(self, start)?))
    }

    fn evened(self, plan: Plan) -> Plan {
        self.plan_of(split::even_out(self, plan.settings))
    }

    fn plan_of(self, settings: Settings) -> Plan {
        let changes = Knob::changed(self.request, &settings);
        Plan { usage: self.usage(&settings), settings, changes, fitter_margins: None }
    }

    fn usage(self, settings: &Settings) -> Usage {
        self.request.workload.usage(settings)
    }

    /// Makes `settings` fit the GPUs by the changes that cost nothing, if any are needed: the split and the share.
    fn settle(self, settings: &Settings) -> Option<(Settings, Usage)> {
        if self.request.workload.objection(settings).is_some() {
            return None;
        }
        let asked = &self.request.asked;
        let mut settings = Settings { split: asked.split.clone(), share: asked.share, ..settings.clone() };
        let mut usage = self.usage(&settings);
        if !self.budget.gpus_hold(&usage) {
            (settings, usage) = split::rebalance(self, settings, 0)?;
        }
        if let Some(percent) = asked.share {
            settings.share = Some(share::fit(self, percent, &usage)?);
        }
        Some((settings, usage))
    }
}

/// The highest of `0..=most` that `attempt` accepts, with its result. Whatever it accepts, it must accept less of.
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
