//! Finds the real tool, and runs it. Nothing here knows of GPUs.
//!
//! The guard either becomes the tool, or stays as a [`Supervisor`] with a [`keeper`] between itself and the tool.

mod exec;
pub mod find;
mod inherited;
pub mod keeper;
pub mod nesting;
mod pairing;
mod relay;
pub mod signals;
mod supervisor;
mod sweep;
mod workers;

use std::process::ExitCode;
use std::time::Duration;

pub use exec::Program;
pub use supervisor::{Ending, Status, Stop, Supervisor};

use crate::terminal;

/// After the grace: for a tool that is slow to die of SIGKILL, then for its workers and the last of its output.
pub const LONGEST_CLEANUP: Duration = Duration::from_secs(15);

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
        ExitCode::from(self.say())
    }

    fn say(&self) -> u8 {
        terminal::say(&self.message);
        self.status
    }
}
