//! The report, `check` and `--dry-run`.

use insta::assert_snapshot;

use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::gguf::{Gguf, Q8_0};

const COMMAND: &str = "llama-server -m m.gguf -c 32768 -ngl 99";

/// A 4060 with room to spare in RAM, and the 8B model as `m.gguf`.
fn desktop() -> (Sandbox, FakeTool) {
    let mut sandbox = Sandbox::with_cards(&["4060"]);
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    sandbox.set("VRAMGUARD_RAM", "32G");
    (sandbox, tool)
}

#[test]
fn the_report_names_the_changes_and_who_holds_the_rest() {
    let (mut sandbox, _) = desktop();
    let browser = sandbox.script("bin/chrome", "read -r _");
    let mut browser = sandbox.command(browser).stdin(std::process::Stdio::piped()).spawn().unwrap();
    sandbox.hold(browser.id(), 0, 1328);
    let report =
        sandbox.run(&format!("--dry-run {COMMAND}")).to_string().replace(&format!("pid {}", browser.id()), "pid N");
    browser.wait().unwrap();
    assert_snapshot!(report, @"
    exit 0
    --- stderr
    vramguard: needs 9.3 GiB (4.6 GiB file × 1.15 + 4.0 GiB KV cache); RTX 4060 has 6.4 GiB free
    vramguard:   KV cache  f16 → q8_0       -ctk q8_0 -ctv q8_0 -fa on
    vramguard:   context   32768 → 17408    -c 17408
    vramguard: now needs 6.4 GiB, all 33 layers on the GPU
    vramguard: hint: chrome (pid N) holds 1.3 GiB; without it context would stay 32768
    vramguard: hint: a quant of at most 3.8 GiB would keep the full context
    vramguard: hint: with `--margin exact` context would be 21504, not 17408
    --- stdout
    llama-server -m m.gguf -c 17408 -ngl 99 -ctk q8_0 -ctv q8_0 -fa on
    ");
}

#[test]
fn check_shows_where_the_memory_goes() {
    assert_snapshot!(desktop().0.run(&format!("check {COMMAND}")), @"
    exit 1
    --- stdout
    RTX 4060: 7.7 GiB free of 8.0 GiB
                                as typed     planned
      weights                    4.3 GiB     4.3 GiB
      KV cache and state         4.0 GiB     2.1 GiB
      compute                    360 MiB     481 MiB
      runtime                    308 MiB     308 MiB
      itemised                   9.0 GiB     7.2 GiB
      file × 1.15 + KV           9.3 GiB     7.4 GiB
      need                       9.3 GiB     7.4 GiB
      as typed [████████████████████████████] 120% of 7.7 GiB
      planned  [███████████████████████████░]  95% of 7.7 GiB

    RAM: 32.0 GiB available
                                as typed     planned
      must stay resident         282 MiB     282 MiB
      mapped weights             282 MiB     282 MiB
      prompt caches, up to       8.0 GiB     8.0 GiB

    Speed: about 39 tokens/s

    needs 9.3 GiB (4.6 GiB file × 1.15 + 4.0 GiB KV cache); RTX 4060 has 7.7 GiB free
      KV cache  f16 → q8_0    -ctk q8_0 -ctv q8_0 -fa on
    now needs 7.4 GiB, all 33 layers on the GPU
    ");
}

#[test]
fn check_as_json_hides_secrets() {
    assert_snapshot!(desktop().0.run(&format!("check --format json {COMMAND} --api-key hunter2")), @r#"
    exit 1
    --- stdout
    {
      "schema": 1,
      "verdict": "adjusted",
      "asked": {
        "context": 32768,
        "slot_context": 32768,
        "gpu_layers": 33,
        "layers": 33,
        "slots": 4,
        "kv_type": "f16",
        "source": "formula",
        "ram_bytes": 295653376,
        "mapped_bytes": 295501824,
        "cpu_weights_bytes": 295501824,
        "tokens_per_second": 35.24,
        "gpus": [
          {
            "name": "RTX 4060",
            "free_bytes": 8317304832,
            "weights_bytes": 4617396224,
            "kv_bytes": 4294967296,
            "compute_bytes": 377356288,
            "runtime_bytes": 322961408,
            "rule_bytes": 9944820438,
            "learned_bytes": 0,
            "need_bytes": 9944820438
          }
        ]
      },
      "planned": {
        "context": 32768,
        "slot_context": 32768,
        "gpu_layers": 33,
        "layers": 33,
        "slots": 4,
        "kv_type": "q8_0",
        "source": "formula",
        "ram_bytes": 295653376,
        "mapped_bytes": 295501824,
        "cpu_weights_bytes": 295501824,
        "tokens_per_second": 38.59,
        "gpus": [
          {
            "name": "RTX 4060",
            "free_bytes": 8317304832,
            "weights_bytes": 4617396224,
            "kv_bytes": 2281701376,
            "compute_bytes": 503365632,
            "runtime_bytes": 322961408,
            "rule_bytes": 7931554518,
            "learned_bytes": 0,
            "need_bytes": 7931554518
          }
        ]
      },
      "changes": [
        {
          "setting": "kv",
          "from": "f16",
          "to": "q8_0",
          "written": "-ctk q8_0 -ctv q8_0 -fa on"
        }
      ],
      "notes": [],
      "command": [
        "llama-server",
        "-m",
        "m.gguf",
        "-c",
        "32768",
        "-ngl",
        "99",
        "--api-key",
        "***",
        "-ctk",
        "q8_0",
        "-ctv",
        "q8_0",
        "-fa",
        "on"
      ],
      "env": {}
    }
    "#);
}

#[test]
fn each_verdict_has_its_exit_status() {
    let (sandbox, _) = desktop();
    for (args, status, verdict, asked, planned) in [
        ("llama-server --version", 0, "fits", false, false),
        ("llama-server -m m.gguf -c 4096", 0, "fits", true, true),
        (COMMAND, 1, "adjusted", true, true),
        (&format!("--keep all {COMMAND}"), 3, "refused", true, false),
        ("llama-server -m absent.gguf", 4, "unknown", false, false),
        ("some-other-server", 4, "unknown", false, false),
    ] {
        let run = sandbox.run(&format!("check --format json {args}"));
        let json = run.json();
        let found = (run.status, json["verdict"].as_str(), json["asked"].is_object(), json["planned"].is_object());
        assert_eq!(found, (Some(status), Some(verdict), asked, planned), "{args}");
    }
}

#[test]
fn a_refusal_says_by_how_much_and_what_would_help() {
    let (sandbox, tool) = desktop();
    assert_snapshot!(sandbox.run(&format!("--keep all --reserve 512M {COMMAND}")), @"
    exit 125
    --- stderr
    vramguard: needs 9.3 GiB (4.6 GiB file × 1.15 + 4.0 GiB KV cache); RTX 4060 has 7.7 GiB free, 7.2 GiB after the reserve
    vramguard: cannot make it fit: with every allowed change it is still 2.0 GiB short on RTX 4060
    vramguard: not starting it; `--force` or VRAMGUARD_FORCE=1 runs it as typed
    vramguard: hint: without `--keep` it can be made to fit
    vramguard: hint: a quant of at most 2.7 GiB would fit as typed
    ");
    assert_eq!(sandbox.run(&format!("--dry-run --keep all {COMMAND}")).status, Some(125));
    assert_eq!(tool.runs(), [""; 0]);
}

#[test]
fn force_warns_and_runs_as_typed() {
    let (sandbox, _) = desktop();
    assert_snapshot!(sandbox.run(&format!("--force --dry-run {COMMAND}")), @"
    exit 0
    --- stderr
    vramguard: needs 9.3 GiB (4.6 GiB file × 1.15 + 4.0 GiB KV cache); RTX 4060 has 7.7 GiB free
    vramguard: this would make it fit:
    vramguard:   KV cache  f16 → q8_0    -ctk q8_0 -ctv q8_0 -fa on
    vramguard: running it as typed, as forced
    --- stdout
    llama-server -m m.gguf -c 32768 -ngl 99
    ");
}

#[test]
fn quiet_drops_all_but_changes_and_warnings() {
    let (sandbox, _) = desktop();
    assert_eq!(sandbox.run("--quiet llama-server -m m.gguf -c 4096").stderr, "");
    assert_snapshot!(sandbox.run("--quiet llama-server -m m.gguf -c 65536 -ngl 99"), @"
    exit 0
    --- stderr
    vramguard: needs 13.3 GiB (4.6 GiB file × 1.15 + 8.0 GiB KV cache); RTX 4060 has 7.7 GiB free
    vramguard:   KV cache  f16 → q8_0       -ctk q8_0 -ctv q8_0 -fa on
    vramguard:   context   65536 → 37888    -c 37888
    vramguard: now needs 7.7 GiB, all 33 layers on the GPU
    ");
}

#[test]
fn a_smaller_quant_in_the_same_folder_is_named() {
    let (sandbox, _) = desktop();
    Gguf::llama_8b_in(Q8_0).write(sandbox.path("Llama-8B.Q8_0.gguf"));
    Gguf::qwen_half_b().write(sandbox.path("Llama-8B-Draft.Q8_0.gguf"));
    let hint = || {
        sandbox
            .run("--dry-run llama-server -m Llama-8B.Q8_0.gguf -c 4096 -ngl 99")
            .stderr
            .lines()
            .find(|line| line.contains("wholly"))
            .unwrap()
            .to_owned()
    };
    assert_snapshot!(hint(), @"vramguard: hint: a quant of at most 6.3 GiB would stay wholly on the GPU");
    Gguf::llama_8b().write_shards(sandbox.path("Llama-8B.Q4_K_M"), 2);
    assert_snapshot!(hint(), @"vramguard: hint: Llama-8B.Q4_K_M-00001-of-00002.gguf (4.6 GiB), in the same folder, would stay wholly on the GPU");
}

#[test]
fn a_hint_says_what_it_would_cost_in_context() {
    let (sandbox, _) = desktop();
    Gguf::llama_8b_in(Q8_0).write(sandbox.path("Llama-8B.Q8_0.gguf"));
    Gguf::llama_8b().write(sandbox.path("Llama-8B.Q4_K_M.gguf"));
    let hints = |vram| {
        let run = sandbox.run(&format!("--dry-run --vram {vram} llama-server -m Llama-8B.Q8_0.gguf -c 32768 -ngl 99"));
        run.stderr.lines().filter(|line| line.contains("hint")).collect::<Vec<_>>().join("\n")
    };
    assert_snapshot!(hints("7G"), @"vramguard: hint: Llama-8B.Q4_K_M.gguf (4.6 GiB), in the same folder, would stay wholly on the GPU, with a shorter context");
    assert_snapshot!(hints("9.4G"), @"
    vramguard: hint: Llama-8B.Q4_K_M.gguf (4.6 GiB), in the same folder, would stay wholly on the GPU
    vramguard: hint: with `--margin exact` it would all be on the GPU, with a context of 11264
    ");
}

#[test]
fn weights_that_outgrow_ram_draw_a_warning_if_mapped_and_a_refusal_if_not() {
    let (sandbox, _) = desktop();
    Gguf::llama_70b().write(sandbox.path("m.gguf"));
    let command = "--dry-run --quiet --ram 16G llama-server -m m.gguf -c 4096 -ngl 99";
    assert_snapshot!(sandbox.run(command), @"
    exit 0
    --- stderr
    vramguard: needs 46.7 GiB (39.6 GiB file × 1.15 + 1.2 GiB KV cache); RTX 4060 has 7.7 GiB free
    vramguard: prompt caches may grow to 8.0 GiB, but RAM has room for 0 MiB
    vramguard:   GPU layers    81 → 12            -ngl 12
    vramguard:   prompt cache  8.0 GiB → 0 MiB    -cram 0
    vramguard: now needs 7.6 GiB, 12 of 81 layers on the GPU, 33.2 GiB of weights in RAM
    vramguard: warning: 33.2 GiB of weights stay on the CPU, but RAM has room for 14.7 GiB: expect it to wait for the disk
    --- stdout
    llama-server -m m.gguf -c 4096 -ngl 12 -cram 0
    ");
    assert_snapshot!(sandbox.run(&format!("{command} --no-mmap")), @"
    exit 125
    --- stderr
    vramguard: needs 46.7 GiB (39.6 GiB file × 1.15 + 1.2 GiB KV cache); RTX 4060 has 7.7 GiB free
    vramguard: cannot make it fit: with every allowed change it is still 18.0 GiB short on RAM
    vramguard: not starting it; `--force` or VRAMGUARD_FORCE=1 runs it as typed
    ");
}

#[test]
fn a_failing_verdict_is_an_annotation_on_github_actions() {
    let (mut sandbox, _) = desktop();
    sandbox.set("GITHUB_ACTIONS", "true");
    assert_eq!(sandbox.run("check llama-server -m m.gguf -c 4096").stderr, "");
    assert_snapshot!(sandbox.run("check --format json llama-server -m '100%\n::add-mask::.gguf'").stderr, @r"::error title=vramguard%3A cannot tell::cannot check llama-server: 100%25\n::add-mask::.gguf: No such file or directory (os error 2)");
}

#[test]
fn text_from_a_model_cannot_steer_the_terminal() {
    let (sandbox, _) = desktop();
    let shape = crate::support::gguf::Shape::of([2, 256, 256, 4, 4, 64, 1000, 4096]);
    Gguf::dense("evil\x1b[2J\u{9b}", shape, Q8_0).write(sandbox.path("m.gguf"));
    for command in ["check", "check --format json", "--verbose"] {
        let shown = sandbox.run(&format!("{command} llama-server -m m.gguf")).to_string();
        assert!(shown.contains("evil") && !shown.contains(['\x1b', '\u{9b}']), "{shown}");
    }
}

#[test]
fn the_readmes_first_command_shows_what_the_readme_says() {
    let root = env!("CARGO_MANIFEST_DIR");
    let readme = std::fs::read_to_string(format!("{root}/README.md")).unwrap();
    let args = readme.lines().find_map(|line| line.strip_prefix("cargo run -q -- ")).unwrap();
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(format!("{root}/samples"), sandbox.path("samples")).unwrap();
    let run = sandbox.run(args);
    assert!(run.stderr.contains('→') && readme.contains(&format!("{}{}", run.stderr, run.stdout)), "{run}");
}
