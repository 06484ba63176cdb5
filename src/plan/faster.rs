//! A faster placement for a command that fits. It is only ever offered in a hint.

use super::ladder::{self, Way};
use super::ways::is_clearly_faster;
use super::{Plan, Planner, Terms, split};
use crate::request::Loads;

impl Terms {
    /// `plan`, with its weights placed as if the command had said nothing of where they go. `None` if there is nothing
    /// to choose, or if the command keeps every layer off the GPU, which is taken as meant.
    pub fn fastest_placement(&self, loads: &Loads, plan: &Plan) -> Option<Plan> {
        let Loads::One(request) = loads else { return None };
        let speeds: Option<Vec<u64>> = request.gpus.iter().map(|gpu| gpu.bandwidth).collect();
        let cards_differ = speeds.is_some_and(|speeds| speeds.iter().any(|speed| *speed != speeds[0]));
        let has_choice = cards_differ || plan.usage.ram.per_token.weights > 0;
        if !has_choice || !request.allowed.layers || plan.settings.gpu_layers == 0 {
            return None;
        }
        // `--keep` binds what the guard changes, not what the user may type.
        let (request, policy, _) = self.with_policies(|policy| policy.keep.clear()).choose(loads);
        let planner = Planner { request: &request, policy: &policy, budget: &self.budget(&request, &policy) };
        let ways = [true, false].map(|whole_layers| Way { whole_layers, ..Way::default() });
        let placed = ways.into_iter().filter_map(|way| ladder::place_afresh(planner, &plan.settings, way));
        let mut plans: Vec<_> = placed.map(|settings| planner.evened(planner.plan_of(settings))).collect();
        plans.dedup_by(|one, other| one.settings == other.settings);
        let resplit =
            plans.iter().filter(|_| cards_differ).filter_map(|it| split::fastest_first(planner, &it.settings));
        let resplit: Vec<_> = resplit.map(|(settings, usage)| Plan::new(&request, settings, usage)).collect();
        plans.into_iter().chain(resplit).reduce(|best, other| {
            if is_clearly_faster(planner.seconds(&other.usage), planner.seconds(&best.usage)) { other } else { best }
        })
    }
}
