//! The one path from a command to a verdict: command line → request → plan → command line.

use std::path::PathBuf;
use std::time::Duration;

use crate::command::CommandLine;
use crate::env::Env;
use crate::launch::find;
use crate::note::Note;
use crate::options::{Options, Sources};
use crate::plan::{Plan, Refusal};
use crate::tools::{Job, Rewrite, Tool};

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
    pub patience: Duration,
    /// Bytes that a failed attempt showed to be missing, for each of the tool's GPUs. Adds to what is learned.
    pub shortfall: Vec<u64>,
    /// The context to stay within, whatever was asked.
    pub max_context: Option<u64>,
}

pub enum Judgement {
    NoModel,
    Unknown(anyhow::Error),
    Judged(Box<Judged>),
}

pub struct Judged {
    pub job: Job,
    pub options: Options,
    pub outcome: Result<Plan, Box<Refusal>>,
    /// The typed command, unless the plan has changes.
    pub rewrite: Rewrite,
    pub notes: Vec<Note>,
}

impl<'a> Guard<'a> {
    pub fn new(typed: CommandLine, sources: &'a Sources, env: &'a Env) -> Self {
        let named = sources.resolve(None, None).tool;
        let tool = named.as_deref().and_then(Tool::named).or_else(|| Tool::of(&typed));
        let options = sources.resolve(tool.map(|tool| tool.name), None);
        let executable = find::executable(&typed, options.path.as_deref(), env);
        Self { typed, tool, executable, options, env, sources }
    }

    /// Reads the machine afresh each time.
    pub fn judge(&self, _circumstances: &Circumstances) -> Judgement {
        Judgement::NoModel
    }
}
