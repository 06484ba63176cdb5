//! Several models under one set of settings: which can stay wholly on the GPU, and the plan that keeps them there.

mod headroom;
mod joint;
mod outlook;

use std::cmp::Reverse;
use std::ops::Deref;
use std::rc::Rc;
use std::{mem, slice};

pub use self::outlook::{Fate, Forecast, Outlook};
use super::ladder::AMPLE_CONTEXT;
use super::{Budget, Change, Keep, Knob, Margin, Outcome, Plan, Planner, Policy};
use crate::order::Order as _;
use crate::request::{Origin, Placement, Request, Settings, SharedLoads, StoredModel};

/// A model, and the terms on which it is planned for.
#[derive(Clone)]
struct Member {
    model: Rc<StoredModel>,
    /// False for one that has no margin, or cannot leave it free.
    keeps_margin: bool,
    wants_margin: bool,
}

impl Deref for Member {
    type Target = StoredModel;

    fn deref(&self) -> &StoredModel {
        &self.model
    }
}

pub(super) struct Selection<'a> {
    loads: &'a SharedLoads,
    /// The strictest of the models' policies, since one set of settings serves all.
    pub policy: Policy,
    /// What some model is owed, and so no other may cost it.
    least_context: u64,
    keeps_slots: bool,
    /// The first sets the limit.
    staying: Vec<Member>,
    /// The first comes closest to fitting.
    left_out: Vec<Member>,
}

impl<'a> Selection<'a> {
    /// `policies` has one for each model.
    pub fn new(loads: &'a SharedLoads, policies: &[Policy]) -> Self {
        let (policy, staying, left_out) = (Policy::strictest(policies), Vec::new(), Vec::new());
        let mut selection = Self { loads, policy, least_context: 0, keeps_slots: false, staying, left_out };
        let plan_alone = |(model, policy): (&Rc<StoredModel>, &Policy)| {
            let wants_margin = policy.margin != Margin::Exact;
            selection.plan_alone(Member { model: model.clone(), keeps_margin: wants_margin, wants_margin })
        };
        let alone: Vec<_> = loads.models.iter().zip(policies).map(plan_alone).collect();
        for ((member, settings), policy) in alone.iter().zip(policies) {
            selection.protect(member, settings.as_ref(), policy);
        }
        for (member, settings) in alone {
            let costs_others = settings.as_ref().is_some_and(|settings| !selection.allows(settings));
            let (member, settings) = if costs_others { selection.plan_alone(member) } else { (member, settings) };
            if settings.is_some() { &mut selection.staying } else { &mut selection.left_out }.push(member);
        }
        selection.reconcile();
        let mut left_out = mem::take(&mut selection.left_out);
        left_out.order_by(|member| selection.overflow(member, &loads.asked));
        Self { left_out, ..selection }
    }

    /// The settings that would keep this model on the GPU, were it the only one. The margin never costs a model its
    /// place, since the server fills the GPUs to the brim with one that spills.
    fn plan_alone(&self, member: Member) -> (Member, Option<Settings>) {
        match self.plan_for(slice::from_ref(&member)) {
            Err(_) if member.keeps_margin => self.plan_alone(Member { keeps_margin: false, ..member }),
            outcome => (member, outcome.ok().map(|plan| plan.settings)),
        }
    }

    /// A model keeps what the user typed if it fits with that, and otherwise an ample context if it fits with one.
    fn protect(&mut self, member: &Member, alone: Option<&Settings>, policy: &Policy) {
        let asked = &self.loads.asked;
        let (wanted, gets) = (member.slot_context(asked), alone.map_or(0, |settings| member.slot_context(settings)));
        let is_typed = self.loads.allowed.context.is_some_and(|limits| limits.origin == Origin::Typed);
        let owed = match policy.keeps(Keep::Ctx) || (is_typed && gets == wanted) {
            true => wanted,
            false => gets.min(AMPLE_CONTEXT).max(policy.min_context.min(wanted)),
        };
        if member.own_context.is_none() {
            self.least_context = self.least_context.max(owed);
        }
        let usage = |slots| member.place(&Settings { slots, ..asked.clone() }, member.layers).usage;
        let gets_slots = asked.slots > 1 && gets == wanted && alone.is_some_and(|alone| alone.slots == asked.slots);
        self.keeps_slots |= gets_slots && usage(asked.slots) != usage(1);
    }

    fn allows(&self, settings: &Settings) -> bool {
        let asked = &self.loads.asked;
        settings.context >= self.least_context.min(asked.context) && !(self.keeps_slots && settings.slots < asked.slots)
    }

    /// Puts the model that sets the limit first. Two can want opposite things, as when flash attention shrinks one
    /// and makes the server turn it off for the other; those that suffer then give way.
    fn reconcile(&mut self) {
        while self.staying.len() > 1 {
            let outcome = self.plan_for(&self.staying);
            let too_much = outcome.as_ref().map_or_else(|refusal| refusal.settings.clone(), |plan| self.beyond(plan));
            let mut staying = mem::take(&mut self.staying);
            staying.order_by(|member| Reverse(self.overflow(member, &too_much)));
            self.staying = staying;
            if outcome.is_ok() {
                return;
            }
            let short = self.staying.partition_point(|member| self.overflow(member, &too_much) > 0).max(1);
            if self.staying[..short].iter().any(|member| member.keeps_margin) {
                self.staying[..short].iter_mut().for_each(|member| member.keeps_margin = false);
            } else {
                // Each could stay alone, so one always does.
                self.left_out.extend(self.staying.drain(..short.min(self.staying.len() - 1)));
            }
        }
    }

    /// Settings that just fail to fit, unless those asked for do.
    fn beyond(&self, plan: &Plan) -> Settings {
        match plan.turns(Knob::Context) {
            true => Settings { context: plan.settings.context + self.context_step(), ..plan.settings.clone() },
            false => self.loads.asked.clone(),
        }
    }

    fn context_step(&self) -> u64 {
        self.loads.allowed.context.map_or(1, |limits| limits.step)
    }

    /// The bytes by which the model misses on its tightest device; negative if it fits.
    fn overflow(&self, member: &Member, settings: &Settings) -> i128 {
        let request = self.request_for(slice::from_ref(member));
        let usage = request.workload.usage(&Settings { gpu_layers: request.asked.gpu_layers, ..settings.clone() });
        let budget = Budget::new(&request, &self.policy);
        budget.demands(&usage).map(|demand| i128::from(demand.need) - i128::from(demand.limit)).max().unwrap_or(0)
    }

    fn plan_for(&self, members: &[Member]) -> Outcome {
        let request = self.request_for(members);
        Planner { request: &request, policy: &self.policy, budget: &Budget::new(&request, &self.policy) }.own_plan(None)
    }

    fn request_for(&self, members: &[Member]) -> Request {
        let mut request = joint::request(self.loads, members, &self.policy);
        request.allowed.least_context = self.least_context;
        request.allowed.slots.take_if(|_| self.keeps_slots);
        request
    }

    /// One request for the models that stay. Where none can, the closest is made to spill as little as it can.
    pub fn request(&self) -> Request {
        if !self.staying.is_empty() {
            return self.request_for(&self.staying);
        }
        let mut request = self.request_for(&self.left_out[..1]);
        request.allowed.layers = !self.left_out[0].forced && !self.loads.is_running;
        request
    }

    /// The plan for [`Self::request`] in the server's terms: it places the layers itself, and is steered by its
    /// headroom and by how many models it may keep loaded.
    pub fn complete(&self, Plan { mut settings, mut usage, changes }: Plan) -> Plan {
        let headroom = headroom::needed(self, &settings);
        let limit = self.members().next().expect("a server has a model");
        let in_servers_terms = |change| match change {
            Change::Setting(Knob::Layers) => {
                settings.gpu_layers = limit.layers;
                Change::Handover(vec![headroom.unwrap_or(limit.headroom); self.loads.gpus.len()])
            }
            change => change,
        };
        let mut changes: Vec<_> = changes.into_iter().map(in_servers_terms).collect();
        if changes.iter().any(|change| matches!(change, Change::Handover(_))) {
            // The server goes by its headroom, and not by the margin.
            let leaves = |placed: &Placement| placed.slack(&self.loads.gpus) >= headroom.or(Some(limit.headroom));
            let placed = limit.place(&settings, limit.most_layers(&settings, leaves)).usage;
            usage.gpus.iter_mut().zip(placed.gpus).for_each(|(used, placed)| used.per_token = placed.per_token);
            (usage.ram.weights, usage.ram.per_token) = (placed.ram.weights, placed.ram.per_token);
        }
        if changes.contains(&Change::Setting(Knob::Split)) {
            let layers = limit.place(&settings, limit.layers).layers;
            settings.split = Some(layers.into_iter().map(|count| count as f32).collect());
        }
        let from = self.members().map(|member| member.headroom).min().unwrap_or(0);
        changes.extend(headroom.map(|to| Change::Headroom { from, to }));
        let may_unload = self.loads.loaded_models == Origin::Default && !self.policy.keeps(Keep::Models);
        let pairs = headroom::pairs(self, &settings, headroom);
        if may_unload && pairs.crowded.is_some() && !pairs.any_fits {
            settings.loaded_models = 1;
            changes.push(Change::Setting(Knob::LoadedModels));
        }
        Plan { settings, usage, changes }
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.staying.iter().chain(&self.left_out)
    }
}
