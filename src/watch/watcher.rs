//! Watches beside a supervised launch, on a thread, so that no driver or service can hold up a signal.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;

use super::alerts::{Dispatcher, Kind};
use super::{Action, Config, Event, Monitor, Pace, Record};
use crate::env::Env;
use crate::machine::{Gpu, Machine, Order, Sensor};
use crate::terminal::say;

type PlannedUse = Vec<(String, u64)>;

pub struct Watcher {
    tool: String,
    plans: Sender<PlannedUse>,
    alerts: Dispatcher,
}

impl Watcher {
    /// Returns at once. `act` is called on another thread.
    pub fn start(config: &Config, env: &Env, tool: &str, act: impl Fn(Action) + Send + 'static) -> Self {
        let alerts = Dispatcher::start(config, env, say);
        let (plans, planned) = mpsc::channel();
        let watcher = Self { tool: tool.into(), plans, alerts: alerts.clone() };
        let (config, env, tool) = (config.clone(), env.clone(), tool.to_owned());
        let respond = move |action, reason: String| {
            match action {
                Action::HalveContext => say(format!("{reason}; asking for a restart of {tool} with half the context")),
                Action::Stop => alerts.raise(Kind::Stopped, format!("stopping {tool}: {reason}")),
            }
            act(action);
        };
        let monitor = Monitor::new(&config, &env, Sensor::new(&env), watcher.alerts.clone());
        let follow = move || follow(monitor, &config, &env, &planned, respond);
        if let Err(error) = thread::Builder::new().name("watch".into()).spawn(follow) {
            say(format!("cannot watch: {error}"));
        }
        watcher
    }

    /// Never blocks. The supervisor has its own words for the log, so these alerts are only sent.
    pub fn notify(&self, event: Event) {
        let (kind, text) = match event {
            Event::Planned(plan) => return drop(self.plans.send(plan)),
            Event::Died(how) => (Kind::Died, format!("{} {how}", self.tool)),
            Event::Restarted(why) => (Kind::Restarted, format!("{} was restarted: {why}", self.tool)),
        };
        self.alerts.send(kind, &text);
    }

    pub fn finish(self) {
        drop(self.plans);
        self.alerts.drain();
    }
}

/// Runs from the first plan until the watcher is dropped.
fn follow(
    mut monitor: Monitor,
    config: &Config,
    env: &Env,
    plans: &Receiver<PlannedUse>,
    respond: impl Fn(Action, String),
) {
    let Ok(mut plan) = plans.recv() else { return };
    let mut record = config.csv.as_deref().map(|path| Record::new(Some(path)));
    let pace = Pace::new(config.period());
    if let Err(error) = monitor.read() {
        say(format!("cannot watch yet: {error:#}"));
    }
    loop {
        if let Ok(machine) = monitor.read() {
            let gpus = servers_gpus(&machine, &plan, env);
            record.as_mut().and_then(|record| record.write(&gpus)).into_iter().for_each(say);
            if let Some((action, reason)) = monitor.judge(&gpus, &plan) {
                respond(action, reason);
            }
        }
        match plans.recv_timeout(pace.until_next()) {
            Ok(next) => {
                plan = next;
                monitor.alarm.rearm();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// A card that the server does not use is no reason to stop it.
fn servers_gpus(machine: &Machine, plan: &PlannedUse, env: &Env) -> Vec<Gpu> {
    let planned: Vec<_> = machine.gpus.iter().filter(|gpu| plan.iter().any(|(id, _)| *id == gpu.id)).cloned().collect();
    if planned.is_empty() { machine.visible(env, Order::Driver) } else { planned }
}
