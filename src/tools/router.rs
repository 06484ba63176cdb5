//! A server that starts a process for each model that is asked for, each with settings of its own.

use anyhow::Result;

use super::Job;
use crate::command::CommandLine;
use crate::note::Note;

pub struct Router {
    pub models: Vec<RoutedModel>,
    /// How many models it keeps loaded. `None`: it goes by their memory, not by their number.
    pub most_loaded: Option<usize>,
    pub writer: Box<dyn RouterWriter>,
    pub notes: Vec<Note>,
}

pub struct RoutedModel {
    /// What a request calls it.
    pub name: String,
    /// The command that the router would start for it.
    pub command: CommandLine,
    pub job: Result<Job>,
}

pub trait RouterWriter {
    /// `commands` has what each model's command is to become, if it changes, and `most_loaded` a new limit.
    fn write(&self, commands: &[Option<&CommandLine>], most_loaded: Option<usize>) -> Result<RouterRewrite>;
}

#[derive(Default)]
pub struct RouterRewrite {
    pub command: CommandLine,
    /// The text of a file, whose path is to follow the command's last word.
    pub preset: Option<String>,
    /// How a new limit is written, as in `--models-max 1`.
    pub limit_spelling: String,
    pub notes: Vec<Note>,
}
