//! One signal sent, one received; and the tool's end is the guard's.

use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use nix::sys::signal::SigHandler;
use nix::sys::signal::Signal::*;

use super::{BOTH_MODES, SUPERVISED, caught, grace, wait_until_taken};
use crate::support::fake_tool::wait_until;
use crate::support::process::*;

const LISTENING: &str = "catch; ready; linger";

#[test]
fn a_signal_to_the_guard_or_its_group_arrives_once() {
    for line in BOTH_MODES {
        for send in [Running::signal, Running::signal_group] {
            let (sandbox, tool) = llama_on("3090", LISTENING);
            let guard = Running::start(&sandbox, line);
            tool.wait_for("ready", 1);
            let signals = [SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTERM, SIGTERM];
            for (round, signal) in signals.into_iter().enumerate() {
                send(&guard, signal);
                assert_eq!(caught(&tool, guard.pid(), 2 * round, 1), [signal], "{line}");
            }
        }
    }
}

#[test]
fn a_signal_to_every_process_arrives_once() {
    let (sandbox, tool) = llama_on("3090", LISTENING);
    let guard = Running::start(&sandbox, &grace("600"));
    let server = tool.wait_for("ready", 1);
    let mut family = [guard.pid(), parent(server), server];
    let mut rounds = 0;
    while rounds < 12 {
        let (before, start) = (tool.events("signal").len(), Instant::now());
        family.iter().for_each(|&pid| send(pid, SIGTERM));
        // A sender that dawdles has sent separate signals.
        let together = start.elapsed() < Duration::from_millis(50);
        assert!(!together || caught(&tool, guard.pid(), before, 1) == [SIGTERM], "sent to {family:?}");
        if !together {
            std::thread::sleep(Duration::from_secs(3));
        }
        rounds += usize::from(together);
        family.rotate_left(1);
    }
}

#[test]
fn a_second_request_gets_through() {
    let (sandbox, tool) = llama_on("3090", "catch; ready; signals 2; exit 1");
    let mut guard = Running::start(&sandbox, SUPERVISED);
    tool.wait_for("ready", 1);
    guard.signal_group(SIGTERM);
    tool.wait_for("signal", 1);
    wait_until_taken(guard.pid());
    guard.signal(SIGTERM);
    assert_eq!((guard.wait().code(), tool.events("signal")), (Some(1), vec![15, 15]));
}

#[test]
fn a_tool_that_left_the_group_still_gets_its_signals() {
    let (sandbox, tool) = llama_on("3090", "setsid; catch; ready; signals 2");
    let mut guard = Running::start(&sandbox, SUPERVISED);
    tool.wait_for("ready", 1);
    guard.signal_group(SIGTERM);
    assert_eq!(caught(&tool, guard.pid(), 0, 1), [SIGTERM]);
    assert!(guard.wait().success());
}

#[test]
fn behind_a_shim_the_tools_name_matches_only_the_tool_or_all_three() {
    let (mut sandbox, tool) = llama_on("3090", LISTENING);
    std::fs::create_dir(sandbox.path("shims")).unwrap();
    symlink(env!("CARGO_BIN_EXE_vramguard"), sandbox.path("shims/llama-server")).unwrap();
    let guard = Running::start(sandbox.set("VRAMGUARD_MODE", "supervise"), "shims/llama-server -m m.gguf");
    let server = tool.wait_for("ready", 1);
    let family = [guard.pid(), parent(server), server];
    // What `pkill` and `killall` compare, and then what `pidof` does.
    assert_eq!(family.map(|pid| status(pid, "Name")), ["vramguard", "keeper", "llama-server"]);
    for arguments in family.map(|pid| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap()) {
        assert!(arguments.split('\0').next().unwrap().ends_with("llama-server"), "{arguments:?}");
    }
}

#[test]
fn a_tool_that_outlasts_the_grace_is_killed() {
    let (sandbox, tool) = llama_on("3090", LISTENING);
    let mut guard = Running::start(&sandbox, &grace("1"));
    tool.wait_for("ready", 1);
    let start = Instant::now();
    guard.signal(SIGTERM);
    assert_eq!(guard.wait().signal(), Some(SIGKILL as i32));
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_eq!(guard.stderr(), "vramguard: llama-server did not stop within 1 s, so it was killed\n");
}

#[test]
fn only_a_request_to_stop_starts_the_grace() {
    let (sandbox, tool) = llama_on("3090", "catch; ready; signals 2; sleep 500; exit 7");
    let mut under_nohup = command(&sandbox, &grace("0.1"));
    before_exec(&mut under_nohup, || dispose(SIGHUP, SigHandler::SigIgn));
    let mut guard = Running::logged(&sandbox, &mut under_nohup);
    tool.wait_for("ready", 1);
    guard.signal(SIGUSR1);
    guard.signal(SIGHUP);
    assert_eq!(guard.wait().code(), Some(7));
}

#[test]
fn a_suspension_stops_the_tool_and_then_the_guard() {
    let (sandbox, tool) = llama_on("3090", LISTENING);
    let guard = Running::start(&sandbox, SUPERVISED);
    let server = tool.wait_for("ready", 1);
    for (round, send) in [Running::signal, Running::signal_group].into_iter().enumerate() {
        send(&guard, SIGTSTP);
        wait_until("the guard to stop", || is_suspended(guard.pid()));
        assert!(is_suspended(server));
        send(&guard, SIGCONT);
        assert_eq!(caught(&tool, guard.pid(), round, 0), []);
    }
}

#[test]
fn the_exit_status_is_the_tools() {
    let (sandbox, tool) = llama_on("3090", "");
    for line in BOTH_MODES {
        for code in [0, 1, 2, 125, 130, 255] {
            tool.steps(&format!("exit {code}"));
            assert_eq!(Running::start(&sandbox, line).finish(&sandbox).to_string(), format!("exit {code}\n"));
        }
    }
}

#[test]
fn the_fatal_signal_is_the_tools() {
    let (sandbox, tool) = llama_on("3090", "");
    let named = [SIGINT, SIGTERM, SIGHUP, SIGKILL, SIGSEGV, SIGABRT, SIGPIPE].map(|signal| signal as i32);
    for signal in named.into_iter().chain([nix::libc::SIGRTMIN() + 1]) {
        tool.steps(&format!("raise {signal}"));
        let status = Running::start(&sandbox, SUPERVISED).wait();
        assert_eq!((status.signal(), status.core_dumped()), (Some(signal), false));
    }
    assert_eq!(tool.runs().len(), named.len() + 1, "a crash on a card with room is no reason to retry");
}

#[test]
fn a_signal_before_the_launch_ends_the_guard() {
    let (mut sandbox, tool) = llama_on("3090", "");
    sandbox.hold(std::process::id(), 0, 22_000);
    for signal in [SIGINT, SIGTERM] {
        let mut guard = Running::start(&sandbox, &SUPERVISED.replace("--quiet", "--wait 600"));
        guard.wait_for_line("waiting for");
        guard.signal(signal);
        assert_eq!(guard.wait().signal(), Some(signal as i32));
    }
    assert!(tool.runs().is_empty());
}

#[test]
fn an_idle_guard_never_wakes() {
    let (sandbox, tool) = llama_on("3090", LISTENING);
    let guard = Running::start(&sandbox, SUPERVISED);
    let keeper = parent(tool.wait_for("ready", 1));
    let wakeups = || [guard.pid(), keeper].map(|pid| (status(pid, "voluntary_ctxt_switches"), status(pid, "State")));
    wait_until("three seconds of sleep", || {
        let before = wakeups();
        std::thread::sleep(Duration::from_secs(3));
        wakeups() == before && before.iter().all(|(_, state)| state.starts_with('S'))
    });
}
