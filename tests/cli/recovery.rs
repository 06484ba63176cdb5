//! After a death for lack of memory.
#![cfg(target_os = "linux")]

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::support::Sandbox;
use crate::support::gguf::{Gguf, Q4_K, Shape};
use crate::support::process::*;

const SERVE: &str = "llama-server -m m.gguf -c 32768 -ngl 99";
const OUT_OF_MEMORY: &str = "error CUDA error: out of memory";

fn supervise(sandbox: &Sandbox) -> Running {
    Running::start(sandbox, &format!("vramguard --mode supervise {SERVE}"))
}

fn has_learned(sandbox: &Sandbox) -> bool {
    sandbox.path(".local/state/vramguard/learned").exists()
}

/// The lines about the failure, without the plans between them.
fn story(sandbox: &Sandbox, guard: &mut Running) -> String {
    let run = guard.finish(sandbox).to_string();
    let is_told = |line: &&str| ["exit", "out of"].iter().any(|words| line.contains(words));
    run.lines().filter(is_told).collect::<Vec<_>>().join("\n")
}

#[test]
fn vram_taken_between_plan_and_load_gets_a_new_plan_and_teaches_nothing() {
    for death in ["vram 9000", "raise 11"] {
        let (mut sandbox, tool) = llama_on("3060", &format!("ready; await taken; {death} | vram 6000"));
        let mut guard = supervise(&sandbox);
        tool.wait_for("ready", 1);
        sandbox.hold(1, 0, 4096);
        sandbox.write("taken", "");
        assert!(guard.wait().success(), "{}", guard.stderr());
        let said = "llama-server ran out of VRAM, as other programs took 4.0 GiB after it was checked; retry 1 of 2";
        assert!(guard.stderr().contains(said), "{}", guard.stderr());
        assert_eq!(tool.runs()[1], "-m m.gguf -c 32768 -ngl 99 -ctk q8_0 -ctv q8_0 -fa on");
        assert!(!has_learned(&sandbox));
    }
}

#[test]
fn it_gives_up_after_two_retries_with_the_tools_status() {
    let (sandbox, tool) = llama_on("3060", &format!("worker; {OUT_OF_MEMORY}; exit 9"));
    insta::assert_snapshot!(story(&sandbox, &mut supervise(&sandbox)), @"
    exit 9
    CUDA error: out of memory
    vramguard: llama-server ran out of VRAM, though the estimate fitted; retry 1 of 2, allowing 3.7 GiB more
    CUDA error: out of memory
    vramguard: llama-server ran out of VRAM, though the estimate fitted; retry 2 of 2, allowing 3.0 GiB more
    CUDA error: out of memory
    vramguard: llama-server ran out of VRAM again; giving up after 2 retries
    ");
    let runs = tool.runs();
    assert!(runs.len() == 3 && runs[0] != runs[1] && runs[1] != runs[2], "{runs:?}");
    assert_eq!(survivors(&sandbox), [0; 0]);
}

#[test]
fn a_split_message_counts_and_a_worker_cannot_hold_the_retry_up() {
    let steps = "worker stubborn; fragment CUDA error: out; sleep 50; error  of memory; raise 6 | exit 7";
    let (sandbox, _tool) = llama_on("3060", steps);
    assert_eq!(supervise(&sandbox).wait().code(), Some(7));
}

#[test]
fn a_rough_estimate_gets_a_retry_unasked() {
    let (sandbox, tool) = llama_on("3060", "vram 12000 | exit 7");
    let shape = Shape::of([32, 4096, 14336, 32, 8, 128, 128256, 131072]);
    Gguf::dense("unheard-of", shape, Q4_K).write(sandbox.path("m.gguf"));
    assert_eq!((sandbox.run(SERVE).status, tool.runs().len()), (Some(7), 2));
}

#[test]
fn there_is_no_retry_while_the_tool_lives_or_after_a_stop_request() {
    let (sandbox, tool) = llama_on("3060", &format!("catch; {OUT_OF_MEMORY}; ready; signals 1; exit 1"));
    for (round, stop) in [Running::signal, Running::signal_group].into_iter().enumerate() {
        let mut guard = supervise(&sandbox);
        guard.wait_for_line("out of memory");
        stop(&guard, SIGTERM);
        assert_eq!((guard.wait().code(), tool.runs().len()), (Some(1), round + 1));
    }
    assert!(!has_learned(&sandbox));
}

#[test]
fn a_clean_stop_is_no_failure_whatever_the_log_quoted() {
    let (sandbox, tool) = llama_on("3060", &format!("catch; {OUT_OF_MEMORY}; ready; signals 1; exit 0 | exit 7"));
    let mut guard = supervise(&sandbox);
    send(tool.wait_for("ready", 1), SIGTERM);
    assert_eq!((guard.wait().code(), tool.runs().len(), has_learned(&sandbox)), (Some(0), 1, false));
}

#[test]
fn a_stop_request_between_the_death_and_the_retry_is_not_lost() {
    let (sandbox, tool) = llama_on("3060", &format!("worker stubborn; {OUT_OF_MEMORY}; exit 1"));
    let mut guard = supervise(&sandbox);
    tool.wait_for("worker-signal", 1);
    guard.signal(SIGTERM);
    assert_eq!((guard.wait().code(), tool.runs().len()), (Some(1), 1));
}

#[test]
fn there_is_no_retry_for_another_failure_or_a_forced_command() {
    let (sandbox, tool) = llama_on("3060", "error couldn't bind HTTP server socket; exit 1 | vram 12000");
    assert_eq!((supervise(&sandbox).wait().code(), tool.runs().len()), (Some(1), 1));
    assert_eq!((sandbox.run(&format!("--force --mode supervise {SERVE}")).status, tool.runs().len()), (Some(1), 2));
}

#[test]
fn a_shortfall_that_leaves_no_plan_bars_no_later_launch() {
    let (sandbox, tool) = llama_on("3060", "vram 12000");
    let run = sandbox.run(&format!("--keep all --mode supervise {SERVE}"));
    assert_eq!((run.status, tool.runs().len(), has_learned(&sandbox)), (Some(1), 1, false), "{run}");
    assert!(run.stderr.ends_with("no plan leaves that much room, so it is not started again\n"), "{run}");
}

#[test]
fn a_kill_by_the_kernel_is_explained_and_another_kill_is_not() {
    let counters = [
        ("0::/unit", "sys/fs/cgroup/unit/memory.events"),
        ("4:memory:/unit", "sys/fs/cgroup/memory/unit/memory.oom_control"),
        ("0::/", "proc/vmstat"),
    ];
    for (membership, counter) in counters {
        let (mut sandbox, tool) = llama_on("3060", "ready; linger");
        let root = sandbox.path("root");
        sandbox.set("VRAMGUARD_SYSTEM_ROOT", &root).set("VRAMGUARD_QUIET", "1");
        sandbox.write(root.join("proc/self/cgroup"), membership);
        let mut said = Vec::new();
        for (kills_elsewhere, kills) in [(20, 3), (21, 4)] {
            sandbox.write(root.join("proc/vmstat"), "oom_kill 10\n");
            sandbox.write(root.join(counter), "oom_kill_disable 0\noom_kill 3\n");
            let mut guard = supervise(&sandbox);
            let server = tool.wait_for("ready", said.len() + 1);
            sandbox.write(root.join("proc/vmstat"), format!("oom_kill {kills_elsewhere}\n"));
            sandbox.write(root.join(counter), format!("oom_kill_disable 0\noom_kill {kills}\n"));
            send(server, SIGKILL);
            assert_eq!(guard.wait().signal(), Some(SIGKILL as i32));
            said.push(guard.stderr());
        }
        assert_eq!(said[0], "", "{counter}");
        assert!(said[1].starts_with("vramguard: llama-server was killed by the kernel for lack of RAM, not VRAM\n"));
    }
}
