//! `vramguard systemd`.

use std::process::ExitCode;

use crate::guard::Guard;

/// `own_args` are vramguard's options as typed, which the unit repeats.
pub fn run(_guard: &Guard, _own_args: &[std::ffi::OsString]) -> anyhow::Result<ExitCode> {
    Ok(ExitCode::FAILURE)
}
