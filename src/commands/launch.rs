//! `vramguard TOOL ARGS…`.

use std::process::ExitCode;

use crate::guard::Guard;

pub fn run(_guard: &Guard) -> ExitCode {
    ExitCode::FAILURE
}

/// For `VRAMGUARD=off`: runs the real tool, and reads no config or driver.
pub fn bypass(_typed: &crate::command::CommandLine, _env: &crate::env::Env) -> ExitCode {
    ExitCode::FAILURE
}
