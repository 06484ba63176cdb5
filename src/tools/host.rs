//! What an adapter may ask of the outside world.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::env::Env;
use crate::machine::{Machine, Reading};
use crate::model::hub::Hub;
use crate::note::Note;

pub struct Host<'a> {
    pub env: &'a Env,
    /// The real tool. `None`: it is not installed, or would run elsewhere.
    pub executable: Option<&'a Path>,
    /// The release to plan for if the tool cannot be asked.
    pub version: Option<&'a str>,
    /// The models of a store to plan for. Empty: all.
    pub models: &'a [String],
    /// The context that a server's client asks for.
    pub client_context: Option<u64>,
    /// The time allowed for reading headers over the network.
    pub network_timeout: Duration,
    pub measure: Measure,
    pub reading: &'a Reading,
}

/// When to ask an engine what a model takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Measure {
    Auto,
    Always,
    Never,
}

impl Host<'_> {
    /// Lets the driver start while the tool and its models are read. A command that loads nothing never wakes a GPU.
    pub fn expect_model(&self) -> Result<()> {
        self.reading.start()
    }

    pub fn machine(&self) -> Result<&Machine> {
        self.reading.get()
    }

    /// Names the `release` that is planned for, since `cause` kept the tool from telling its own.
    pub fn assuming(&self, cause: impl Display, release: impl Display) -> Note {
        Note::Assumed(match self.version {
            Some(_) => format!("{release} is assumed, from the stated version"),
            None if self.env.paths().is_here() => format!("{cause:#}, so {release} is assumed"),
            None => format!("no version is stated, so {release} is assumed"),
        })
    }

    pub fn hub(&self) -> Hub {
        Hub::new(self.env, self.network_timeout).remembering()
    }
}
