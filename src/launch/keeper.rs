//! The process between the guard and a supervised tool.

use std::process::ExitCode;

pub fn run_if_called() -> Option<ExitCode> {
    None
}
