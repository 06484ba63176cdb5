//! Which models can stay wholly on the GPU, and the one request that keeps them there.

use std::cmp::Reverse;
use std::rc::Rc;
use std::{mem, slice};

use super::fleet::{self, Member};
use super::runner::Runner;
use super::server::Server;
use crate::plan::{self, Budget, Knob, Margin, Plan, Policy};
use crate::request::{CacheType, Request, Settings};
use crate::tools::ggml::CONTEXT_STEP;

pub struct Selection {
    pub server: Rc<Server>,
    pub policy: Policy,
    /// The first sets the limit.
    pub staying: Vec<Member>,
    /// The first comes closest to fitting.
    pub left_out: Vec<Member>,
    installed: usize,
    caches: Vec<CacheType>,
}

impl Selection {
    pub fn new(server: Rc<Server>, runners: Vec<Runner>, policy: &Policy) -> Self {
        let caches = fleet::tolerated_caches(&runners);
        let installed = runners.iter().map(|runner| runner.names().count()).sum();
        let mut selection =
            Self { server, policy: policy.clone(), staying: Vec::new(), left_out: Vec::new(), installed, caches };
        for runner in runners {
            let mut member = Member { runner: Rc::new(runner), keeps_margin: true };
            let mut stays = selection.can_stay(&member);
            // The margin never costs a model its place: Ollama fills the GPUs to the brim with one that spills.
            if !stays && selection.has_margin(&member) {
                member.keeps_margin = false;
                stays = selection.can_stay(&member);
            }
            if stays { &mut selection.staying } else { &mut selection.left_out }.push(member);
        }
        selection.reconcile();
        let mut left_out = mem::take(&mut selection.left_out);
        left_out.sort_by_cached_key(|member| selection.overflow(member, &selection.server.settings));
        Self { left_out, ..selection }
    }

    /// Whether some settings would keep this model on the GPU, were it the only one.
    fn can_stay(&self, member: &Member) -> bool {
        plan::plan(&self.request_for(slice::from_ref(member)), &self.policy).is_ok()
    }

    fn has_margin(&self, member: &Member) -> bool {
        self.policy.margin != Margin::Exact && member.keeps_margin
    }

    /// Where no model can stay, it is that of the one that comes closest.
    pub fn request(&self) -> Request {
        self.request_for(if self.staying.is_empty() { self.left_out.get(..1).unwrap_or(&[]) } else { &self.staying })
    }

    /// Puts the model that sets the limit first. Two can want opposite things, as when flash attention shrinks one
    /// and makes Ollama turn it off for the other; those that suffer then give way.
    fn reconcile(&mut self) {
        while self.staying.len() > 1 {
            let outcome = plan::plan(&self.request(), &self.policy);
            let too_much = outcome.as_ref().map_or_else(|refusal| refusal.settings.clone(), |plan| self.beyond(plan));
            let mut staying = mem::take(&mut self.staying);
            staying.sort_by_cached_key(|member| Reverse(self.overflow(member, &too_much)));
            self.staying = staying;
            if outcome.is_ok() {
                return;
            }
            let short = self.staying.partition_point(|member| self.overflow(member, &too_much) > 0).max(1);
            if self.staying[..short].iter().any(|member| self.has_margin(member)) {
                self.staying[..short].iter_mut().for_each(|member| member.keeps_margin = false);
            } else {
                // Each could stay alone, so one always does.
                self.left_out.extend(self.staying.drain(..short.min(self.staying.len() - 1)));
            }
        }
    }

    /// Settings that just fail to fit, unless those asked for do.
    fn beyond(&self, plan: &Plan) -> Settings {
        if plan.changes.contains(&Knob::Context) {
            Settings { context: plan.settings.context + CONTEXT_STEP, ..plan.settings.clone() }
        } else {
            self.server.settings.clone()
        }
    }

    /// The bytes by which the model misses on its tightest device; negative if it fits.
    pub fn overflow(&self, member: &Member, settings: &Settings) -> i128 {
        let request = self.request_for(slice::from_ref(member));
        let usage = request.workload.usage(&Settings { gpu_layers: request.asked.gpu_layers, ..settings.clone() });
        let budget = Budget::new(&request, &self.policy);
        let on_gpus = usage.gpus.iter().enumerate().map(|(gpu, used)| (budget.need(gpu, used), budget.gpus[gpu].limit));
        let devices = on_gpus.chain(budget.ram.map(|limit| (budget.ram_need(&usage), limit)));
        devices.map(|(need, limit)| i128::from(need) - i128::from(limit)).max().unwrap_or(0)
    }

    fn request_for(&self, members: &[Member]) -> Request {
        fleet::request(&self.server, members, self.installed, &self.caches, self.policy.margin)
    }
}
