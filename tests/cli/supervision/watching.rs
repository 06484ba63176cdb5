//! Watching during a launch: its alerts, and its two actions.

use nix::sys::signal::Signal::SIGTERM;

use crate::support::Sandbox;
use crate::support::fake_tool::{FakeTool, wait_until};
use crate::support::process::*;

const SERVE: &str = "vramguard llama-server -m m.gguf -ngl 99";
/// A pid that no machine has.
const STRANGER: u32 = i32::MAX as u32;

/// Alerts land in the file `alerts`.
fn watched(settings: &str, steps: &str) -> (Sandbox, FakeTool) {
    let (sandbox, tool) = llama_on("3090", steps);
    let command = "command = 'echo \"$ALERT_EVENT: $ALERT_MESSAGE\" >>alerts'";
    let config = format!("[watch]\nenabled = true\ninterval = 0.1\nsustain = 0.2\n{command}\n{settings}");
    sandbox.write(".config/vramguard/config.toml", config);
    (sandbox, tool)
}

fn alerts(sandbox: &Sandbox) -> String {
    std::fs::read_to_string(sandbox.path("alerts")).unwrap_or_default()
}

#[test]
fn above_one_threshold_it_restarts_with_half_the_context() {
    let steps = "vram 9000; catch; ready; signals 1 | ready; linger";
    let (mut sandbox, tool) = watched("restart-above = 90\nalert-above = 99", steps);
    let mut guard = Running::start(&sandbox, &format!("{SERVE} -c 32768"));
    tool.wait_for("ready", 1);
    sandbox.hold(STRANGER, 0, 13_000);
    tool.wait_for("ready", 2);
    assert_eq!(tool.runs(), ["-m m.gguf -ngl 99 -c 32768", "-m m.gguf -ngl 99 -c 16384"]);
    assert_eq!(tool.events("signal"), [15]);
    guard.signal(SIGTERM);
    let said = guard.finish(&sandbox).stderr;
    insta::assert_snapshot!(said.split("vramguard: hint:").next().unwrap(), @"
    vramguard: fits: needs 9.3 GiB of 21.3 GiB usable, all 33 layers on the GPU, context 32768
    vramguard: RTX 3090 is 92% full, with 1.9 GiB free; asking for a restart of llama-server with half the context
    vramguard: needs 9.3 GiB (4.6 GiB file × 1.15 + 4.0 GiB KV cache); RTX 3090 has 11.0 GiB free, 8.6 GiB below the watch's threshold
    vramguard:   context  32768 → 16384    -c 16384
    vramguard: now needs 7.3 GiB, all 33 layers on the GPU
    ");
    insta::assert_snapshot!(alerts(&sandbox), @"restarted: llama-server was restarted: context 32768 → 16384");
}

#[test]
fn above_another_it_stops() {
    let (mut sandbox, tool) = watched("stop-above = 90\nalert-above = 99", "vram 9000; catch; ready; signals 1");
    let mut guard = Running::start(&sandbox, &format!("{SERVE} -c 32768"));
    tool.wait_for("ready", 1);
    sandbox.hold(STRANGER, 0, 13_000);
    insta::assert_snapshot!(guard.finish(&sandbox), @"
    exit 0
    --- stderr
    vramguard: fits: needs 9.3 GiB of 21.3 GiB usable, all 33 layers on the GPU, context 32768
    vramguard: stopping llama-server: RTX 3090 is 92% full, with 1.9 GiB free
    ");
    insta::assert_snapshot!(alerts(&sandbox), @"stopped: stopping llama-server: RTX 3090 is 92% full, with 1.9 GiB free");
    assert_eq!((tool.runs().len(), tool.events("signal")), (1, vec![15]));
}

#[test]
fn a_context_that_cannot_shrink_is_no_reason_to_restart() {
    let (mut sandbox, tool) = watched("restart-above = 90", "vram 6000; catch; ready; linger");
    let guard = Running::start(&sandbox, &format!("{SERVE} -c 8192"));
    tool.wait_for("ready", 1);
    sandbox.hold(STRANGER, 0, 17_000);
    guard.wait_for_line("leaving it running");
    assert_eq!(super::caught(&tool, guard.pid(), 0, 0), []);
}

#[test]
fn a_death_is_reported_before_the_guard_ends_and_a_stop_is_not() {
    let (sandbox, tool) = watched("", "exit 3 | ready; linger");
    assert_eq!(Running::start(&sandbox, SERVE).wait().code(), Some(3));
    let mut guard = Running::start(&sandbox, SERVE);
    tool.wait_for("ready", 1);
    guard.signal(SIGTERM);
    guard.wait();
    assert_eq!(alerts(&sandbox), "died: llama-server exited with status 3\n");
}

#[test]
fn a_slow_alert_holds_up_no_signal() {
    let (mut sandbox, tool) = llama_on("3090", "catch; ready; signals 1");
    let command = "command = 'touch alerting; until [ -e done ] || [ ! -e m.gguf ]; do sleep 0.1; done'";
    let config = format!("[watch]\nenabled = true\ninterval = 0.1\nsustain = 0\n{command}");
    sandbox.write(".config/vramguard/config.toml", config);
    let mut guard = Running::start(&sandbox, &format!("{SERVE} -c 8192"));
    tool.wait_for("ready", 1);
    sandbox.hold(STRANGER, 0, 23_000);
    wait_until("the alert", || sandbox.path("alerting").exists());
    guard.signal(SIGTERM);
    assert_eq!(tool.wait_for("signal", 1), 15);
    sandbox.write("done", "");
    assert!(guard.wait().success());
}
