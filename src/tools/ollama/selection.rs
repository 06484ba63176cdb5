//! Which models can stay wholly on the GPU, and the one request that keeps them there.

use std::cmp::Reverse;
use std::rc::Rc;
use std::{mem, slice};

use super::fleet;
use super::runner::Runner;
use super::server::Server;
use crate::plan::{self, Budget, Knob, Margin, Plan, Policy};
use crate::request::{CacheType, Request, Settings};
use crate::tools::ggml::CONTEXT_STEP;

pub struct Selection {
    pub server: Rc<Server>,
    pub policy: Policy,
    /// The first sets the limit.
    pub staying: Vec<Rc<Runner>>,
    /// The first comes closest to fitting.
    pub left_out: Vec<Rc<Runner>>,
    caches: Vec<CacheType>,
}

impl Selection {
    pub fn new(server: Rc<Server>, runners: Vec<Runner>, policy: &Policy) -> Self {
        let runners: Vec<_> = runners.into_iter().map(Rc::new).collect();
        let caches = fleet::tolerated_caches(&runners);
        let mut selection = Self { server, policy: policy.clone(), staying: Vec::new(), left_out: Vec::new(), caches };
        (selection.staying, selection.left_out) = runners.into_iter().partition(|runner| selection.can_stay(runner));
        selection.reconcile();
        let mut left_out = mem::take(&mut selection.left_out);
        left_out.sort_by_cached_key(|runner| selection.overflow(runner, &selection.server.settings));
        Self { left_out, ..selection }
    }

    /// Whether some settings would keep this model on the GPU, were it the only one. The margin never costs it that
    /// place: Ollama fills the GPUs to the brim with a model that spills, so nothing would be gained.
    fn can_stay(&self, runner: &Rc<Runner>) -> bool {
        let fits = || plan::plan(&self.request_for(slice::from_ref(runner)), &self.policy).is_ok();
        fits() || (self.drop_margin(runner) && fits())
    }

    /// Whether there was one to drop.
    fn drop_margin(&self, runner: &Runner) -> bool {
        self.policy.margin != Margin::Exact && runner.keeps_margin.replace(false)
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
            staying.sort_by_cached_key(|runner| Reverse(self.overflow(runner, &too_much)));
            self.staying = staying;
            if outcome.is_ok() {
                return;
            }
            let short = self.staying.partition_point(|runner| self.overflow(runner, &too_much) > 0).max(1);
            if self.staying[..short].iter().filter(|runner| self.drop_margin(runner)).count() == 0 {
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
    pub fn overflow(&self, runner: &Rc<Runner>, settings: &Settings) -> i128 {
        let request = self.request_for(slice::from_ref(runner));
        let usage = request.workload.usage(&Settings { gpu_layers: request.asked.gpu_layers, ..settings.clone() });
        let budget = Budget::new(&request, &self.policy);
        let on_gpus = usage.gpus.iter().enumerate().map(|(gpu, used)| (budget.need(gpu, used), budget.gpus[gpu].limit));
        let devices = on_gpus.chain(budget.ram.map(|limit| (budget.ram_need(&usage), limit)));
        devices.map(|(need, limit)| i128::from(need) - i128::from(limit)).max().unwrap_or(0)
    }

    fn request_for(&self, members: &[Rc<Runner>]) -> Request {
        fleet::request(&self.server, members, &self.caches, self.policy.margin)
    }
}
