//! Follows VRAM over time, and raises the alarm.

mod alarm;
pub mod alerts;
mod config;
mod monitor;
mod record;
pub mod view;
mod watcher;

pub use config::{Config, Percent, Seconds};
pub use monitor::{Monitor, Pace};
pub use record::Record;
pub use watcher::Watcher;

/// What the watcher asks of the supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    HalveContext,
    Stop,
}

/// What the supervisor tells the watcher.
#[derive(Clone, Debug)]
pub enum Event {
    /// The tool is about to start, and its plan brings these GPUs' use to these levels. Empty if it has no plan.
    Planned(Vec<(String, u64)>),
    /// How, as in `ran out of VRAM`.
    Died(String),
    /// Why, and what changed.
    Restarted(String),
}
