//! What a tool needs of a service manager.

use crate::command::CommandLine;
use crate::env::Env;

#[derive(Clone, Copy)]
pub struct Service {
    /// The variables that it reads, beyond those of drivers and the network. A `*` stands for any ending.
    pub variables: &'static str,
    /// Set if its installer makes a unit that bears its name, and runs as a user of that name.
    pub own_unit: Option<OwnUnit>,
    /// Why the RAM that this command will take cannot be known in advance, if it cannot.
    pub unbounded_ram: fn(&CommandLine, &Env) -> Option<&'static str>,
}

#[derive(Clone, Copy)]
pub struct OwnUnit {
    /// In a user's shell, these describe a client or that user's files, and would be wrong for the server.
    pub client_variables: &'static str,
}

impl Service {
    /// For a tool that only ever asks another process.
    pub const NONE: Self = Self { variables: "", own_unit: None, unbounded_ram: |_, _| None };
}
