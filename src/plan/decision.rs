//! The whole of planning: a command's loads and the user's terms in, a decision out.

use super::shared::{Outlook, Selection};
use super::{Budget, Outcome, Planner, Policy};
use crate::request::{Loads, Request, Usage};

/// What a plan must keep to.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// One for each model.
    pub policies: Vec<Policy>,
    /// For each GPU: the two parts of its `Room::shortfall`, and what would come free.
    pub learned: Vec<u64>,
    pub for_retry: Vec<u64>,
    pub freed: Vec<u64>,
    /// The context to stay within, even where more would fit.
    pub max_context: Option<u64>,
    pub ram_bandwidth: Option<u64>,
}

pub struct Decision {
    /// With several models, it stands for those that can stay on the GPU.
    pub request: Request,
    pub budget: Budget,
    /// What the command takes as typed.
    pub as_typed: Usage,
    pub outcome: Outcome,
    /// For a server that loads models on demand.
    pub outlook: Option<Outlook>,
}

impl Terms {
    pub fn decide(&self, loads: &Loads) -> Decision {
        let (request, policy, selection) = self.choose(loads);
        let budget = self.budget(&request, &policy);
        let mut outcome = Planner { request: &request, policy: &policy, budget: &budget }.plan(self.max_context);
        let mut outlook = None;
        if let (Some(selection), Loads::Shared(shared)) = (selection, loads) {
            outcome = outcome.map(|plan| selection.complete(plan));
            outlook = Some(selection.outlook(outcome.as_ref().ok().filter(|_| !shared.is_running)));
        }
        Decision { as_typed: request.workload.usage(&request.asked), request, budget, outcome, outlook }
    }

    /// The same terms, with each policy changed.
    pub fn with_policies(&self, change: impl Fn(&mut Policy)) -> Self {
        let mut terms = self.clone();
        terms.policies.iter_mut().for_each(change);
        terms
    }

    pub(super) fn choose<'a>(&self, loads: &'a Loads) -> (Request, Policy, Option<Selection<'a>>) {
        let (mut request, policy, selection) = match loads {
            Loads::One(request) => {
                let (mut request, policy) = (Request::clone(request), Policy::strictest(&self.policies));
                // Any length would start, but one below the floor is of no use.
                if request.allowed.finds_own_context {
                    request.asked.context = request.asked.context.min(policy.min_context.max(1));
                }
                (request, policy, None)
            }
            Loads::Shared(shared) => {
                let selection = Selection::new(shared, &self.policies);
                (selection.request(), selection.policy.clone(), Some(selection))
            }
        };
        request.asked.concurrency = policy.min_concurrency;
        (request, policy, selection)
    }

    pub(super) fn budget(&self, request: &Request, policy: &Policy) -> Budget {
        let mut budget = Budget { ram_bandwidth: self.ram_bandwidth, ..Budget::new(request, policy) };
        budget.gpus.iter_mut().zip(&self.learned).for_each(|(room, bytes)| room.learned = *bytes);
        budget.gpus.iter_mut().zip(&self.for_retry).for_each(|(room, bytes)| room.for_retry = *bytes);
        budget.gpus.iter_mut().zip(&self.freed).for_each(|(room, bytes)| room.limit += bytes);
        budget
    }
}
