//! A supervised launch, from its first start to its last end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;

use super::footprint::planned_levels;
use super::recovery::{self, Cause};
use super::{Launch, admission};
use crate::guard::{Circumstances, Judged, Judgement};
use crate::launch::{Ending, Failure, Status, Stop, Supervisor};
use crate::machine::ram_kills;
use crate::options::Options;
use crate::os;
use crate::plan::Keep;
use crate::report;
use crate::secrets;
use crate::size::Size;
use crate::state::{claims, learned};
use crate::terminal::say;
use crate::watch::{Action, Event, Watcher};

const MAX_RETRIES: u32 = 2;
/// Ollama's runners are `ollama` or `llama-server`, and vLLM's are `VLLM::…`, or start from Python's `multiprocessing`.
const WORKER_NAMES: [&str; 4] = ["llama", "koboldcpp", "vllm", "multiprocessing"];

/// Like `exec`, it returns only if the tool cannot be started.
pub fn supervise(launch: &Launch, circumstances: Circumstances, judged: Option<Box<Judged>>) -> Failure {
    let mut attempts = Attempts { launch, circumstances, judged, retries: 0, watcher: None, can_halve: Arc::default() };
    match attempts.run() {
        Ok(status) => {
            attempts.watcher.into_iter().for_each(Watcher::finish);
            status.imitate()
        }
        Err(error) => {
            say(format!("cannot supervise {}, so it runs on its own: {error}", launch.name()));
            launch.program(attempts.judged.as_deref()).exec()
        }
    }
}

struct Attempts<'a> {
    launch: &'a Launch<'a>,
    circumstances: Circumstances,
    /// `None`: it could not be judged, and runs as typed.
    judged: Option<Box<Judged>>,
    retries: u32,
    watcher: Option<Watcher>,
    can_halve: Arc<AtomicBool>,
}

impl Attempts<'_> {
    fn run(&mut self) -> std::io::Result<Status> {
        let options = self.launch.options(self.judged.as_deref());
        let supervisor = Supervisor::new(options.grace, &WORKER_NAMES)?;
        self.watcher = options.watch.enabled.then(|| self.watch(options, &supervisor)).transpose()?;
        loop {
            let judged = self.judged.as_deref();
            self.can_halve.store(judged.and_then(half_context).is_some(), Ordering::Relaxed);
            self.notify(Event::Planned(judged.map(planned_levels).unwrap_or_default()));
            let can_recover = judged.is_some_and(|judged| self.launch.can_recover(judged));
            let phrases = if can_recover { self.launch.behaviour.out_of_memory } else { &[] };
            let kills_before = ram_kills(self.launch.guard.env);
            let ending =
                supervisor.run(&self.launch.program(judged), phrases, || claims::release_own(self.launch.guard.env))?;
            // Whether or not a stop was asked for: systemd answers such a kill with one.
            if ending.status.signal() == Some(Signal::SIGKILL) && ram_kills(self.launch.guard.env) > kills_before {
                self.explain_ram_kill();
                return Ok(ending.status);
            }
            let next = match ending.stop {
                Some(Stop::ForGood) => None,
                Some(Stop::ToRestart) => match self.halve() {
                    None => return Ok(Status::Exited(Failure::REFUSED)),
                    next => next,
                },
                None => self.recover(&ending),
            };
            let Some(next) = next else { return Ok(ending.status) };
            let changes = report::change_lines(&next).join("; ");
            self.notify(Event::Restarted(if changes.is_empty() { "as typed".into() } else { changes }));
            self.judged = Some(next);
        }
    }

    fn watch(&self, options: &Options, supervisor: &Supervisor) -> std::io::Result<Watcher> {
        let (remote, can_halve) = (supervisor.remote()?, Arc::clone(&self.can_halve));
        let act = move |action| match action {
            Action::Stop => remote.stop(Stop::ForGood),
            Action::HalveContext if can_halve.load(Ordering::Relaxed) => remote.stop(Stop::ToRestart),
            Action::HalveContext => say("leaving it running: its context is kept, unknown, or at `--min-ctx` already"),
        };
        Ok(os::with_signals_blocked(|| Watcher::start(&options.watch, self.launch.guard.env, self.launch.name(), act)))
    }

    fn notify(&self, event: Event) {
        if let Some(watcher) = &self.watcher {
            watcher.notify(event);
        }
    }

    fn halve(&mut self) -> Option<Box<Judged>> {
        self.circumstances.max_context =
            self.judged.as_deref().and_then(half_context).or(self.circumstances.max_context);
        self.plan_again()
    }

    fn explain_ram_kill(&self) {
        let how = "was killed by the kernel for lack of RAM";
        say(format!("{} {how}, not VRAM", self.launch.name()));
        say("hint: close other programs, raise the memory limit of its container or unit, or use a smaller model");
        self.notify(Event::Died(how.into()));
    }

    /// The tool ended unasked. Returns a plan if it deserves another try.
    fn recover(&mut self, ending: &Ending) -> Option<Box<Judged>> {
        let cause = self.diagnose(ending);
        let how = if cause.is_some() { "ran out of VRAM".into() } else { ending.status.to_string() };
        let death = format!("{} {how}", self.launch.name());
        self.notify(Event::Died(how));
        let cause = cause?;
        if self.retries == MAX_RETRIES {
            say(format!("{death} again; giving up after {MAX_RETRIES} retries"));
            return None;
        }
        self.retries += 1;
        let retry = format!("retry {} of {MAX_RETRIES}", self.retries);
        match cause {
            Cause::Displaced(taken) => {
                say(format!("{death}, as other programs took {} after it was checked; {retry}", Size(taken)));
                self.plan_again()
            }
            Cause::Underestimated { shortfall, credible } => {
                let most = Size(shortfall.iter().copied().max().unwrap_or(0));
                say(format!("{death}, though the estimate fitted; {retry}, allowing {most} more"));
                self.plan_with(&shortfall, credible)
            }
        }
    }

    fn diagnose(&self, ending: &Ending) -> Option<Cause> {
        let failed = self.judged.as_deref().filter(|judged| self.launch.can_recover(judged))?;
        let evidence = recovery::evidence(failed, ending, self.launch.behaviour)?;
        let Judgement::Judged(fresh) = self.launch.guard.judge(&self.circumstances) else { return None };
        recovery::cause(failed, &fresh, evidence, self.retries + 1)
    }

    /// A shortfall that leaves no plan at all is not remembered, or it would bar every later launch.
    fn plan_with(&mut self, shortfall: &[u64], credible: bool) -> Option<Box<Judged>> {
        let (guard, before) = (self.launch.guard, self.circumstances.shortfall.clone());
        let total = |(gpu, bytes): (usize, &u64)| bytes.saturating_add(before.get(gpu).copied().unwrap_or(0));
        self.circumstances.shortfall = shortfall.iter().enumerate().map(total).collect();
        let next = self.plan_again()?;
        let remember = |tool| learned::remember(guard.env, tool, &secrets::url(&next.job.model), &next.job, shortfall);
        match guard.tool.filter(|_| credible).map(remember) {
            Some(Ok(path)) => {
                say(format!("note: later launches allow for this too; to forget it, delete {}", path.display()));
                // From here on it is recalled.
                self.circumstances.shortfall = before;
            }
            Some(Err(error)) => say(format!("warning: cannot remember this for later launches: {error:#}")),
            None => {}
        }
        Some(next)
    }

    fn plan_again(&self) -> Option<Box<Judged>> {
        match admission::admit(self.launch, &self.circumstances) {
            Judgement::NoModel | Judgement::Loaded(_) => None,
            Judgement::Unknown(cause) => {
                say(format!("cannot plan {} again: {cause:#}", self.launch.name()));
                None
            }
            judgement => {
                report::announce(self.launch.guard, &judgement);
                let Judgement::Judged(judged) = judgement else { return None };
                (!judged.is_refused()).then_some(judged)
            }
        }
    }
}

/// Half the planned context, or as near to that as `--min-ctx` allows.
fn half_context(judged: &Judged) -> Option<u64> {
    let policy = &judged.options.policy;
    let limits = judged.request.allowed.context.filter(|_| judged.is_binding() && !policy.keeps(Keep::Ctx))?;
    let settings = &judged.outcome.as_ref().ok()?.settings;
    let slots = judged.request.context_parts(settings);
    let half = (settings.context / 2 / slots / limits.step * limits.step).max(policy.min_context).saturating_mul(slots);
    (half < settings.context).then_some(half)
}
