//! As PID 1, where the kernel drops signals that have no handler, and orphans come home.

use nix::sys::signal::Signal::*;

use crate::support::Sandbox;
use crate::support::fake_tool::wait_until;
use crate::support::process::*;

const SERVE: &str = "llama-server -m m.gguf -c 4096 -ngl 99";

/// The container, and its PID 1 as seen from outside.
fn contain(sandbox: &Sandbox, options: &str) -> Option<(Running, i32)> {
    let unshare = unshare("--pid --fork --mount-proc")?;
    let container = Running::start(sandbox, &format!("{unshare} vramguard {options} {SERVE}"));
    wait_until("PID 1", || !children(container.pid()).is_empty());
    let first = children(container.pid())[0];
    Some((container, first))
}

#[test]
fn a_tool_with_no_handler_yet_is_stopped() {
    let (sandbox, tool) = llama_on("3090", "ready; linger");
    let Some((mut container, guard)) = contain(&sandbox, "") else { return };
    assert_ne!(tool.wait_for("ready", 1), 1);
    send(guard, SIGTERM);
    assert_eq!(container.wait().code(), Some(143));
}

#[test]
fn a_clean_stop_is_the_tools_own() {
    let (sandbox, tool) = llama_on("3090", "worker; catch; ready; signals 1; sleep 200");
    let Some((mut container, guard)) = contain(&sandbox, "") else { return };
    tool.wait_for("ready", 1);
    send(guard, SIGTERM);
    assert_eq!((container.wait().code(), tool.events("signal")), (Some(0), vec![15]));
}

#[test]
fn a_stop_before_the_launch_is_not_dropped() {
    let (mut sandbox, tool) = llama_on("3090", "");
    sandbox.hold(std::process::id(), 0, 22_000);
    let Some((mut container, guard)) = contain(&sandbox, "--wait 600") else { return };
    container.wait_for_line("waiting for");
    send(guard, SIGTERM);
    assert_eq!((container.wait().code(), tool.runs().len()), (Some(143), 0));
}

#[test]
fn orphans_are_reaped() {
    let (sandbox, tool) = llama_on("3090", "worker detached; ready; linger");
    let Some((_container, guard)) = contain(&sandbox, "") else { return };
    tool.wait_for("ready", 1);
    let keeper = children(guard)[0];
    wait_until("the worker to be adopted", || children(keeper).len() == 2);
    let inner_pid = |&pid: &i32| status(pid, "NSpid").rsplit('\t').next().unwrap().parse::<i32>().unwrap();
    send(children(keeper).into_iter().find(|pid| inner_pid(pid) == tool.events("worker")[0]).unwrap(), SIGKILL);
    wait_until("its zombie to go", || children(keeper).len() == 1);
}
