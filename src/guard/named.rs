//! One of several launches that are judged together: a router's model, or a service in a deployment file.

use std::path::PathBuf;

use super::Judgement;
use crate::command::CommandLine;
use crate::tools::Tool;

pub struct Named {
    /// What the user calls it.
    pub name: String,
    pub typed: CommandLine,
    pub tool: Option<&'static Tool>,
    pub judgement: Judgement,
    pub place: Option<Place>,
}

/// Where a deployment file has it.
#[derive(Clone)]
pub struct Place {
    pub file: PathBuf,
    pub line: usize,
}
