//! At a real pty.

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal::*;

use super::{BOTH_MODES, SUPERVISED, caught};
use crate::support::fake_tool::wait_until;
use crate::support::process::*;

const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const CTRL_Z: &str = "\x1a";
const CTRL_BACKSLASH: &str = "\x1c";

fn in_shell(line: &str) -> String {
    line.replace("vramguard", &shlex::try_quote(env!("CARGO_BIN_EXE_vramguard")).unwrap())
}

#[test]
fn each_key_and_resize_arrives_once() {
    let redirected = format!("sh -c 'exec \"$@\" </dev/null' sh {SUPERVISED}");
    for line in BOTH_MODES.into_iter().chain([&*redirected]) {
        let (sandbox, tool) = llama_on("3090", "catch; ready; linger");
        let (mut terminal, guard) = Terminal::start(command(&sandbox, line));
        tool.wait_for("ready", 1);
        terminal.resize(132);
        assert_eq!(caught(&tool, guard.pid(), 0, 1), [SIGWINCH]);
        guard.signal(SIGINT);
        assert_eq!(caught(&tool, guard.pid(), 2, 1), [SIGINT]);
        for (round, (key, signal)) in [(CTRL_C, SIGINT), (CTRL_C, SIGINT), (CTRL_BACKSLASH, SIGQUIT)].iter().enumerate()
        {
            terminal.press(key);
            assert_eq!(caught(&tool, guard.pid(), 4 + 2 * round, 1), [*signal], "{line}");
        }
    }
}

#[test]
fn the_tool_sees_a_terminal_of_the_right_size_and_its_colours_pass() {
    let steps = "catch; terminal; error \x1b[31mred\x1b[0m; ready; signals 2; terminal";
    for line in BOTH_MODES {
        let (sandbox, tool) = llama_on("3090", steps);
        let (mut terminal, mut guard) = Terminal::start(command(&sandbox, line));
        assert_eq!(terminal.expect("\x1b[31mred\x1b[0m\r\n"), "");
        terminal.resize(132);
        caught(&tool, guard.pid(), 0, 1);
        assert!(guard.wait().success());
        assert_eq!((tool.events("terminals"), tool.events("columns")), (vec![3, 3], vec![100, 132]));
    }
}

#[test]
fn what_is_typed_goes_to_the_tool() {
    let (sandbox, _tool) = llama_on("3090", "cat; print done");
    let (mut terminal, mut guard) = Terminal::start(command(&sandbox, SUPERVISED));
    terminal.press(&format!("early\n{CTRL_D}"));
    assert_eq!(terminal.expect("done"), "early\r\nearly\r\n");
    assert!(guard.wait().success());
}

#[test]
fn a_hangup_reaches_the_tool_once() {
    let (sandbox, tool) = llama_on("3090", "catch; ready; linger");
    let (terminal, guard) = Terminal::start(command(&sandbox, SUPERVISED));
    tool.wait_for("ready", 1);
    drop(terminal);
    assert_eq!(caught(&tool, guard.pid(), 0, 1), [SIGHUP]);
}

#[test]
fn under_nohup_a_hangup_ends_nothing() {
    let (sandbox, tool) = llama_on("3090", "ready; await hung-up; sleep 500; error still here; exit 7");
    let line = format!("sh -c 'trap \"\" HUP; exec \"$@\"' sh {}", super::grace("0.1"));
    let (terminal, mut guard) = Terminal::start(command(&sandbox, &line));
    tool.wait_for("ready", 1);
    drop(terminal);
    sandbox.write("hung-up", "");
    assert_eq!(guard.wait().code(), Some(7));
}

#[test]
fn a_shell_suspends_and_resumes_the_job() {
    for line in BOTH_MODES {
        let (mut sandbox, tool) = llama_on("3090", "catch; ready; signals 1; cat; exit 7");
        let (mut terminal, _shell) = Terminal::start(command(sandbox.set("PS1", "prompt>"), "bash --norc -i"));
        terminal.press(&format!("set -b; {}\n", in_shell(line)));
        let server = tool.wait_for("ready", 1);

        terminal.press(CTRL_Z);
        terminal.expect("Stopped");
        assert!(is_suspended(server));
        terminal.press("bg\n");
        wait_until("the tool to go on", || !is_suspended(server));

        // It now reads the terminal from the background, which stops the job.
        send(server, SIGUSR1);
        terminal.expect("Stopped");
        terminal.press("fg; echo status=$?\n");
        wait_until("the tool to go on", || !is_suspended(server));
        terminal.press(CTRL_D);
        terminal.expect("status=7");
    }
}

#[test]
fn ctrl_c_breaks_a_scripts_loop() {
    let (sandbox, tool) = llama_on("3090", "ready; linger");
    let script = format!("bash -c 'for _ in 1 2; do \"$@\"; done' bash {SUPERVISED}");
    let (mut terminal, mut shell) = Terminal::start(command(&sandbox, &script));
    tool.wait_for("ready", 1);
    terminal.press(CTRL_C);
    assert_eq!((shell.wait().signal(), tool.runs().len()), (Some(SIGINT as i32), 1));
}
