//! The yardstick: neither a tool nor its caller can tell a guarded launch from a bare one.
#![cfg(target_os = "linux")]

mod container;
mod signals;
mod stderr;
mod terminal;
mod watching;
mod workers;

use nix::sys::signal::Signal;

use crate::support::fake_tool::{FakeTool, wait_until};
use crate::support::process::{send, status};

const SUPERVISED: &str = "vramguard --quiet --mode supervise llama-server -m m.gguf -c 4096 -ngl 99";
const EXECUTED: &str = "vramguard --quiet --mode exec llama-server -m m.gguf -c 4096 -ngl 99";
const BOTH_MODES: [&str; 2] = [SUPERVISED, EXECUTED];

/// The signals that the tool caught after its first `skip`, once `expected` of them are in. A last signal, sent to
/// `guard` and left out of the result, flushes out any double that is still on its way.
fn caught(tool: &FakeTool, guard: i32, skip: usize, expected: usize) -> Vec<Signal> {
    const LAST: Signal = Signal::SIGUSR2;
    if expected > 0 {
        tool.wait_for("signal", skip + expected);
    }
    wait_until_taken(guard);
    send(guard, LAST);
    let since = || tool.events("signal").split_off(skip).into_iter().map(|number| Signal::try_from(number).unwrap());
    wait_until("the last signal", || since().skip(expected).any(|signal| signal == LAST));
    let mut signals: Vec<_> = since().collect();
    signals.remove(signals.iter().rposition(|&signal| signal == LAST).unwrap());
    signals
}

/// The kernel merges a signal with a like one that is still pending.
fn wait_until_taken(pid: i32) {
    wait_until("pending signals to be taken", || status(pid, "ShdPnd").bytes().all(|digit| digit == b'0'));
}

fn grace(seconds: &str) -> String {
    SUPERVISED.replace("--quiet", &format!("--quiet --grace {seconds}"))
}
