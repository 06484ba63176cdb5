//! What one model can do on this machine. It is worked out as `check` would judge the commands.

use anyhow::{Result, bail};

use super::{Circumstances, Guard, changes, learned_bytes};
use crate::command::CommandLine;
use crate::estimate::speed::SpeedModel;
use crate::machine::Reading;
use crate::plan::{Knob, Longest, Plan, Terms};
use crate::request::Request;
use crate::size::Size;
use crate::tools::Resolved;

/// Coding agents send 24,000 tokens in their first request, so below this an 8-bit cache is worth its small loss.
const COMFORTABLE_CONTEXT: u64 = 32768;

pub struct Capacity {
    pub file_bytes: u64,
    /// The longest context wholly on the GPU, with a 16-bit and with an 8-bit cache, and the most that it can use.
    pub f16: Option<u64>,
    pub q8_0: Option<u64>,
    pub limit: u64,
    pub is_rough: bool,
    /// The best way to run it. `None`: there is none.
    pub launch: Option<Launch>,
}

pub struct Launch {
    pub command: CommandLine,
    pub context: u64,
    pub tokens_per_second: Option<f64>,
    /// Where `--min-ctx` does not fit wholly on the GPU: what it costs, in a few words.
    pub cost: Option<String>,
}

impl Guard<'_> {
    /// The command asks for every layer on the GPU, one slot, and the longest context that the model can use.
    pub fn capacity(&self, reading: &Reading, circumstances: &Circumstances) -> Result<Capacity> {
        let tool = self.known_tool()?;
        let Resolved::Job(job) = self.resolve(tool, reading, circumstances)? else { bail!("it is not a model") };
        let (_, learned, terms) = self.terms(tool, None, &job, reading.get()?, circumstances);
        let terms = Terms { shortfall: learned_bytes(&job.loads, &learned), ..terms };
        let Longest { limit, as_asked, eight_bit } = terms.longest(&job.loads);
        let context = |plan: &Option<Plan>| plan.as_ref().map(|plan| plan.settings.context);
        let (f16, q8_0) = (context(&as_asked), context(&eight_bit));
        let least = limit.min(terms.policies[0].min_context);
        let launch = |plan: &Plan, cost| Launch {
            command: job.writer.write(plan).command,
            context: plan.settings.context,
            tokens_per_second: SpeedModel::FITTED.tokens_per_second(&plan.usage, job.loads.gpus(), terms.ram_bandwidth),
            cost,
        };
        let whole = if f16 >= q8_0.min(Some(COMFORTABLE_CONTEXT.max(least))) { as_asked } else { eight_bit };
        let launch = match whole.filter(|plan| plan.settings.context >= least) {
            Some(plan) => Some(launch(&plan, None)),
            None => {
                let decision = Terms { max_context: Some(least), ..terms.clone() }.decide(&job.loads);
                decision.outcome.ok().map(|plan| launch(&plan, Some(cost(&decision.request, &plan))))
            }
        };
        Ok(Capacity { file_bytes: job.file_bytes, f16, q8_0, limit, is_rough: job.loads.is_rough(), launch })
    }
}

/// The dearest change that is not the context's.
fn cost(request: &Request, plan: &Plan) -> String {
    match plan.knobs().rfind(|knob| *knob != Knob::Context && !Knob::PROMPT_CACHES.contains(knob)) {
        _ if !plan.usage.uses_a_gpu() || plan.settings.gpu_layers == 0 => "runs on the CPU".into(),
        _ if plan.moves_weights() => format!("{} of weights in RAM", Size(plan.usage.ram.weights)),
        Some(knob) => changes::of_setting(knob, request, &plan.settings).to_string(),
        None => "less than the margin free".into(),
    }
}
