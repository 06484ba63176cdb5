//! `vramguard check` and `--dry-run`: a verdict, and no server.

use std::process::ExitCode;

use crate::guard::Guard;

pub fn run(_guard: &Guard, _format: crate::report::Format) -> ExitCode {
    ExitCode::FAILURE
}

pub fn dry_run(_guard: &Guard) -> ExitCode {
    ExitCode::FAILURE
}
