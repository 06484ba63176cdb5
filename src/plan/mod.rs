//! The ladder: the cheapest changes that make a request fit. Pure, and free of flag names.

mod policy;

pub use policy::{Keep, Margin, Policy};

use crate::estimate::Usage;
use crate::request::{Request, Settings};

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub usage: Usage,
    /// What differs from the request, cheapest first. Empty: the command fits as typed.
    pub changes: Vec<Knob>,
    /// With `Knob::Fitter`: the bytes that the tool's own fitter must leave free on each GPU.
    pub fitter_margins: Option<Vec<u64>>,
}

/// One thing that a plan can change. Most stand for the field of `Settings` with the like name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knob {
    Share,
    Split,
    Flash,
    LoadedModels,
    Cache,
    Experts,
    Batch,
    Context,
    Projector,
    Graphs,
    Slots,
    Layers,
    CacheToRam,
    Offload,
    /// The tool's own fitter would cut what fits, so whatever it would decide is spelled out.
    Pin,
    /// Layers or experts must move, and the tool's own fitter places them.
    Fitter,
}

/// Even the last rung does not fit.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The settings that came closest.
    pub settings: Settings,
    pub usage: Usage,
}

pub fn plan(request: &Request, _policy: &Policy) -> Result<Plan, Box<Refusal>> {
    let usage = request.workload.usage(&request.asked);
    Ok(Plan { settings: request.asked.clone(), usage, changes: Vec::new(), fitter_margins: None })
}
