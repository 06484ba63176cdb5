//! The VRAM that a command will really take. The margin is left out, since the tool does not allocate it.

use crate::guard::Judged;
use crate::plan::Plan;
use crate::request::Usage;
use crate::tools::Behaviour;

/// In bytes, on each of the job's GPUs.
pub fn footprint(judged: &Judged) -> Vec<u64> {
    footprint_with(judged, |gpu| judged.budget.gpus[gpu].shortfall())
}

/// The same, had no shortfall been allowed for.
pub fn estimated_footprint(judged: &Judged) -> Vec<u64> {
    footprint_with(judged, |_| 0)
}

fn footprint_with(judged: &Judged, shortfall: impl Fn(usize) -> u64) -> Vec<u64> {
    let request = &judged.request;
    let (plan, usage) = (binding_plan(judged), usage(judged));
    let settings = plan.map_or(&request.asked, |plan| &plan.settings);
    let on_gpu = |index: usize| {
        let (gpu, used) = (&request.gpus[index], &usage.gpus[index]);
        let estimate = used.itemised().saturating_add(shortfall(index));
        match (plan.and_then(Plan::handover), settings.share) {
            // A tool's own fitter fills the card up to its margin, whatever we would have placed there.
            (Some(margins), _) => estimate.max((gpu.free + used.unseen_by_fitter).saturating_sub(margins[index])),
            _ if used.itemised() == 0 => 0,
            (_, Some(percent)) => gpu_share(gpu.total, percent),
            _ => estimate,
        }
    };
    (0..request.gpus.len()).map(on_gpu).collect()
}

/// The part of the footprint that a server may not hold yet when it is ready.
pub fn late_part(judged: &Judged, behaviour: Behaviour) -> Vec<u64> {
    if behaviour.sleeps { footprint(judged) } else { usage(judged).gpus.iter().map(|used| used.late).collect() }
}

fn binding_plan(judged: &Judged) -> Option<&Plan> {
    judged.outcome.as_ref().ok().filter(|_| judged.is_binding())
}

fn usage(judged: &Judged) -> &Usage {
    binding_plan(judged).map_or(&judged.as_typed, |plan| &plan.usage)
}

pub fn gpu_share(total: u64, percent: f64) -> u64 {
    (total as f64 * percent / 100.0) as u64
}

/// How full each GPU, by id, is meant to be once the tool has loaded.
pub fn planned_levels(judged: &Judged) -> Vec<(String, u64)> {
    let in_use = judged.request.gpus.iter().zip(footprint(judged)).filter(|&(_, bytes)| bytes > 0);
    in_use.map(|(gpu, bytes)| (gpu.id.clone(), gpu.used().saturating_add(bytes))).collect()
}
