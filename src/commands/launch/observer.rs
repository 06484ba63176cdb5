//! Follows the card while the tool loads: what the tool itself takes, and what other programs take meanwhile.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::footprint::footprint;
use crate::env::Env;
use crate::guard::Judged;
use crate::machine::{Gpu, Sensor};
use crate::os::{self, Process};
use crate::state::claims;
use crate::state::servers::Server;

/// Less than a program needs to open a GPU, take its memory and leave.
const SAMPLE: Duration = Duration::from_millis(50);
/// The server logs each question, so the pause between two is this fraction of the time so far.
const ASKING_BACKOFF: u32 = 5;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// Bytes on one GPU, as far as the driver names who holds them.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    /// The tool's, at the last reading and at its highest.
    pub held: u64,
    pub peak: u64,
    /// The most that other programs held beyond what they did when the plan was made.
    pub taken_by_others: u64,
}

pub type OnLoaded = Box<dyn FnOnce(&[Seen]) + Send>;

pub struct Observer {
    /// `None` once the load is over.
    seen: Arc<Mutex<Option<Vec<Seen>>>>,
    /// Dropping it ends the thread.
    _running: mpsc::Sender<()>,
}

impl Observer {
    /// Without `on_loaded`, the server is never asked whether it is ready.
    pub fn start(env: &Env, judged: &Judged, on_loaded: Option<OnLoaded>) -> Self {
        let (gpus, time_allowed) = (judged.request.gpus.clone(), claims::load_time(&footprint(judged)));
        let url = judged.job.ready_url.clone().filter(|_| on_loaded.is_some());
        let mut seen = vec![Seen::default(); gpus.len()];
        let (shared, (running, ended)) = (Arc::new(Mutex::new(Some(seen.clone()))), mpsc::channel());
        let observer = Self { seen: Arc::clone(&shared), _running: running };
        let (sensor, own) = (Sensor::new(env), Server::current("", String::new()));
        let observe = move || {
            let (start, mut next_question) = (Instant::now(), Duration::ZERO);
            loop {
                let mut loaded = start.elapsed() > time_allowed;
                if let Some(url) = url.as_ref().filter(|_| start.elapsed() >= next_question) {
                    loaded |= claims::is_ready(&own, url, ANSWER_TIMEOUT);
                    next_question = start.elapsed() + start.elapsed() / ASKING_BACKOFF;
                }
                let now = sensor.read().map(|machine| machine.gpus).unwrap_or_default();
                for (seen, before) in seen.iter_mut().zip(&gpus) {
                    seen.add(before, now.iter().find(|gpu| gpu.id == before.id), &own);
                }
                let _ = shared.lock().map(|mut shared| *shared = (!loaded).then(|| seen.clone()));
                // A server that ends at once may have been measured on its way out.
                if ended.recv_timeout(SAMPLE) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
                if loaded {
                    return on_loaded.into_iter().for_each(|conclude| conclude(&seen));
                }
            }
        };
        let _ = os::with_signals_blocked(|| std::thread::Builder::new().spawn(observe));
        observer
    }

    /// For each GPU, unless the tool outlived its load: what happened since then was not seen.
    pub fn finish(self) -> Option<Vec<Seen>> {
        self.seen.lock().ok()?.take()
    }
}

impl Seen {
    fn add(&mut self, before: &Gpu, now: Option<&Gpu>, own: &Server) {
        // A process that is gone by now may have been the tool's.
        let is_other = |pid| !own.owns(pid) && Process::find(pid).is_some();
        self.held = now.map_or(0, |now| held(now, |pid| own.owns(pid)));
        self.peak = self.peak.max(self.held);
        let taken = now.map_or(0, |now| held(now, is_other)).saturating_sub(held(before, is_other));
        // What another guarded server had claimed was planned for.
        self.taken_by_others = self.taken_by_others.max(taken.saturating_sub(before.claimed));
    }
}

fn held(gpu: &Gpu, by: impl Fn(u32) -> bool) -> u64 {
    gpu.holders.iter().filter(|holder| by(holder.pid)).filter_map(|holder| holder.bytes).sum()
}
