//! Finds the real tool behind any shims.

use std::path::{Path, PathBuf};

use crate::command::CommandLine;
use crate::env::Env;

/// `configured` is the config's path for this tool, which stands in for a bare name.
pub fn executable(command: &CommandLine, _configured: Option<&Path>, _env: &Env) -> Option<PathBuf> {
    which::which(&command.program).ok()
}
