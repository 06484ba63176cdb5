//! Finding the tool, and handing it all that it would have had bare.
#![cfg(target_os = "linux")]

mod adversity;
mod finding;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;

use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigHandler, SigSet};

use crate::support::fake_tool::FakeTool;
use crate::support::process::*;

const SERVE: &str = "llama-server -m m.gguf -c 4096 -ngl 99";
const GUARDS: [&str; 2] = ["vramguard --mode exec", "vramguard --mode supervise"];

#[test]
fn it_becomes_the_tool_unless_it_has_a_reason_to_stay() {
    let (mut sandbox, tool) = llama_on("3090", "");
    let _ollama = add_ollama(&mut sandbox);
    FakeTool::install(&mut sandbox, "koboldcpp");
    FakeTool::install(&mut sandbox, "vllm");
    sandbox.write("watch.toml", "[watch]\nenabled = true");
    let socket_activated = "sh -c 'LISTEN_PID=$$ exec \"$@\"' sh vramguard";
    let cases = [
        (format!("vramguard {SERVE}"), false),
        (format!("vramguard --mode supervise {SERVE}"), true),
        (format!("vramguard --config watch.toml {SERVE}"), true),
        (format!("{socket_activated} --mode supervise {SERVE}"), false),
        ("vramguard --mode supervise llama-server --version".into(), false),
        ("vramguard koboldcpp --model m.gguf".into(), true),
        ("vramguard vllm serve ./absent".into(), true),
        ("vramguard ollama serve".into(), true),
        ("vramguard --mode exec ollama serve".into(), false),
        ("vramguard --mode supervise ollama run llama3".into(), false),
    ];
    for (line, stays) in cases {
        let mut guard = Running::start(&sandbox, &line);
        assert!(guard.wait().success(), "{line}: {}", guard.stderr());
        assert_eq!(tool.events("start").last() != Some(&guard.pid()), stays, "{line}");
    }
}

#[test]
fn arguments_and_variables_pass_byte_for_byte() {
    let (sandbox, tool) = llama_on("3090", "");
    let odd: [&[u8]; 8] = [b"--alias", b"caf\xe9 $HOME", b"--chat-template", b"", b"--", b" ", b"*", b"--help\n"];
    let odd = odd.map(|word| OsString::from_vec(word.into()));
    for guard in [""].iter().chain(&GUARDS) {
        let mut launch = command(&sandbox, &format!("{guard} {SERVE}"));
        assert!(launch.args(&odd).env("ODD", &odd[1]).env("EMPTY", "").output().unwrap().status.success());
    }
    for run in [1, 2] {
        let mut env = tool.env(run);
        env.retain(|name, _| !["VRAMGUARD_CHECKED", "VRAMGUARD_DEPTH"].contains(&name.as_str()));
        assert_eq!((tool.argv(run), env), (tool.argv(0), tool.env(0)));
    }
}

#[test]
fn stdin_and_stdout_are_the_tools_alone() {
    let (sandbox, _tool) = llama_on("4060", "cat");
    let input = sandbox.write("input", b"one\n\xfftwo");
    for guard in GUARDS {
        let mut launch = command(&sandbox, &format!("{guard} llama-server -m m.gguf -c 32768"));
        assert_eq!(launch.stdin(File::open(&input).unwrap()).output().unwrap().stdout, b"one\n\xfftwo");
    }
}

#[test]
fn the_callers_descriptors_and_folder_pass_and_none_of_ours() {
    let (sandbox, tool) = llama_on("3090", "ready; linger");
    let mut seen = Vec::new();
    for guard in [""].iter().chain(&GUARDS) {
        let _launch = Running::start(&sandbox, &format!("sh -c 'exec \"$@\" 3<m.gguf 9>nine' sh {guard} {SERVE}"));
        let folder = format!("/proc/{}", tool.wait_for("ready", seen.len() + 1));
        let links = fs::read_dir(format!("{folder}/fd")).unwrap().map(|entry| entry.unwrap());
        let mut open: Vec<_> = links.map(|link| (link.file_name(), fs::read_link(link.path()).unwrap())).collect();
        open.retain(|(number, _)| number != "2");
        seen.push((open, fs::read_link(format!("{folder}/cwd")).unwrap()));
    }
    assert!(seen[0].0.contains(&("9".into(), sandbox.path("nine"))));
    assert_eq!(seen[1..], [seen[0].clone(), seen[0].clone()]);
}

#[test]
fn the_tool_starts_with_the_callers_blocked_and_ignored_signals() {
    let odd_caller = || {
        [SIGPIPE, SIGCHLD, SIGHUP, SIGINT].into_iter().for_each(|signal| dispose(signal, SigHandler::SigIgn));
        let _ = (SIGUSR1 | SIGTERM | SIGCHLD).thread_block();
    };
    for caller in [odd_caller, || _ = SigSet::all().thread_unblock()] {
        let mut states = Vec::new();
        for guard in [""].iter().chain(&GUARDS) {
            let (sandbox, tool) = llama_on("3090", "ready; await go; exit 7");
            let mut launch = command(&sandbox, &format!("{guard} {SERVE}"));
            before_exec(&mut launch, caller);
            let mut launch = Running::logged(&sandbox, &mut launch);
            let server = tool.wait_for("ready", 1);
            states.push(["SigBlk", "SigIgn", "SigPnd", "ShdPnd"].map(|field| status(server, field)));
            sandbox.write("go", "");
            assert_eq!(launch.wait().code(), Some(7));
            assert!(!launch.stderr().contains("unchecked"), "{}", launch.stderr());
        }
        assert_eq!(states[1..], [states[0].clone(), states[0].clone()]);
    }
}

#[test]
fn a_refusal_starts_nothing() {
    let (sandbox, tool) = llama_on("4060", "");
    let run = sandbox.run("--keep all llama-server -m m.gguf -c 65536 -ngl 99");
    assert!(run.stderr.contains("vramguard: not starting it"), "{run}");
    assert_eq!((run.status, tool.runs().len()), (Some(125), 0));
    assert_eq!(sandbox.run("--no-such-option llama-server").status, Some(125));
}
