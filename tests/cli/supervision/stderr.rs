//! A supervised tool's stderr passes through the guard, which looks out for a lack of VRAM.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal::*;

use super::{BOTH_MODES, SUPERVISED, caught};
use crate::support::process::*;

#[test]
fn a_flood_of_binary_passes_byte_for_byte() {
    let (sandbox, _tool) = llama_on("3090", "flood 4096; fragment end");
    let [supervised, bare] = BOTH_MODES.map(|line| command(&sandbox, line).output().unwrap().stderr);
    assert_eq!(bare.len(), (4096 << 10) + 3);
    assert!(supervised == bare);
}

#[test]
fn half_a_line_is_not_held_back() {
    let (sandbox, _tool) = llama_on("3090", "fragment loading 50%; linger");
    Running::start(&sandbox, SUPERVISED).wait_for_line("loading 50%");
}

#[test]
fn a_stalled_reader_holds_up_the_tool_but_no_signal() {
    let (sandbox, tool) = llama_on("3090", "catch; ready; flood 4096; ready");
    let mut guard = Running::piped(&mut command(&sandbox, &super::grace("1")));
    tool.wait_for("ready", 1);
    guard.signal(SIGUSR1);
    assert_eq!(caught(&tool, guard.pid(), 0, 1), [SIGUSR1]);
    guard.signal(SIGTERM);
    assert_eq!((guard.wait().signal(), tool.events("ready").len()), (Some(SIGKILL as i32), 1));
}

#[test]
fn a_late_reader_gets_the_last_line() {
    // More than the reader's pipe holds, and less than that and the keeper's together.
    let (sandbox, tool) = llama_on("3090", "flood 100; error the cause; ready; exit 1");
    let mut guard = Running::piped(&mut command(&sandbox, SUPERVISED));
    tool.wait_for("ready", 1);
    std::thread::sleep(std::time::Duration::from_secs(3));
    let mut said = Vec::new();
    guard.child.stderr.take().unwrap().read_to_end(&mut said).unwrap();
    assert!(said.ends_with(b"the cause\n") && guard.wait().code() == Some(1));
}

#[test]
fn a_reader_that_never_comes_holds_up_no_stop() {
    let (sandbox, tool) = llama_on("3090", "flood 100; ready; exit 1");
    let mut guard = Running::piped(&mut command(&sandbox, SUPERVISED));
    let pid = tool.wait_for("ready", 1);
    crate::support::fake_tool::wait_until("its end", || status(pid, "State").is_empty());
    guard.signal(SIGTERM);
    assert_eq!(guard.wait().code(), Some(1));
}

#[test]
fn a_reader_that_closes_breaks_the_tools_pipe() {
    for line in BOTH_MODES {
        let (sandbox, _tool) = llama_on("3090", "flood 4096; exit 0");
        let mut guard = Running::piped(&mut command(&sandbox, line));
        guard.child.stderr.take().unwrap().read_exact(&mut [0; 10]).unwrap();
        assert_eq!(guard.wait().signal(), Some(SIGPIPE as i32), "{line}");
    }
}

#[test]
fn a_full_log_disk_does_not_end_the_tool() {
    let (sandbox, _tool) = llama_on("3090", "flood 4096; exit 7");
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(command(&sandbox, SUPERVISED).stderr(full).status().unwrap().code(), Some(7));
}
