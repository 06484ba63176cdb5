//! Nothing outlives a launch.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use nix::sys::signal::Signal::*;

use super::{SUPERVISED, grace};
use crate::support::fake_tool::wait_until;
use crate::support::process::*;

const WORKERS: &str = "worker; worker stubborn; worker stubborn detached";

#[test]
fn workers_get_sigterm_and_then_sigkill() {
    let (sandbox, tool) = llama_on("3090", &format!("{WORKERS}; exit 7"));
    let mut guard = Running::start(&sandbox, SUPERVISED);
    assert_eq!(guard.wait().code(), Some(7));
    assert_eq!((survivors(&sandbox), tool.events("worker-signal")), (vec![], vec![15, 15]));
    let said = guard.stderr();
    let [meek, first, second] = tool.events("worker")[..] else { panic!("{said}") };
    let (first, second) = (first.min(second), first.max(second));
    let stubborn = format!("llama-server (pid {first}), llama-server (pid {second})");
    let stopped = format!("vramguard: stopped left-over worker llama-server (pid {meek})\n");
    assert_eq!(said, format!("{stopped}vramguard: killed left-over workers {stubborn}, which ignored SIGTERM\n"));
}

#[test]
fn a_browser_that_the_tool_opened_lives_on_and_keeps_its_stderr() {
    for open in ["browser", "setsid browser"] {
        let (sandbox, tool) =
            llama_on("3090", &format!("shell {open} http://localhost:5001/koboldcpp &; worker; ready; linger"));
        sandbox.script("bin/browser", "touch opened; until [ -e later ]; do sleep 0.05; done; echo still here >&2");
        let mut guard = Running::start(&sandbox, SUPERVISED);
        wait_until("the browser", || sandbox.path("opened").exists());
        tool.wait_for("ready", 1);
        guard.signal(SIGTERM);
        guard.wait();
        assert!(is_gone(tool.events("worker")[0]));
        sandbox.write("later", "");
        guard.wait_for_line("still here");
        wait_until("all to be gone", || survivors(&sandbox).is_empty());
    }
}

#[test]
fn a_server_that_a_wrapper_left_behind_is_a_worker() {
    let (sandbox, tool) = llama_on("3090", "ready; linger");
    sandbox.script("bin/start", "[ $1 = --help ] && exec llama-server --help\nllama-server \"$@\" & wait");
    let mut guard = Running::start(&sandbox, &SUPERVISED.replace("llama-server", "--tool llama-server start"));
    tool.wait_for("ready", 1);
    guard.signal(SIGTERM);
    guard.wait();
    assert_eq!(survivors(&sandbox), [0; 0]);
}

#[test]
fn a_hung_alert_command_ends_with_the_guard() {
    let (sandbox, _tool) = llama_on("3090", "");
    sandbox.write(".config/vramguard/config.toml", "[watch]\ncommand = 'touch alerted; sleep 100; true'");
    let mut watch = Running::start(&sandbox, "vramguard watch --test-alerts");
    wait_until("the alert", || sandbox.path("alerted").exists());
    watch.signal(SIGKILL);
    watch.wait();
    wait_until("all to be gone", || survivors(&sandbox).is_empty());
}

#[test]
fn a_wrappers_hung_help_ends_with_the_guard() {
    for signal in [SIGINT, SIGKILL] {
        let (sandbox, _tool) = llama_on("3090", "");
        sandbox.script("wrapper", "trap '' TERM; touch asked; sleep 100");
        let mut guard = Running::start(&sandbox, "vramguard --tool llama-server ./wrapper -m m.gguf");
        wait_until("--help", || sandbox.path("asked").exists());
        guard.signal_group(signal);
        guard.wait();
        wait_until("all to be gone", || survivors(&sandbox).is_empty());
    }
}

#[test]
fn killing_the_guard_ends_the_tool_and_its_workers() {
    let (sandbox, tool) = llama_on("3090", &format!("{WORKERS}; catch; ready; linger"));
    let guard = Running::start(&sandbox, SUPERVISED);
    tool.wait_for("ready", 1);
    guard.signal(SIGKILL);
    wait_until("all to be gone", || survivors(&sandbox).is_empty());
    assert_eq!(tool.events("signal"), [15]);
}

#[test]
fn killing_the_guard_of_a_suspended_tool_ends_it_too() {
    let (sandbox, tool) = llama_on("3090", "worker; ready; linger");
    let guard = Running::start(&sandbox, SUPERVISED);
    tool.wait_for("ready", 1);
    guard.signal(SIGTSTP);
    wait_until("the guard to stop", || is_suspended(guard.pid()));
    guard.signal(SIGKILL);
    wait_until("all to be gone", || survivors(&sandbox).is_empty());
}

#[test]
fn killing_the_keeper_or_the_tool_leaves_nothing() {
    for victim in [parent, |tool| tool] {
        let (sandbox, tool) = llama_on("3090", &format!("{WORKERS}; catch; ready; linger"));
        let mut guard = Running::start(&sandbox, &grace("0.2"));
        send(victim(tool.wait_for("ready", 1)), SIGKILL);
        assert_eq!((guard.wait().signal(), survivors(&sandbox)), (Some(SIGKILL as i32), vec![]));
    }
}

#[test]
fn killing_the_group_leaves_nothing() {
    let (sandbox, tool) = llama_on("3090", "worker stubborn; catch; ready; linger");
    let guard = Running::start(&sandbox, SUPERVISED);
    tool.wait_for("ready", 1);
    guard.signal_group(SIGKILL);
    wait_until("all to be gone", || survivors(&sandbox).is_empty());
}

#[test]
fn what_the_caller_started_is_left_alone() {
    let (sandbox, tool) = llama_on("3090", "worker; ready; linger");
    let line = format!("sh -c 'sleep 100 & echo $! >helper; exec \"$@\"' sh {SUPERVISED}");
    for (round, victim) in [parent, |tool| tool].into_iter().enumerate() {
        let mut guard = Running::start(&sandbox, &line);
        send(victim(tool.wait_for("ready", round + 1)), SIGKILL);
        guard.wait();
        let helper = std::fs::read_to_string(sandbox.path("helper")).unwrap().trim().parse().unwrap();
        assert_eq!(survivors(&sandbox), [helper]);
        send(helper, SIGKILL);
        wait_until("the helper to end", || is_gone(helper));
    }
}

#[test]
fn two_hundred_stops_at_random_moments_leave_no_process_and_lose_no_signal() {
    std::thread::scope(|scope| (0..8).for_each(|seed| _ = scope.spawn(move || stop_at_random(seed, 25))));
}

fn stop_at_random(seed: u64, cycles: usize) {
    let (sandbox, tool) = llama_on("3090", &format!("{WORKERS}; catch; ready; signals 1; sleep 150"));
    let mut random = fastrand::Rng::with_seed(seed);
    // The first launch also asks the tool for its flags, in a process that is not the supervisor's.
    sandbox.run("check llama-server -m m.gguf");
    let line = grace("1");
    for cycle in 0..cycles {
        let (starts, signals) = (tool.events("start").len(), tool.events("signal").len());
        let (signal, to_group) = (random.choice([SIGTERM, SIGINT, SIGHUP, SIGKILL]).unwrap(), random.bool());
        let mut guard = Running::start(&sandbox, &line);
        // Three moments around which to aim, since a launch's pace depends on the machine.
        match random.u8(..3) {
            0 => {}
            1 => wait_until("the keeper", || !children(guard.pid()).is_empty()),
            _ => _ = tool.wait_for("start", starts + 1),
        }
        std::thread::sleep(Duration::from_micros(1 << random.u32(4..16)));
        if to_group && signal != SIGKILL {
            guard.signal_group(signal)
        } else {
            guard.signal(signal)
        }

        let (status, story) = (guard.wait(), format!("seed {seed}, cycle {cycle}: {signal}, to the group: {to_group}"));
        if signal == SIGKILL {
            wait_until(&story, || survivors(&sandbox).is_empty());
            continue;
        }
        assert_eq!(survivors(&sandbox), [0; 0], "{story}");
        match tool.events("signal")[signals..] {
            [] => assert_eq!(status.signal(), Some(signal as i32), "{story}: {}", guard.stderr()),
            [once] => assert_eq!(once, signal as i32, "{story}"),
            ref more => panic!("{story}: caught {more:?}"),
        }
    }
}
