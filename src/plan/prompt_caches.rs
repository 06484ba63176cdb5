//! Prompt caches and checkpoints grow in RAM long after the load, until the kernel ends the server. Limits that nobody
//! typed are lowered to what RAM holds.

use super::{Budget, Change, Keep, Knob, Plan, Planner, highest};
use crate::request::{Settings, Usage};

const STEP_MIB: u32 = 256;
/// With none, a model with windows or a recurrent state reads its whole prompt again on every turn.
const LEAST_CHECKPOINTS: u32 = 2;

impl Budget {
    /// The RAM that is left beside what must stay there and the weights that the CPU reads.
    pub fn room_for_prompt_caches(&self, usage: &Usage) -> Option<u64> {
        Some(self.ram_left(usage)?.saturating_sub(usage.ram.mapped))
    }
}

pub(super) fn limit(planner: Planner, mut plan: Plan) -> Plan {
    let room = planner.budget.room_for_prompt_caches(&plan.usage).filter(|&room| plan.usage.ram.prompt_cache > room);
    let Some(room) = room.filter(|_| !planner.policy.keeps(Keep::PromptCache)) else { return plan };
    let (allowed, asked) = (&planner.request.allowed, plan.settings.clone());
    let with = |prompt_cache_mib, checkpoints| Settings { prompt_cache_mib, checkpoints, ..asked.clone() };
    let takes = |mib, checkpoints| planner.usage(&with(mib, checkpoints)).ram.prompt_cache;

    // Each gets half of the room, and then whatever the other leaves unused.
    let least_mib = if allowed.prompt_cache { 0 } else { asked.prompt_cache_mib };
    let for_cache = takes(asked.prompt_cache_mib, 0).min(room / 2).max(takes(least_mib, 0));
    let least = if allowed.checkpoints { asked.checkpoints.min(LEAST_CHECKPOINTS) } else { asked.checkpoints };
    let most_checkpoints = |beside: u64| {
        // Where a model makes no checkpoints every count fits, so the setting stays.
        let fits = |&count: &u32| takes(0, count) <= room.saturating_sub(beside);
        highest(asked.checkpoints.into(), |count| Some(count as u32).filter(fits)).unwrap_or(0).max(least)
    };
    let checkpoints = most_checkpoints(for_cache);
    let mib = |steps: u64| asked.prompt_cache_mib.min(steps as u32 * STEP_MIB);
    let steps = asked.prompt_cache_mib.div_ceil(STEP_MIB).into();
    let mib = highest(steps, |steps| Some(mib(steps)).filter(|&mib| takes(mib, checkpoints) <= room));
    let mib = mib.unwrap_or(0).max(least_mib);
    let checkpoints = checkpoints.max(most_checkpoints(takes(mib, 0)));

    plan.usage.ram.prompt_cache = takes(mib, checkpoints);
    plan.settings = with(mib, checkpoints);
    let lowered = Knob::PROMPT_CACHES.into_iter().filter(|knob| knob.differs(&asked, &plan.settings));
    plan.changes.extend(lowered.map(Change::Setting));
    plan
}
