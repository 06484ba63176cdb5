//! The one path from a command to a verdict: command line → request → plan → command line.

use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::command::CommandLine;
use crate::env::Env;
use crate::launch::find;
use crate::note::Note;
use crate::options::{Options, Sources};
use crate::plan::{Budget, Outcome, Planner};
use crate::secrets;
use crate::state::learned;
use crate::tools::argparse::python;
use crate::tools::{AlreadyLoaded, Host, Job, Rewrite, TOOLS, Tool};
use crate::uv;

pub struct Guard<'a> {
    pub typed: CommandLine,
    pub tool: Option<&'static Tool>,
    pub executable: Option<PathBuf>,
    /// For the tool; `Judged::options` adds the model's.
    pub options: Options,
    pub env: &'a Env,
    pub sources: &'a Sources,
}

/// What one judgement must allow for.
#[derive(Clone, Debug, Default)]
pub struct Circumstances {
    /// The time allowed for reading headers over the network.
    pub network_timeout: Duration,
    /// Bytes that a failed attempt showed to be missing, for each of the tool's GPUs. Adds to what is learned.
    pub shortfall: Vec<u64>,
    /// The context to stay within, whatever was asked.
    pub max_context: Option<u64>,
}

pub enum Judgement {
    NoModel,
    Loaded(AlreadyLoaded),
    Unknown(anyhow::Error),
    Judged(Box<Judged>),
}

pub struct Judged {
    pub tool: &'static Tool,
    pub job: Job,
    pub options: Options,
    pub budget: Budget,
    pub max_context: Option<u64>,
    pub outcome: Outcome,
    /// The typed command, unless the plan has changes.
    pub rewrite: Rewrite,
    pub notes: Vec<Note>,
}

impl<'a> Guard<'a> {
    pub fn new(typed: CommandLine, sources: &'a Sources, env: &'a Env) -> Self {
        let named = sources.resolve(None, None).tool;
        let tool = named.as_deref().and_then(Tool::named).or_else(|| Tool::of(&typed));
        let mut options = sources.resolve(tool.map(|tool| tool.name), None);
        // The config's path is that of the tool, and cannot stand in for a program that starts it.
        if python::target(&typed).is_some() || uv::Run::of(&typed).is_some() {
            options.path = None;
        }
        let executable = find::executable(&typed, options.path.as_deref(), env);
        Self { typed, tool, executable, options, env, sources }
    }

    /// Reads the machine afresh each time.
    pub fn judge(&self, circumstances: &Circumstances) -> Judgement {
        // A fault of ours must not keep a server from starting.
        let attempt = panic::catch_unwind(AssertUnwindSafe(|| self.try_to_judge(circumstances)));
        match attempt.unwrap_or_else(|_| Err(anyhow!("vramguard hit a bug; please report the lines above"))) {
            Ok(None) => Judgement::NoModel,
            Ok(Some(judged)) => Judgement::Judged(Box::new(judged)),
            Err(cause) => cause.downcast().map_or_else(Judgement::Unknown, Judgement::Loaded),
        }
    }

    fn try_to_judge(&self, circumstances: &Circumstances) -> Result<Option<Judged>> {
        let tool = self.tool.with_context(|| {
            let names = TOOLS.map(|tool| tool.name).join(", ");
            format!("it is none of {names}; `--tool` names one that goes by another name")
        })?;
        let host = Host::new(self.env, &self.options, self.executable.as_deref(), circumstances.network_timeout);
        let Some(mut job) = (tool.read)(&self.typed, &host)? else { return Ok(None) };

        let options = self.sources.resolve(Some(tool.name), Some(&job.model));
        let mut budget = Budget::new(&job.request, &options.policy);
        budget.add_shortfall(&learned::recall(self.env, tool, &secrets::url(&job.model), &mut job));
        budget.add_shortfall(&circumstances.shortfall);
        let planner = Planner { request: &job.request, policy: &options.policy, budget: &budget };
        let max_context = circumstances.max_context;
        let outcome = job.plan(planner, max_context);

        let rewrite = match &outcome {
            Ok(plan) if !plan.changes.is_empty() => job.writer.write(plan),
            _ => Rewrite { command: self.typed.clone(), ..Rewrite::default() },
        };
        let machine_notes = host.into_machine().map(|machine| machine.notes).unwrap_or_default();
        let applied = outcome.as_ref().ok().filter(|_| !options.force).map(|plan| &plan.settings);
        let remarks = job.writer.remarks(applied.unwrap_or(&job.request.asked));
        let notes = [machine_notes, job.notes.clone(), remarks, rewrite.notes.clone()].concat();
        Ok(Some(Judged { tool, job, options, budget, max_context, outcome, rewrite, notes }))
    }
}

impl Judged {
    pub fn fits_as_typed(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|plan| plan.changes.is_empty())
    }

    /// Whether the plan is carried out. Otherwise the command runs as typed, whatever the verdict.
    pub fn is_binding(&self) -> bool {
        !self.options.force && !self.job.advisory
    }

    pub fn is_refused(&self) -> bool {
        self.is_binding() && self.outcome.is_err()
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner { request: &self.job.request, policy: &self.options.policy, budget: &self.budget }
    }
}
