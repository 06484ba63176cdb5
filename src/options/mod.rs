//! vramguard's own options. An option beats a variable, which beats the config file.

use std::path::PathBuf;
use std::time::Duration;

use crate::plan::Policy;
use crate::watch;

/// The options in force for one tool and model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub policy: Policy,
    pub vram: Option<Vec<u64>>,
    pub ram: Option<u64>,
    /// One of the names in `tools::TOOLS`.
    pub tool: Option<String>,
    /// Where the real tool is, in place of a search of `PATH`.
    pub path: Option<PathBuf>,
    /// Ollama: plan for these models only.
    pub models: Vec<String>,
    pub wait: Duration,
    pub force: bool,
    pub mode: Mode,
    pub grace: Duration,
    pub quiet: bool,
    pub verbose: bool,
    pub watch: watch::Config,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    #[default]
    Auto,
    Exec,
    Supervise,
}

/// The command line, the variables and the config file, read but not yet merged.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub options: Options,
}

impl Sources {
    /// Config sections for `tool` and `model` apply where they are given.
    pub fn resolve(&self, _tool: Option<&str>, _model: Option<&str>) -> Options {
        self.options.clone()
    }
}
