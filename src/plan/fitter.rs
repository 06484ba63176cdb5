//! Working with a tool's own fitter, which acts after the plan and could undo it.

use super::{Budget, Keep, Knob, Plan, Planner};
use crate::estimate::runtime;
use crate::request::{Fitter, Settings, Usage};
use crate::size::{GIB, MIB};

/// What llama.cpp's fitter leaves free unless told otherwise.
const USUAL_MARGIN: u64 = GIB;

const PLACEMENT: [Knob; 3] = [Knob::Split, Knob::Experts, Knob::Layers];

/// Leaves the placement to the fitter where weights must move, since it splits finer than whole layers.
/// Otherwise pins the plan, if the fitter's wider margin would cut it.
pub(super) fn reconcile(planner: Planner, mut plan: Plan) -> Plan {
    let Some(fitter) = &planner.request.allowed.fitter else { return plan };
    let would_cut = !leaves(planner, &plan.usage, &fitter.margins);
    let margins = raised_margins(planner, fitter, &plan.usage);
    if fitter.places_layers && should_place(planner, &plan, &margins, would_cut) {
        for knob in PLACEMENT {
            plan.settings = knob.taken_from(&planner.request.asked, &plan.settings);
        }
        plan.changes.retain(|knob| !PLACEMENT.contains(knob));
        plan.changes.push(Knob::Fitter);
        plan.fitter_margins = Some(margins);
        return plan;
    }
    // Writing a setting takes it out of the fitter's hands.
    let places_layers = fitter.places_layers && !plan.changes.iter().any(|knob| PLACEMENT.contains(knob));
    let shortens_context = fitter.shortens_context && !plan.changes.contains(&Knob::Context);
    if would_cut && (places_layers || shortens_context) {
        plan.changes.push(Knob::Pin);
    }
    plan
}

/// A margin that was typed wider than the usual one is a wish. If `plan` would overrule it, the budget that keeps it.
pub(super) fn within_typed_margins(planner: Planner, plan: &Plan) -> Option<Budget> {
    let (request, mut budget) = (planner.request, planner.budget.clone());
    let fitter = request.allowed.fitter.as_ref().filter(|_| request.allowed.typed_margins)?;
    let is_wish = fitter.margins.iter().any(|&margin| margin > USUAL_MARGIN);
    let takes_over =
        fitter.places_layers && should_place(planner, plan, &raised_margins(planner, fitter, &plan.usage), true);
    let would_act = (fitter.places_layers || fitter.shortens_context) && !leaves(planner, &plan.usage, &fitter.margins);
    for ((room, gpu), &margin) in budget.gpus.iter_mut().zip(&request.gpus).zip(&fitter.margins) {
        room.limit = room.limit.min(gpu.free.saturating_sub(margin));
    }
    (is_wish && would_act && !takes_over).then_some(budget)
}

fn should_place(planner: Planner, plan: &Plan, margins: &[u64], would_cut: bool) -> bool {
    let Planner { request, policy, .. } = planner;
    // It moves experts first and then layers, and knows nothing of what the user keeps.
    let may_move_experts = request.allowed.experts == 0 || !policy.keeps(Keep::Experts);
    let may_move_layers = !policy.keeps(Keep::Layers);
    let only_experts_move = || {
        let all_moved = Settings { cpu_experts: request.allowed.experts, split: None, ..plan.settings.clone() };
        leaves(planner, &planner.usage(&all_moved), margins)
    };
    // It would count another launch's claim as free, or twice if its margin covered that and the other loaded first.
    let sees_what_is_free = request.gpus.iter().all(|gpu| gpu.claimed == 0);
    may_move_experts
        && sees_what_is_free
        && (plan.changes.contains(&Knob::Layers)
            || (plan.changes.contains(&Knob::Experts) && only_experts_move())
            || (request.rough.is_some() && would_cut && may_move_layers))
}

/// Whether the fitter would find its margins free.
fn leaves(planner: Planner, usage: &Usage, margins: &[u64]) -> bool {
    planner.request.gpus.iter().zip(&usage.gpus).zip(margins).all(|((gpu, used), margin)| {
        used.itemised().saturating_sub(used.unseen_by_fitter).saturating_add(*margin) <= gpu.free
    })
}

/// The usual margin grows by what the fitter cannot see. One that somebody chose only has to cover that.
fn raised_margins(planner: Planner, fitter: &Fitter, usage: &Usage) -> Vec<u64> {
    let raise = |(index, &margin): (usize, &u64)| {
        let (gpu, room, used) = (&planner.request.gpus[index], planner.budget.gpus[index], usage.gpus[index]);
        let unseen = used.unseen_by_fitter + room.shortfall + gpu.free.saturating_sub(room.limit);
        let base = if margin == USUAL_MARGIN { margin } else { used.runtime.saturating_sub(runtime::context(gpu)) };
        margin.max((base + unseen).next_multiple_of(MIB))
    };
    fitter.margins.iter().enumerate().map(raise).collect()
}
