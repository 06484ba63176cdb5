//! Seeded launches with random stops, failures and passing holders of VRAM. None may leave a process or a claim, or a
//! learned figure that changes a command that would have worked. `SWEEP_LAUNCHES=2000` runs the whole sweep.
#![cfg(target_os = "linux")]

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use crate::support::Sandbox;
use crate::support::fake_tool::{FakeTool, wait_until};
use crate::support::process::*;

const SLICE: u64 = 120;
/// Launches on one machine, each with what those before it have learned.
const SERIES: u64 = 10;
const THREADS: usize = 12;
/// In MiB, on an idle 3060, once the tool has its CUDA context.
const FREE: u64 = 12_288 - 256 - 128;
/// In MiB: the fake model's weights and buffers, a little under their estimate.
const WEIGHTS: u64 = 4500;

#[derive(Debug, Default)]
struct Counts {
    launches: AtomicU64,
    stops: AtomicU64,
    holders: AtomicU64,
    retries: AtomicU64,
    figures: AtomicU64,
    /// Commands that a learned figure changed, each of which would have failed.
    saved: AtomicU64,
}

fn count(counter: &AtomicU64, happened: bool) {
    counter.fetch_add(happened.into(), Ordering::Relaxed);
}

#[test]
fn random_launches_leave_no_process_no_claim_and_no_false_shortfall() {
    let launches = std::env::var("SWEEP_LAUNCHES").map_or(SLICE, |count| count.parse().unwrap());
    let (next, counts) = (AtomicU64::new(0), Counts::default());
    let seeds =
        || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| seed * SERIES < launches);
    std::thread::scope(|scope| {
        (0..THREADS).for_each(|_| _ = scope.spawn(|| seeds().for_each(|seed| Series::new(seed).run(&counts))));
    });
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{counts:?}\n").as_bytes());
    let Counts { stops, holders, retries, saved, .. } = counts;
    assert!([stops, holders, retries, saved].iter().all(|count| count.load(Ordering::Relaxed) > 0));
}

struct Series {
    seed: u64,
    random: Rng,
    sandbox: Sandbox,
    tool: FakeTool,
    port: Port,
    /// The MiB that this tool really takes besides its cache. For half of them the estimate is too low.
    weights: u64,
}

impl Series {
    fn new(seed: u64) -> Self {
        let (mut random, (mut sandbox, tool)) = (Rng::with_seed(seed), llama_on("3060", ""));
        sandbox.unset("LLAMA_ARG_HOST");
        let weights = WEIGHTS + if seed.is_multiple_of(2) { 0 } else { random.u64(1000..4000) };
        Self { seed, random, sandbox, tool, port: Port::reserve(), weights }
    }

    fn command(&self, context: u64) -> String {
        format!("llama-server -m m.gguf -c {context} -ngl 99 --port {}", self.port.number)
    }

    fn run(&mut self, counts: &Counts) {
        let (file, mut checked) = (".local/state/vramguard/learned/llama-server-m.gguf-4912915776.json", None);
        for round in 0..SERIES {
            let said = self.launch(counts);
            let story = format!("seed {}, launch {round}: {said}", self.seed);
            wait_until(&story, || survivors(&self.sandbox).is_empty());
            assert!(!story.contains("set aside"), "{story}");
            let learned = fs::read_to_string(self.sandbox.path(file)).ok();
            if let Some(figure) = learned.as_ref().filter(|_| learned != checked) {
                assert!(self.weights > WEIGHTS, "{story}\nan estimate that is right learned {figure}");
                self.check_shortfall(&format!("{story}\n{figure}"), counts);
            }
            checked = learned;
        }
        assert_eq!(self.sandbox.run("status --format json").json()["servers"], serde_json::json!([]));
        let records = fs::read_dir(self.sandbox.path("run/vramguard")).into_iter().flatten().flatten();
        assert!(!records.map(|file| file.path()).any(|path| path.extension().is_some_and(|kind| kind == "json")));
    }

    /// Tries the longest context that works, at 8 tokens to the MiB, and one that does not.
    fn check_shortfall(&self, story: &str, counts: &Counts) {
        // The fake never takes the scratch memory that a real server does as its context fills.
        const SCRATCH: u64 = 128;
        let fits = |mib: u64, state: &str| {
            let line = format!("env XDG_STATE_HOME={state} vramguard check {}", self.command(mib / 32 * 256));
            command(&self.sandbox, &line).output().unwrap().status.success()
        };
        count(&counts.figures, true);
        let room = FREE - self.weights;
        assert!(fits(room - SCRATCH, "") || !fits(room - SCRATCH, "/nonexistent"), "{story}");
        count(&counts.saved, !fits(room + 512, "") && fits(room + 512, "/nonexistent"));
    }

    /// Returns what was tried, and what vramguard said.
    fn launch(&mut self, counts: &Counts) -> String {
        let random = &mut self.random;
        let mode = random.choice(["supervise", "supervise", "auto", "exec"]).unwrap();
        // Without a supervisor, workers are the tool's own affair.
        let workers = ["", "worker", "worker detached", "worker stubborn"];
        let worker = if mode == "supervise" { random.choice(workers).unwrap() } else { "" };
        let failures = ["exit 1", "raise 11", "error CUDA error: out of memory; raise 6"];
        let failure = if random.u8(..5) == 0 { random.choice(failures).unwrap() } else { "" };
        let (holder, holder_stays) = ((random.u8(..4) == 0).then(|| random.u64(1000..9000)), random.bool());
        let stop = (random.u8(..3) == 0).then(|| random.choice([SIGTERM, SIGINT, SIGHUP, SIGKILL]).unwrap());
        let (stop_after, to_group) = (Duration::from_micros(1 << random.u32(10..19)), random.bool());
        let context = random.u64(5..=12) * 4096;

        let (load, serve) = (format!("model {}", self.weights), "serve; sleep 200");
        let first = match holder {
            Some(_) => format!("{worker}; ready; await held; {load}; {failure}; {serve}"),
            None => format!("{worker}; {load}; {failure}; {serve}"),
        };
        for file in fs::read_dir(self.sandbox.path("fake")).unwrap().flatten().filter(|file| file.file_name() != "help")
        {
            fs::remove_file(file.path()).unwrap();
        }
        let _ = fs::remove_file(self.sandbox.path("held"));
        self.tool.steps(&format!("{first} | {worker}; {load}; {serve}; sleep 1500"));
        let line = format!("vramguard --mode {mode} --grace 0.05 {}", self.command(context));
        let mut guard = Running::start(&self.sandbox, &line);
        if let Some(mib) = holder {
            self.tool.wait_for("ready", 1);
            self.sandbox.hold(std::process::id(), 0, mib);
            self.sandbox.write("held", "");
            self.tool.wait_for("allocating", 1);
            if !holder_stays {
                self.sandbox.release();
            }
        }
        // The tool fails only now, so a holder that leaves is gone before vramguard can look again.
        self.sandbox.write("fake/may-fail", "");
        if let Some(signal) = stop {
            std::thread::sleep(stop_after);
            // SIGKILL to the group takes the keeper too, which the manual names as a limit.
            if to_group && signal != SIGKILL { guard.signal_group(signal) } else { guard.signal(signal) }
        }
        guard.wait();
        self.sandbox.release();
        count(&counts.launches, true);
        count(&counts.stops, stop.is_some());
        count(&counts.holders, holder.is_some());
        count(&counts.retries, self.tool.events("start").len() > 1);
        format!("{line}\n{first}\nholder {holder:?}, stays: {holder_stays}; stop {stop:?}\n{}", guard.stderr())
    }
}
