//! A finished plan.

use super::Knob;
use crate::request::{Request, Settings, Usage};

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    /// With a handover, at the placement that the fitter is expected to choose.
    pub usage: Usage,
    /// What differs from the request, cheapest first. Empty: the command fits as typed.
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// This setting takes the plan's value.
    Setting(Knob),
    /// The tool would cut what fits, so whatever it would decide is spelled out.
    Pin,
    /// Weights must move, and the tool's own fitter places them, leaving these bytes free on each GPU.
    Handover(Vec<u64>),
    /// The tool always places the layers itself, and is told to leave this much free on each GPU: less, so that it
    /// cuts nothing, or more, since it would fill memory that is needed.
    Headroom { from: u64, to: u64 },
}

/// Even the last rung does not fit.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The settings that came closest.
    pub settings: Settings,
    pub usage: Usage,
}

pub type Outcome = Result<Plan, Box<Refusal>>;

impl Plan {
    pub(super) fn new(request: &Request, settings: Settings, usage: Usage) -> Self {
        let changes = Knob::changed(request, &settings).into_iter().map(Change::Setting).collect();
        Self { settings, usage, changes }
    }

    pub(super) fn with(mut self, change: Option<Change>) -> Self {
        self.changes.extend(change);
        self
    }

    pub fn turns(&self, knob: Knob) -> bool {
        self.changes.contains(&Change::Setting(knob))
    }

    pub fn knobs(&self) -> impl DoubleEndedIterator<Item = Knob> {
        self.changes.iter().filter_map(|change| if let Change::Setting(knob) = change { Some(*knob) } else { None })
    }

    /// The fitter's margins, if it is to place the weights.
    pub fn handover(&self) -> Option<&[u64]> {
        self.changes
            .iter()
            .find_map(|change| if let Change::Handover(margins) = change { Some(&margins[..]) } else { None })
    }

    pub fn headroom(&self) -> Option<u64> {
        self.changes.iter().find_map(|change| match change {
            Change::Headroom { to, .. } => Some(*to),
            Change::Setting(_) | Change::Pin | Change::Handover(_) => None,
        })
    }

    pub fn widens_headroom(&self) -> bool {
        self.changes.iter().any(|change| matches!(change, Change::Headroom { from, to } if to > from))
    }

    pub fn moves_weights(&self) -> bool {
        self.handover().is_some() || self.knobs().any(Knob::moves_weights)
    }
}
