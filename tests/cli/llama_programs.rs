//! llama.cpp's other programs: `llama-cli`, and `llama` with its subcommands.

use std::fs;
use std::path::Path;

use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::gguf::Gguf;

fn machine(program: &str) -> (Sandbox, FakeTool) {
    let mut sandbox = Sandbox::with_cards(&["4060"]);
    let tool = FakeTool::install(&mut sandbox, program);
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    (sandbox, tool)
}

fn answer_help_as(sandbox: &Sandbox, fixture: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/llama-server/help-{fixture}.txt"));
    sandbox.write("fake/help", fs::read(path).unwrap());
}

#[test]
fn llama_cli_is_rewritten_with_one_slot() {
    for build in ["cli-6800", "cli-7880", "cli-11669"] {
        let (sandbox, tool) = machine("llama-cli");
        answer_help_as(&sandbox, build);
        let command = "llama-cli -m m.gguf -c 65536 -ngl 99 -p -c";
        let report = sandbox.run(&format!("check --format json {command}")).json();
        assert_eq!(report["asked"]["slots"], 1, "{build}");
        assert!(!report["notes"].to_string().contains("rough"), "{report}");
        sandbox.run(command);
        let context = &report["planned"]["context"];
        assert!(tool.runs()[0].starts_with(&format!("-m m.gguf -c {context} -ngl 99 -p -c -ctk q8_0")), "{build}");
    }
}

#[test]
fn llama_cli_is_never_a_router() {
    let (sandbox, _) = machine("llama-cli");
    answer_help_as(&sandbox, "cli-11669");
    assert!(sandbox.run("llama-cli").stderr.contains("unchecked: no model is named"));
    assert_eq!(sandbox.run("llama-cli --server-base http://127.0.0.1:9").stderr, "");
}

#[test]
fn each_subcommand_of_llama_has_its_own_defaults() {
    let (sandbox, _) = machine("llama");
    for (verb, help, slots) in [("serve", "11669", 4), ("cli", "cli-11669", 1)] {
        answer_help_as(&sandbox, help);
        let report = sandbox.run(&format!("check --format json llama {verb} -m m.gguf -c 4096")).json();
        assert_eq!(report["asked"]["slots"], slots, "{report}");
    }
}

#[test]
fn the_shim_passes_other_subcommands_through_whatever_the_servers_path() {
    let (sandbox, tool) = machine("llama");
    answer_help_as(&sandbox, "11669");
    sandbox.write(".config/vramguard/config.toml", "[tools.llama-server]\npath = \"/missing/llama-server\"\n");
    sandbox.run("shims install --dir shims llama");
    let through_shim = |args: &str| {
        sandbox.finish(sandbox.command(sandbox.path("shims/llama")).args(args.split(' ')).output().unwrap())
    };
    assert_eq!(through_shim("bench -m m.gguf -c 65536").stderr, "");
    through_shim("serve -m m.gguf -c 65536 -ngl 99");
    assert_eq!(tool.runs()[0], "bench -m m.gguf -c 65536");
    assert!(tool.runs()[1].contains("-ctk q8_0"));
}
