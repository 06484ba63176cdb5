//! One adapter for each tool: its command line in, a request out; a plan in, its command line out.

pub mod argparse;
mod ggml;
mod host;
pub mod kobold;
pub mod llama;
pub mod lm_studio;
pub mod ollama;
pub mod probe;
pub mod vllm;

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
pub use host::Host;

use crate::command::CommandLine;
use crate::note::Note;
use crate::plan::{Knob, Outcome, Plan, Planner};
use crate::request::{Request, Settings};

pub static TOOLS: [&Tool; 5] = [&llama::TOOL, &ollama::TOOL, &kobold::TOOL, &vllm::TOOL, &lm_studio::TOOL];

pub struct Tool {
    /// The usual command. It also names the tool in `--tool`, the config, aliases and shims.
    pub name: &'static str,
    pub recognises: fn(&CommandLine) -> bool,
    /// `None`: the command loads no model, and `Host::machine` was not called. An error: it cannot be judged,
    /// or with `AlreadyLoaded` need not be.
    pub read: fn(&CommandLine, &Host) -> Result<Option<Job>>,
    /// How the command behaves as a process. Known from its words alone, so also when it cannot be judged.
    pub behaviour: fn(&CommandLine) -> Behaviour,
    /// Flags whose values are never printed or stored.
    pub secret_flags: &'static [&'static str],
}

impl Tool {
    pub fn named(name: &str) -> Option<&'static Self> {
        TOOLS.into_iter().find(|tool| tool.name == name)
    }

    /// Those of `tool`, or of every tool where it is not known.
    pub fn secret_flags(tool: Option<&Self>) -> Vec<&'static str> {
        let tools = tool.as_ref().map_or(&TOOLS[..], std::slice::from_ref);
        tools.iter().flat_map(|tool| tool.secret_flags).copied().collect()
    }

    pub fn of(command: &CommandLine) -> Option<&'static Self> {
        TOOLS.into_iter().find(|tool| (tool.recognises)(command))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Behaviour {
    /// It starts workers that can outlive it.
    pub has_workers: bool,
    /// It only asks another process to load the model: there is nothing to supervise or restart.
    pub is_client: bool,
    /// It loads models on demand and outlives a failed load, so its plan is no claim on VRAM.
    pub loads_later: bool,
    /// It gives its VRAM back while it is idle, and takes it again unasked.
    pub sleeps: bool,
    /// Text on stderr that means it ran out of VRAM.
    pub out_of_memory: &'static [&'static str],
    /// It may exit 0 after it ran out of VRAM.
    pub fails_with_zero: bool,
}

/// Ends the reading of a client's command early: the model of this name is wholly on the GPU.
#[derive(Debug)]
pub struct AlreadyLoaded(pub String);

impl fmt::Display for AlreadyLoaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is already loaded, wholly on the GPU", self.0)
    }
}

/// A command that loads a model, understood.
pub struct Job {
    pub request: Request,
    pub writer: Box<dyn Writer>,
    /// The model as the user named it: a path, a repository or a store's name.
    pub model: String,
    /// The first GGUF file, if it is on disk, for hints about smaller quants beside it.
    pub file: Option<PathBuf>,
    pub notes: Vec<Note>,
    /// A URL that answers 200 once the model is loaded.
    pub ready_url: Option<String>,
    /// The plan is only advice: its changes are made elsewhere, and the command always runs as typed.
    pub advisory: bool,
}

impl Job {
    pub fn plan(&self, planner: Planner, max_context: Option<u64>) -> Outcome {
        let mut plan = planner.plan(max_context)?;
        self.writer.amend(&mut plan);
        Ok(plan)
    }
}

pub trait Writer {
    /// Adds the changes that concern no single load, such as how many models may be loaded together.
    fn amend(&self, _plan: &mut Plan) {}

    /// What to say of the settings that the tool will run with, changed or not.
    fn remarks(&self, _settings: &Settings) -> Vec<Note> {
        Vec::new()
    }

    /// Called only for a plan with changes.
    fn write(&self, plan: &Plan) -> Rewrite;
}

#[derive(Clone, Debug, Default)]
pub struct Rewrite {
    pub command: CommandLine,
    /// How each change is written, as in `-c 17408` or `OLLAMA_NUM_PARALLEL=1`.
    pub spellings: Vec<(Knob, String)>,
    pub notes: Vec<Note>,
}
