//! `vramguard systemd`. `tests/engines/test_systemd.py` has systemd itself read the units.
#![cfg(target_os = "linux")]

use crate::support::Sandbox;
use crate::support::process::{add_ollama, llama_on};

/// The lines that are the same for root and for anyone else, and from run to run.
fn service(sandbox: &Sandbox, args: &str) -> String {
    let run = sandbox.run(args);
    assert_eq!(run.status, Some(0), "{run}");
    let section = run.stdout.split_once("[Service]\n").unwrap().1.split("\n\n").next().unwrap();
    let lines =
        section.lines().filter(|line| !line.starts_with('#') && !line.contains("=HOME=") && !line.contains("_HOST="));
    lines.collect::<Vec<_>>().join("\n").replace(env!("CARGO_BIN_EXE_vramguard"), "/vramguard")
}

#[test]
fn a_unit_keeps_the_command_as_typed_and_starts_nothing() {
    let (mut sandbox, tool) = llama_on("4060", "");
    sandbox.set("CUDA_VISIBLE_DEVICES", "0").set("EDITOR", "ed");
    let args = "systemd --grace 60 llama-server -m m.gguf -c 32768 --alias '100% \"$best\"'";
    insta::assert_snapshot!(service(&sandbox, args), @r#"
    Type=exec
    WorkingDirectory=~
    ExecStart=/vramguard --grace 60 ~/bin/llama-server -m m.gguf -c 32768 --alias "100%% \"$$best\""
    Environment=CUDA_VISIBLE_DEVICES=0
    Environment=HF_HUB_OFFLINE=1
    Environment=LD_LIBRARY_PATH=~/sim
    Environment=PATH=~/bin:/usr/bin:/bin
    Environment=VRAMGUARD_RAM=64G
    KillMode=mixed
    TimeoutStopSec=75
    MemoryMax=19G
    Restart=on-failure
    RestartSec=10
    "#);
    assert!(tool.runs().is_empty());
}

#[test]
fn secrets_go_to_a_file_of_their_own() {
    let (mut sandbox, _tool) = llama_on("4060", "");
    sandbox.set("HF_TOKEN", "hunter1").set("HF_ENDPOINT", "http://me:hunter2@127.0.0.1:1");
    let run = sandbox.run("systemd llama-server --api-key hunter3 -m m.gguf --hf-token=hunter4");
    assert!(!run.to_string().contains("hunter"), "{run}");
    let about_secrets = |line: &&str| line.contains("***") || line.starts_with("EnvironmentFile");
    insta::assert_snapshot!(run.stdout.lines().filter(about_secrets).collect::<Vec<_>>().join("\n"), @"
    #   SECRET_1=***
    #   SECRET_2=--hf-token=***
    #   HF_ENDPOINT=***
    #   HF_TOKEN=***
    EnvironmentFile=%E/vramguard/llama-server.env
    ");
    assert!(run.stdout.contains(" --api-key ${SECRET_1} -m m.gguf ${SECRET_2}\n"), "{run}");
}

#[test]
fn ollama_gets_a_drop_in() {
    let mut sandbox = Sandbox::with_cards(&["4060"]);
    let _ollama = add_ollama(&mut sandbox);
    sandbox.set("OLLAMA_CONTEXT_LENGTH", "32768").unset("VRAMGUARD_RAM");
    assert!(sandbox.run("systemd ollama serve").stdout.contains("ollama.service.d/vramguard.conf"));
    insta::assert_snapshot!(service(&sandbox, "systemd ollama serve"), @"
    ExecStart=
    ExecStart=/vramguard ~/bin/ollama serve
    Environment=HF_HUB_OFFLINE=1
    Environment=OLLAMA_CONTEXT_LENGTH=32768
    KillMode=mixed
    TimeoutStopSec=45
    ");
}

#[test]
fn a_client_is_no_service() {
    let mut sandbox = Sandbox::new();
    let _ollama = add_ollama(&mut sandbox);
    insta::assert_snapshot!(sandbox.run("systemd ollama list"), @"
    exit 1
    --- stderr
    vramguard: this ollama command only asks another process to load the model; it is no service
    ");
}

#[test]
fn without_an_estimate_there_is_no_memory_limit() {
    let (sandbox, _tool) = llama_on("4060", "");
    let run = sandbox.run("systemd llama-server -m absent.gguf");
    assert!(run.stdout.contains("ExecStart=") && !run.stdout.contains("MemoryMax"), "{run}");
    insta::assert_snapshot!(run.stderr, @"vramguard: warning: the unit has no MemoryMax, for lack of an estimate: absent.gguf: No such file or directory (os error 2)");
}
