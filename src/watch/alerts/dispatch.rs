//! Delivers alerts in the background. Each channel has a thread, so a slow one delays no other, and no caller.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::{Alert, Channel, Failure, Kind, NextStep, channels};
use crate::env::Env;
use crate::watch::Config;

/// The waits before each retry. Pushover asks for at least 5 s.
const BACKOFF: [Duration; 3] = [Duration::from_secs(5), Duration::from_secs(20), Duration::from_secs(60)];
/// An alert that a service would delay for longer is dropped as out of date.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const QUEUE_LIMIT: usize = 32;
/// How long an exit waits for alerts: briefly as a rule, and for one retry if they tell of the server's end.
const BRIEF_DRAIN: Duration = Duration::from_secs(2);
const LONG_DRAIN: Duration = Duration::from_secs(8);

type Log = Arc<dyn Fn(String) + Send + Sync>;

#[derive(Clone)]
pub struct Dispatcher {
    outboxes: Vec<Arc<Outbox>>,
    log: Log,
}

struct Outbox {
    name: &'static str,
    destination: u64,
    /// The first alert stays here while it is being delivered.
    queue: Mutex<VecDeque<Alert>>,
    changed: Condvar,
}

impl Dispatcher {
    /// `log` gets a line for each raised alert and each failure. A channel that cannot be opened is left out.
    pub fn start(config: &Config, env: &Env, log: impl Fn(String) + Send + Sync + 'static) -> Self {
        let mut dispatcher = Self { outboxes: Vec::new(), log: Arc::new(log) };
        for (name, channel) in channels(config, env) {
            let destination = channel.as_ref().map_or(0, |channel| channel.destination());
            let outbox = Arc::new(Outbox { name, destination, queue: Mutex::default(), changed: Condvar::new() });
            let (served, log) = (outbox.clone(), dispatcher.log.clone());
            let spawn = |channel| Ok(thread::Builder::new().spawn(move || served.serve(channel, &log))?);
            match channel.and_then(spawn) {
                Ok(_) => dispatcher.outboxes.push(outbox),
                Err(error) => (dispatcher.log)(format!("no alerts will go to {name}: {error:#}")),
            }
        }
        dispatcher
    }

    /// Sends the alert, and logs it.
    pub fn raise(&self, kind: Kind, text: String) {
        self.raise_where(kind, text, |_| true);
    }

    /// Logs the alert, and sends it to the destinations that `is_due` accepts.
    pub fn raise_where(&self, kind: Kind, text: String, is_due: impl FnMut(u64) -> bool) {
        self.send_where(kind, &text, is_due);
        self.log(text);
    }

    pub fn log(&self, text: String) {
        (self.log)(text);
    }

    pub fn destinations(&self) -> impl Iterator<Item = u64> {
        self.outboxes.iter().map(|outbox| outbox.destination)
    }

    pub fn send(&self, kind: Kind, text: &str) {
        self.send_where(kind, text, |_| true);
    }

    fn send_where(&self, kind: Kind, text: &str, mut is_due: impl FnMut(u64) -> bool) {
        let alert = Alert::new(kind, text);
        for outbox in self.outboxes.iter().filter(|outbox| is_due(outbox.destination)) {
            let mut queue = outbox.queue();
            if queue.len() == QUEUE_LIMIT {
                // The oldest that is not on its way: the newest tells how things stand.
                queue.remove(1);
            }
            queue.push_back(alert.clone());
            outbox.changed.notify_all();
        }
    }

    /// Gives the alerts that are still queued a last chance.
    pub fn drain(&self) {
        let start = Instant::now();
        for outbox in &self.outboxes {
            let queue = outbox.queue();
            let tells_of_the_end = queue.iter().any(|alert| matches!(alert.kind, Kind::Died | Kind::Stopped));
            let left = if tells_of_the_end { LONG_DRAIN } else { BRIEF_DRAIN }.saturating_sub(start.elapsed());
            let waited = outbox.changed.wait_timeout_while(queue, left, |queue| !queue.is_empty());
            if waited.is_ok_and(|(_, wait)| wait.timed_out()) {
                (self.log)(format!("leaving before every alert reached {}", outbox.name));
            }
        }
    }
}

impl Outbox {
    fn queue(&self) -> MutexGuard<'_, VecDeque<Alert>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> Option<Alert> {
        self.changed.wait_while(self.queue(), |queue| queue.is_empty()).ok()?.front().cloned()
    }

    fn serve(&self, mut channel: Box<dyn Channel>, log: &Log) {
        let mut quiet_until = Instant::now();
        while let Some(alert) = self.next() {
            if Instant::now() < quiet_until {
                log(format!("an alert was kept from {}, which refused an earlier one", self.name));
            } else if let Err(failure) = deliver(channel.as_mut(), &alert, thread::sleep) {
                log(format!("an alert did not reach {}: {}", self.name, failure.reason));
                if let NextStep::KeepQuiet(time) = failure.then {
                    quiet_until = Instant::now() + time;
                }
            }
            self.queue().pop_front();
            self.changed.notify_all();
            thread::sleep(channel.spacing());
        }
    }
}

fn deliver(channel: &mut dyn Channel, alert: &Alert, mut sleep: impl FnMut(Duration)) -> Result<(), Failure> {
    for backoff in BACKOFF {
        match channel.send(alert) {
            Err(Failure { then: NextStep::Retry, .. }) => sleep(backoff),
            Err(Failure { then: NextStep::RetryAfter(wait), .. }) if wait <= LONGEST_WAIT => sleep(wait),
            outcome => return outcome,
        }
    }
    channel.send(alert)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Failing(NextStep);

    impl Channel for Failing {
        fn destination(&self) -> u64 {
            0
        }

        fn send(&mut self, _: &Alert) -> Result<(), Failure> {
            Err(Failure { reason: String::new(), then: self.0 })
        }
    }

    #[test]
    fn retries_back_off_obey_the_service_and_end() {
        let waits = |then| {
            let mut waits = Vec::new();
            deliver(&mut Failing(then), &Alert::new(Kind::Test, ""), |wait| waits.push(wait.as_secs())).unwrap_err();
            waits
        };
        assert_eq!(waits(NextStep::Retry), [5, 20, 60]);
        assert_eq!(waits(NextStep::RetryAfter(Duration::from_secs(7))), [7, 7, 7]);
        assert!(waits(NextStep::RetryAfter(Duration::MAX)).is_empty());
        assert!(waits(NextStep::GiveUp).is_empty());
    }
}
