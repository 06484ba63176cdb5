//! How many models, each planned as if it were alone, can be loaded at once.

use std::cmp::Reverse;

use super::{Budget, Change, Knob, Plan};
use crate::order::Order as _;
use crate::request::Request;

/// What one planned model means for the others.
pub struct Tenant {
    devices: Vec<Tenancy>,
}

struct Tenancy {
    /// A GPU's id. `None`: RAM.
    gpu: Option<String>,
    /// What the model holds once it is loaded.
    holds: u64,
    /// The most that others may hold, if it is to load as planned.
    leaves: u64,
}

impl Tenant {
    pub fn new(request: &Request, budget: &Budget, plan: &Plan) -> Self {
        let margins = open_margins(request, plan);
        let tenancy = |demand: super::Demand| {
            let spare = demand.limit.saturating_sub(demand.need);
            let Some(index) = demand.gpu else { return Tenancy { gpu: None, holds: demand.need, leaves: spare } };
            let (gpu, used) = (&request.gpus[index], &plan.usage.gpus[index]);
            let before_cuts = |margins: &Vec<u64>| gpu.free.saturating_sub(used.seen_by_fitter() + margins[index]);
            let (holds, leaves) = match plan.handover() {
                // The fitter fills whatever it finds free.
                Some(_) => (gpu.free, 0),
                None => (
                    used.itemised().saturating_add(budget.gpus[index].shortfall()),
                    margins.as_ref().map_or(spare, before_cuts).min(spare),
                ),
            };
            Tenancy { gpu: Some(gpu.id.clone()), holds, leaves }
        };
        Self { devices: budget.demands(&plan.usage).map(tenancy).collect() }
    }

    fn holds(&self, gpu: &Option<String>) -> u64 {
        self.devices.iter().find(|device| device.gpu == *gpu).map_or(0, |device| device.holds)
    }

    fn size(&self) -> u64 {
        self.devices.iter().map(|device| device.holds).fold(0, u64::saturating_add)
    }
}

/// Where the tool's fitter is left something to decide, it cuts the model in silence unless it finds these free.
fn open_margins(request: &Request, plan: &Plan) -> Option<Vec<u64>> {
    let fitter = request.allowed.fitter.as_ref().filter(|_| !plan.changes.contains(&Change::Pin))?;
    let places = fitter.places_layers && !Knob::PLACEMENT.into_iter().any(|knob| plan.turns(knob));
    (places || (fitter.shortens_context && !plan.turns(Knob::Context))).then(|| fitter.margins_with(&plan.settings))
}

/// The largest number such that any so many of `tenants` load as planned, in any order.
pub fn most_together(tenants: &[&Tenant]) -> usize {
    let beside = |last: usize, device: &Tenancy| {
        let others = tenants.iter().enumerate().filter(|(index, _)| *index != last);
        let mut held: Vec<_> = others.map(|(_, other)| other.holds(&device.gpu)).collect();
        held.order_by(|&bytes| Reverse(bytes));
        let mut left = Some(device.leaves);
        let fits = |bytes: &u64| {
            left = left.and_then(|left| left.checked_sub(*bytes));
            left.is_some()
        };
        held.into_iter().take_while(fits).count()
    };
    let each = tenants.iter().enumerate();
    let counts = each.flat_map(|(last, tenant)| tenant.devices.iter().map(move |device| 1 + beside(last, device)));
    counts.min().unwrap_or(tenants.len())
}

/// The places in `tenants` of the smallest ones, as many as can all be loaded at once.
pub fn smallest_together(tenants: &[&Tenant]) -> Vec<usize> {
    let mut order: Vec<_> = (0..tenants.len()).collect();
    order.order_by(|&index| tenants[index].size());
    let all_fit = |count: u64| {
        let chosen = &order[..count as usize];
        let together = most_together(&chosen.iter().map(|&index| tenants[index]).collect::<Vec<_>>());
        (together == chosen.len()).then(|| chosen.to_vec())
    };
    super::highest(tenants.len() as u64, all_fit).unwrap_or_default()
}
