//! Working with a tool's own fitter, which acts after the plan and could undo it.

use super::{Budget, Change, Keep, Knob, Plan, Planner};
use crate::estimate::runtime;
use crate::request::{Fitter, Settings, USUAL_FIT_MARGIN, Usage};
use crate::size::MIB;

/// Leaves the placement to the fitter where weights must move, since it splits finer than whole layers.
/// Otherwise pins the plan, if the tool would cut it.
pub(super) fn reconcile(planner: Planner, plan: Plan) -> Plan {
    // Writing a setting takes it out of the tool's hands.
    let places = Knob::PLACEMENT.into_iter().any(|knob| plan.turns(knob));
    let Some(fitter) = &planner.request.allowed.fitter else {
        let would_cut = !places && planner.request.workload.guesses_fewer_layers(&plan.settings);
        return plan.with(would_cut.then_some(Change::Pin));
    };
    if fitter.is_forced {
        return under_forced(planner, fitter, plan);
    }
    if should_place(planner, fitter, &plan) {
        let margins = raised_margins(planner, fitter, &plan);
        return unplaced(planner, plan).with(Some(Change::Handover(margins)));
    }
    let is_open = (fitter.places_layers && !places) || (fitter.shortens_context && !plan.turns(Knob::Context));
    let would_cut = is_open && would_cut(planner, fitter, &plan);
    plan.with(would_cut.then_some(Change::Pin))
}

/// Nothing takes the placement from a forced fitter. At most, its first margin can be set.
fn under_forced(planner: Planner, fitter: &Fitter, plan: Plan) -> Plan {
    let (spare, margins) = (spare(planner, &plan.usage), fitter.margins_with(&plan.settings));
    let is_cut = |gpu: usize| spare[gpu] < margins[gpu];
    let change = if should_place(planner, fitter, &plan) {
        Some(Change::Handover(raised_margins(planner, fitter, &plan)))
    } else if plan.moves_weights() || (fitter.adjustable_gpus..spare.len()).any(is_cut) {
        Some(Change::Handover(plan.usage.gpus.iter().map(|used| used.unseen_by_fitter + used.runtime).collect()))
    } else {
        is_cut(0).then(|| Change::Headroom { from: margins[0], to: spare[0] })
    };
    unplaced(planner, plan).with(change)
}

/// The plan with the placement as typed. Its usage stays that of the ladder's own placement.
fn unplaced(planner: Planner, Plan { settings, usage, .. }: Plan) -> Plan {
    let request = planner.request;
    let settings = Knob::PLACEMENT.iter().fold(settings, |settings, knob| knob.taken_from(&request.asked, &settings));
    Plan::new(request, settings, usage)
}

/// A margin that was typed wider than the usual one is meant. If `plan` would overrule it, the budget that keeps it.
pub(super) fn within_typed_margins(planner: Planner, plan: &Plan) -> Option<Budget> {
    let (request, mut budget) = (planner.request, planner.budget.clone());
    let fitter = request.allowed.fitter.as_ref().filter(|fitter| fitter.margins_are_typed)?;
    let is_wider = fitter.margins.iter().any(|&margin| margin > USUAL_FIT_MARGIN);
    let would_act = (fitter.places_layers || fitter.shortens_context) && would_cut(planner, fitter, plan);
    for ((room, gpu), &margin) in budget.gpus.iter_mut().zip(&request.gpus).zip(&fitter.margins) {
        room.limit = room.limit.min(gpu.free.saturating_sub(margin));
    }
    (is_wider && would_act && !should_place(planner, fitter, plan)).then_some(budget)
}

fn should_place(planner: Planner, fitter: &Fitter, plan: &Plan) -> bool {
    let Planner { request, policy, .. } = planner;
    // It moves experts first and then layers, and knows nothing of what the user keeps.
    let may_move_experts = request.allowed.experts == 0 || !policy.keeps(Keep::Experts);
    let only_experts_move = || {
        let all_moved = Settings { cpu_experts: request.allowed.experts, split: None, ..plan.settings.clone() };
        leaves(planner, &planner.usage(&all_moved), &raised_margins(planner, fitter, plan))
    };
    // It would count another launch's claim as free, or twice if its margin covered that and the other loaded first.
    let sees_what_is_free = request.gpus.iter().all(|gpu| gpu.claimed == 0);
    let suffices = |gpu: usize| least_margin(planner, &plan.usage, gpu) <= fitter.margins[gpu];
    let is_safe = fitter.is_forced || (fitter.adjustable_gpus..request.gpus.len()).all(suffices);
    let knows_better = request.rough.is_some() && !policy.keeps(Keep::Layers) && would_cut(planner, fitter, plan);
    fitter.places_layers
        && may_move_experts
        && sees_what_is_free
        && is_safe
        && (plan.turns(Knob::Layers) || (plan.turns(Knob::Experts) && only_experts_move()) || knows_better)
}

fn would_cut(planner: Planner, fitter: &Fitter, plan: &Plan) -> bool {
    !leaves(planner, &plan.usage, &fitter.margins_with(&plan.settings))
}

/// Whether the fitter would find these margins free.
fn leaves(planner: Planner, usage: &Usage, margins: &[u64]) -> bool {
    let gpus = planner.request.gpus.iter().zip(&usage.gpus).zip(margins);
    gpus.into_iter().all(|((gpu, used), margin)| used.seen_by_fitter().saturating_add(*margin) <= gpu.free)
}

/// What the fitter would find free on each GPU.
fn spare(planner: Planner, usage: &Usage) -> Vec<u64> {
    let gpus = planner.request.gpus.iter().zip(&usage.gpus);
    gpus.map(|(gpu, used)| gpu.free.saturating_sub(used.seen_by_fitter())).collect()
}

/// What the fitter does not count on a GPU: parts of the load, a learned shortfall and the reserve.
fn unseen(planner: Planner, usage: &Usage, gpu: usize) -> u64 {
    let room = planner.budget.gpus[gpu];
    usage.gpus[gpu].unseen_by_fitter + room.shortfall + planner.request.gpus[gpu].free.saturating_sub(room.limit)
}

/// That, and what the driver takes after the fitter has read the free memory.
fn least_margin(planner: Planner, usage: &Usage, gpu: usize) -> u64 {
    unseen(planner, usage, gpu) + usage.gpus[gpu].runtime.saturating_sub(runtime::context(&planner.request.gpus[gpu]))
}

/// The usual margin grows by what the fitter cannot see. One that somebody chose only has to cover that.
fn raised_margins(planner: Planner, fitter: &Fitter, plan: &Plan) -> Vec<u64> {
    let raise = |(gpu, margin): (usize, u64)| {
        let wanted = match margin {
            USUAL_FIT_MARGIN => margin + unseen(planner, &plan.usage, gpu),
            _ => least_margin(planner, &plan.usage, gpu),
        };
        margin.max(wanted.next_multiple_of(MIB))
    };
    fitter.margins_with(&plan.settings).into_iter().enumerate().map(raise).collect()
}
