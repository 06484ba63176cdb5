//! What is learned from a launch that ran out of VRAM, and how it is lost again.
#![cfg(target_os = "linux")]

use insta::assert_snapshot;
use nix::sys::signal::Signal::SIGTERM;
use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::gguf::Gguf;
use crate::support::process::*;

const FILE: &str = ".local/state/vramguard/learned/llama-server-m.gguf-4912915776.json";
/// 6.1 GiB, on the first simulated card.
const VERSION_1: &str = include_str!("../fixtures/state/learned-v1.json");
/// Some 3 GiB more than the estimate, as typed and then with a q8_0 cache.
const UNDERESTIMATED: &str = "vram 12100 | vram 10200; serve; linger";
const OUT_OF_MEMORY: &str = "error CUDA error: out of memory; exit 1";

/// A 3060, on which the command as typed needs 9.3 GiB.
struct Card {
    sandbox: Sandbox,
    tool: FakeTool,
    port: Port,
}

impl Card {
    fn new(steps: &str) -> Self {
        let (mut sandbox, tool) = llama_on("3060", steps);
        sandbox.unset("LLAMA_ARG_HOST");
        Self { sandbox, tool, port: Port::reserve() }
    }

    fn with_old_file(steps: &str) -> Self {
        let card = Self::new(steps);
        card.sandbox.write(FILE, VERSION_1);
        card
    }

    fn serve(&self) -> String {
        format!("llama-server -m m.gguf -c 32768 -ngl 99 --port {}", self.port.number)
    }

    fn start(&self, options: &str) -> Running {
        Running::start(&self.sandbox, &format!("vramguard {options} {}", self.serve()))
    }

    /// Runs a server until vramguard has said `text`, and returns that line.
    fn run_until(&self, options: &str, text: &str) -> String {
        let mut server = self.start(options);
        server.wait_for_line(text);
        server.signal(SIGTERM);
        server.wait();
        server.stderr().lines().find(|line| line.contains(text)).unwrap().into()
    }

    fn fits_as_typed(&self) -> bool {
        self.sandbox.run(&format!("check {}", self.serve())).status == Some(0)
    }

    fn listed(&self) -> Value {
        self.sandbox.run("status --format json").json()["learned"].clone()
    }
}

#[test]
fn what_a_cured_launch_really_took_is_remembered_for_that_model_and_card() {
    let card = Card::new(UNDERESTIMATED);
    assert_snapshot!(card.run_until("--mode supervise", "later launches"), @"vramguard: note: later launches allow 3.0 GiB more than this model's estimate; `vramguard forget m.gguf` undoes that");
    card.tool.steps("exit 0");
    assert_snapshot!(card.sandbox.run(&card.serve()), @"
    exit 0
    --- stderr
    vramguard: needs 12.0 GiB (4.3 GiB weights + 4.0 GiB KV cache + 683 MiB to run + 3.0 GiB learned); RTX 3060 has 11.8 GiB free
    vramguard:   KV cache  f16 → q8_0    -ctk q8_0 -ctv q8_0 -fa on
    vramguard: now needs 10.2 GiB, all 33 layers on the GPU
    vramguard: note: the estimate includes 3.0 GiB learned from a launch that ran out of VRAM; `vramguard forget m.gguf` drops it
    ");
    let runs = card.tool.runs();
    assert!(runs[1] != runs[0] && runs[2] == runs[1], "{runs:?}");

    assert_eq!(card.sandbox.run(&format!("check --vram 11G {}", card.serve())).status, Some(0), "another card");
    Gguf::llama_8b().write(card.sandbox.path("other.gguf"));
    assert_eq!(card.sandbox.run(&format!("check {}", card.serve().replace("m.gguf", "other.gguf"))).status, Some(0));
}

#[test]
fn the_margin_absorbs_a_learned_figure_as_far_as_it_goes() {
    let card = Card::new("");
    let need = |margin: &str| {
        let report = card.sandbox.run(&format!("check --format json --margin {margin} {}", card.serve())).json();
        report["asked"]["gpus"][0]["need_bytes"].as_u64().unwrap_or_else(|| panic!("{report}"))
    };
    let (exact, wide) = (need("exact"), need("1.5"));
    let learn = |bytes: u64| card.sandbox.write(FILE, VERSION_1.replace("6550454272", &bytes.to_string()));
    learn(256 << 20);
    assert_eq!([need("exact"), need("1.5")], [exact + (256 << 20), wide]);
    learn(3 << 30);
    assert_eq!([need("exact"), need("1.5")], [exact + (3 << 30); 2]);
}

#[test]
fn the_allowance_of_a_retry_is_not_called_learned() {
    let card = Card::new(&format!("{OUT_OF_MEMORY} | exit 0"));
    let run = card.sandbox.run(&format!("--mode supervise {}", card.serve()));
    assert!(run.stderr.contains(" GiB for this retry)") && !run.stderr.contains("learned"), "{run}");
}

#[test]
fn a_program_that_came_and_went_teaches_nothing() {
    // The second server takes what its estimate says.
    let card = Card::new(&format!("{OUT_OF_MEMORY} | vram 7000; serve; sleep 1000"));
    assert!(card.start("--mode supervise").wait().success());
    assert_eq!((card.tool.runs().len(), card.listed(), card.fits_as_typed()), (2, json!([]), true));
}

#[test]
fn a_program_that_is_seen_to_come_and_go_gets_the_same_plan_tried_again() {
    let mut card = Card::with_old_file(&format!("serve; ready; await gone; {OUT_OF_MEMORY} | exit 0"));
    card.sandbox.write("loading", "");
    let mut guard = card.start("");
    card.tool.wait_for("ready", 1);
    card.sandbox.hold(std::process::id(), 0, 7 << 10);
    // The card is read between any two questions.
    card.tool.wait_for("asked", card.tool.events("asked").len() + 2);
    card.sandbox.release();
    card.sandbox.write("gone", "");
    assert!(guard.wait().success() && guard.stderr().contains("other programs took 7.0 GiB"), "{}", guard.stderr());
    assert_eq!(card.tool.runs()[0], card.tool.runs()[1]);
}

#[test]
fn a_retry_that_never_gets_ready_teaches_nothing() {
    for retry in [OUT_OF_MEMORY, "vram 10200; sleep 300; exit 1"] {
        let card = Card::new(&format!("vram 12100 | {retry}"));
        assert_eq!(card.start("--mode supervise").wait().code(), Some(1));
        assert!(card.tool.runs().len() > 1 && !card.sandbox.path(FILE).exists());
    }
}

#[test]
fn it_recovers_where_it_cannot_remember() {
    let mut card = Card::new(UNDERESTIMATED);
    card.sandbox.unset("HOME");
    assert_snapshot!(card.run_until("--mode supervise", "warning"), @"vramguard: warning: cannot save what this launch showed: HOME is not set");
}

#[test]
fn a_learned_figure_alone_refuses_nothing_and_blames_nobody() {
    let mut card = Card::with_old_file("");
    card.sandbox.hold(1, 0, 1000);
    assert_snapshot!(card.sandbox.run(&format!("--keep all {}", card.serve())), @"
    exit 0
    --- stderr
    vramguard: fits: needs 9.3 GiB of 10.8 GiB free, all 33 layers on the GPU, context 32768
    vramguard: warning: an earlier launch took 6.1 GiB more than estimated, and there is no room for that; trying anyway
    ");
    let changed = card.sandbox.run(&card.serve());
    assert!(changed.stderr.contains("6.1 GiB learned") && !changed.stderr.contains("pid 1"), "{changed}");
    card.sandbox.hold(2, 0, 6000);
    assert_eq!(card.sandbox.run("llama-server -m m.gguf -c 4096 -ngl 0").status, Some(0));
    assert_eq!(card.tool.runs().len(), 3);
}

#[test]
fn a_good_launch_disproves_it() {
    let card = Card::with_old_file("vram 4000; serve; linger");
    assert!(!card.fits_as_typed());
    assert_snapshot!(card.run_until("", "forgotten"), @"vramguard: note: this launch did not need the 6.1 GiB learned earlier, so that is forgotten");
    assert!(card.fits_as_typed() && !card.sandbox.path(FILE).exists());
}

#[test]
fn it_lapses_when_the_tool_changes() {
    let card = Card::new(UNDERESTIMATED);
    let copy = card.sandbox.path("copy");
    assert!(card.sandbox.command("cp").args([&card.tool.path, &copy]).status().unwrap().success());
    card.run_until("--mode supervise", "later launches");
    assert!(!card.fits_as_typed());
    std::fs::rename(copy, &card.tool.path).unwrap();
    assert_eq!((card.fits_as_typed(), card.listed()), (true, json!([])));
}

#[test]
fn it_lapses_when_the_tool_behind_a_wrapper_changes() {
    use std::os::unix::fs::PermissionsExt;

    let card = Card::new(UNDERESTIMATED);
    let [real, copy] = ["llama-server.real", "copy"].map(|name| card.tool.path.with_file_name(name));
    for file in [&real, &copy] {
        assert!(card.sandbox.command("cp").args([&card.tool.path, file]).status().unwrap().success());
    }
    std::fs::remove_file(&card.tool.path).unwrap();
    std::fs::write(&card.tool.path, format!("#!/bin/sh\nexec {} \"$@\"\n", real.display())).unwrap();
    std::fs::set_permissions(&card.tool.path, PermissionsExt::from_mode(0o755)).unwrap();
    card.run_until("--mode supervise", "later launches");
    assert!(!card.fits_as_typed() && card.listed() != json!([]));
    std::fs::rename(copy, real).unwrap();
    assert_eq!((card.fits_as_typed(), card.listed()), (true, json!([])));
}

#[test]
fn status_lists_a_version_1_file_and_forget_drops_it() {
    let card = Card::with_old_file("");
    let gpu = "GPU-51000000-0000-0000-0000-000000000000";
    assert_eq!(
        card.listed(),
        json!([{ "tool": "llama-server", "model": "m.gguf", "gpu": gpu, "bytes": 6550454272u64 }])
    );
    let status = card.sandbox.run("status").stdout;
    assert_snapshot!(status[status.find("Learned").unwrap()..], @"
    Learned shortfalls: `vramguard forget [MODEL]` drops them
        6.1 GiB  m.gguf under llama-server, on GPU 0
    ");

    card.sandbox.write(".local/state/vramguard/learned/vllm-org%2Fmodel-7.json", VERSION_1);
    assert_snapshot!(card.sandbox.run("forget other.gguf"), @"
    exit 1
    --- stderr
    vramguard: nothing has been learned about other.gguf, only about m.gguf, org/model-7
    ");
    assert_snapshot!(card.sandbox.run("forget models/m.gguf"), @"
    exit 0
    --- stdout
    Forgot what was learned about m.gguf under llama-server.
    ");
    assert_eq!((card.fits_as_typed(), &card.listed()[0]["model"]), (true, &json!("org/model-7")));
    assert_eq!((card.sandbox.run("forget").status, card.listed()), (Some(0), json!([])));
    assert_snapshot!(card.sandbox.run("forget"), @"
    exit 0
    --- stdout
    Nothing has been learned.
    ");
}
