//! One of several launches that are judged together: a router's model, or a service in a deployment file.

use super::Judgement;
use crate::command::CommandLine;
use crate::tools::Tool;

pub struct Named {
    /// What the user calls it.
    pub name: String,
    pub typed: CommandLine,
    pub tool: Option<&'static Tool>,
    pub judgement: Judgement,
}
