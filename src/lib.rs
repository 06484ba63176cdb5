//! The library behind the `vramguard` binary. It is public for the tests and fuzzers, and is no stable API.
//!
//! Data flows one way: command line → [`request`] → [`estimate`] → [`plan`] → command line → [`launch`].

pub mod cache;
pub mod cli;
pub mod command;
pub mod commands;
pub mod env;
pub mod estimate;
pub mod files;
pub mod guard;
pub mod http;
pub mod launch;
pub mod machine;
pub mod model;
pub mod note;
pub mod options;
pub mod plan;
pub mod report;
pub mod request;
pub mod size;
pub mod state;
pub mod tools;
pub mod watch;
