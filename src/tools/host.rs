//! What an adapter may ask of the outside world.

use std::cell::OnceCell;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::env::Env;
use crate::machine::Machine;
use crate::model::hub::Hub;
use crate::options::Options;
use crate::state::claims::Claims;

pub struct Host<'a> {
    pub env: &'a Env,
    pub options: &'a Options,
    /// The real tool. `None`: it is not installed, so its newest release is assumed.
    pub executable: Option<&'a Path>,
    network_timeout: Duration,
    machine: OnceCell<Machine>,
}

impl<'a> Host<'a> {
    /// `network_timeout` is the time allowed for reading headers over the network.
    pub fn new(env: &'a Env, options: &'a Options, executable: Option<&'a Path>, network_timeout: Duration) -> Self {
        Self { env, options, executable, network_timeout, machine: OnceCell::new() }
    }

    /// Loads the driver on first use. What other launches have claimed does not count as free.
    pub fn machine(&self) -> Result<&Machine> {
        if let Some(machine) = self.machine.get() {
            return Ok(machine);
        }
        let claims = if self.options.vram.is_none() { Claims::pending(self.env) } else { Claims::default() };
        let mut machine = Machine::read(self.env, self.options.vram.as_deref(), self.options.ram)?;
        claims.subtract_from(&mut machine);
        Ok(self.machine.get_or_init(|| machine))
    }

    pub fn hub(&self) -> Hub {
        Hub::new(self.env, self.network_timeout)
    }

    /// The machine, if an adapter asked for it.
    pub fn into_machine(self) -> Option<Machine> {
        self.machine.into_inner()
    }
}
