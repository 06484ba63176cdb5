//! The library behind the `vramguard` binary. It has no stable API.
//!
//! Modules import only those listed before them in `docs/architecture.md`, which also shows the flow.

mod cache;
mod cli;
mod command;
mod commands;
mod deploy;
mod duration;
mod env;
mod estimate;
mod files;
mod guard;
mod http;
mod launch;
mod machine;
mod model;
mod note;
mod options;
mod order;
mod os;
mod parallel;
mod paths;
mod plan;
mod report;
mod request;
mod secrets;
mod size;
mod state;
mod terminal;
mod tools;
mod uv;
mod watch;
mod yaml;

pub use cli::main;

#[doc(hidden)]
pub mod internals;
