//! Finds the real tool, and runs it. Nothing here knows of GPUs.

mod exec;
pub mod find;
mod inherited;
pub mod keeper;
pub mod nesting;

use std::process::ExitCode;

pub use exec::Program;

use crate::report::terminal;

/// Why the tool did not start. The statuses are those of `env` and the shells.
#[derive(Debug)]
pub struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    pub const REFUSED: u8 = 125;
    const NOT_EXECUTABLE: u8 = 126;
    const NOT_FOUND: u8 = 127;

    /// Always with a line, since the tool may use the same statuses.
    pub fn report(&self) -> ExitCode {
        terminal::say(&self.message);
        ExitCode::from(self.status)
    }
}
