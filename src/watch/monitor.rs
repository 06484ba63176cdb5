//! Turns readings into alerts, for `vramguard watch` and for a watched launch alike.

use std::time::{Duration, Instant};

use super::alarm::{Alarm, Crossing};
use super::alerts::{Dispatcher, Kind};
use super::{Action, Config, view};
use crate::env::Env;
use crate::machine::{Gpu, Machine, Sensor};
use crate::size::Size;
use crate::state::servers;

/// The holders that an alert names.
const NAMED_HOLDERS: usize = 3;

pub struct Monitor {
    sensor: Sensor,
    env: Env,
    pub alarm: Alarm,
    pub alerts: Dispatcher,
    /// Whether the last reading worked; `None` before the first.
    readable: Option<bool>,
}

impl Monitor {
    pub fn new(config: &Config, env: &Env, sensor: Sensor, alerts: Dispatcher) -> Self {
        Self { sensor, env: env.clone(), alarm: Alarm::new(config), alerts, readable: None }
    }

    /// A driver that stops answering is news, once. One that never answered is the caller's to report.
    pub fn read(&mut self) -> anyhow::Result<Machine> {
        let reading = self.sensor.read();
        if let (Some(true), Err(error)) = (self.readable.replace(reading.is_ok()), &reading) {
            self.alerts.raise(Kind::Unreadable, format!("the GPUs can no longer be read: {error:#}"));
        }
        reading
    }

    /// Raises the alerts that are due. An action that is due is returned, with its reason.
    ///
    /// Every guarded server's plan is allowed for. Ours is passed in, as its record may not have been written.
    pub fn judge(&mut self, gpus: &[Gpu], own_plan: &[(String, u64)]) -> Option<(Action, String)> {
        let others = servers::running(&self.env).into_iter().flat_map(|server| server.planned);
        let planned: Vec<_> = others.chain(own_plan.iter().cloned()).collect();
        let mut due = None;
        for (crossing, gpu) in self.alarm.observe(gpus, &planned, Instant::now()) {
            let place = gpu.card.pci.as_ref().filter(|_| gpus.len() > 1).map(|pci| format!(" at {pci}"));
            let name = format!("{}{}", gpu.name, place.unwrap_or_default());
            let state = format!("{}% full, with {} free", view::percent(gpu), Size(gpu.free));
            match crossing {
                Crossing::Above => self.alerts.raise(Kind::High, format!("{name} is {state}{}", holders(gpu))),
                Crossing::Recovered => self.alerts.raise(Kind::Recovered, format!("{name} is back to {state}")),
                Crossing::Act(action) => due = Some((action, format!("{name} is {state}"))),
            }
        }
        due
    }
}

fn holders(gpu: &Gpu) -> String {
    let sized = gpu.holders.iter().filter_map(|holder| Some((holder, Size(holder.bytes?))));
    let clauses = sized.map(|(holder, size)| format!("; {} (pid {}) holds {size}", holder.name, holder.pid));
    clauses.take(NAMED_HOLDERS).collect()
}

/// Keeps readings on the beat, however long each takes. Beats that were missed are not made up for.
pub struct Pace {
    start: Instant,
    period: Duration,
}

impl Pace {
    pub fn new(period: Duration) -> Self {
        Self { start: Instant::now(), period }
    }

    pub fn until_next(&self) -> Duration {
        self.period.mul_f64(1.0 - self.start.elapsed().div_duration_f64(self.period).fract())
    }
}
