//! vramguard's own options, their variables, and the config file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use insta::assert_snapshot;
use vramguard::internals::{Env, GIB, Keep, Margin, Mode, SETTINGS, Sources};

use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::gguf::Gguf;

const USUAL: &str = ".config/vramguard/config.toml";

const EXAMPLE: &str = r#"
margin = 1.05
reserve = "1G"
keep = ["ctx", "kv"]
min-ctx = 4096

[tools.vllm]
path = "~/mes modèles/vllm"
reserve = "2G"
grace = 60
mode = "supervise"

[tools.koboldcpp]
path = "bin/kobold"

[models."qwen*"]
reserve = "3G"
margin = "exact"

[models."*-14B"]
reserve = "4G"
"#;

fn sources(sandbox: &Sandbox, variables: &[(&str, &str)]) -> Sources {
    let home = sandbox.path("");
    let variables = variables.iter().map(|(name, value)| (*name, OsStr::new(value)));
    let sources = Sources::read(Vec::new(), None, &variables.chain([("HOME", home.as_os_str())]).collect::<Env>());
    assert!(sources.problems.is_empty(), "{:?}", sources.problems);
    sources
}

#[test]
fn each_section_beats_the_ones_that_are_wider_or_earlier() {
    let sandbox = Sandbox::new();
    sandbox.write(USUAL, EXAMPLE);
    let sources = sources(&sandbox, &[]);
    let reserve = |tool, model: &[String]| sources.resolve(tool, model).policy.reserve / GIB;
    assert_eq!(reserve(Some("ollama"), &["llama3".into()]), 1);
    assert_eq!(reserve(Some("vllm"), &[]), 2);
    assert_eq!(reserve(Some("vllm"), &["Qwen/Qwen3-8B".into()]), 3);
    assert_eq!(reserve(Some("vllm"), &["Qwen/Qwen3-14B".into()]), 4);

    let options = sources.resolve(Some("vllm"), &[]);
    assert_eq!((options.policy.margin, options.policy.min_context), (Margin::Factor(1.05), 4096));
    assert_eq!((options.mode, options.grace), (Mode::Supervise, Duration::from_secs(60)));
    assert_eq!(options.policy.keep, [Keep::Ctx, Keep::Kv]);
    assert_eq!(options.path, Some(sandbox.path("mes modèles/vllm")));
    assert_eq!(sources.resolve(Some("koboldcpp"), &[]).path, Some(sandbox.path(".config/vramguard/bin/kobold")));
    assert_eq!(sources.resolve(Some("ollama"), &[]).path, None);
}

#[test]
fn a_variable_beats_every_section() {
    let sandbox = Sandbox::new();
    sandbox.write(USUAL, EXAMPLE);
    let variables = [("VRAMGUARD_RESERVE", "5G"), ("VRAMGUARD_KEEP", "none"), ("VRAMGUARD_MIN_CTX", "")];
    let policy = sources(&sandbox, &variables).resolve(Some("vllm"), &["qwen3".into()]).policy;
    assert_eq!((policy.reserve, policy.keep, policy.min_context), (5 * GIB, Vec::new(), 4096));
}

#[test]
fn a_file_saved_on_windows_means_the_same() {
    let sandbox = Sandbox::new();
    let meaning = |bytes: &[u8]| {
        sandbox.write(USUAL, bytes);
        format!("{:?}", sources(&sandbox, &[]).resolve(Some("vllm"), &["qwen3".into()]))
    };
    let clean = meaning(EXAMPLE.as_bytes());
    let messy = format!("\u{feff}{EXAMPLE}").replace('\n', "\r\n").replace("\"exact", "\"Exact");
    let messy = messy.replace("\"kv", "\"KV").replace("3G", "3 gb").replace("supervise", "SUPERVISE");
    assert_eq!(meaning(messy.as_bytes()), clean);
    assert_eq!(meaning(&messy.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), clean);
}

#[test]
fn an_option_beats_a_variable_on_either_side_of_check() {
    let mut sandbox = Sandbox::new();
    Gguf::qwen_half_b().write(sandbox.path("m.gguf"));
    sandbox.write("other.toml", "vram = ['7G']");
    sandbox.write(USUAL, "vram = '8G'");
    let free = |sandbox: &Sandbox, line: &str| -> Vec<u64> {
        let verdict = sandbox.run(&format!("{line} --format json llama-server -m m.gguf -c 4096")).json();
        verdict["asked"]["gpus"]
            .as_array()
            .unwrap()
            .iter()
            .map(|gpu| gpu["free_bytes"].as_u64().unwrap() / GIB)
            .collect()
    };
    assert_eq!(free(&sandbox, "check"), [8]);
    assert_eq!(free(&sandbox, "--config other.toml check"), [7]);
    sandbox.set("VRAMGUARD_VRAM", "9G");
    assert_eq!(free(&sandbox, "check"), [9]);
    assert_eq!(free(&sandbox, "--vram 10G check"), [10]);
    assert_eq!(free(&sandbox, "--vram 10G check --vram=11G,12G"), [10, 11, 12]);
}

#[test]
fn each_mistake_is_named_with_its_line() {
    let mut sandbox = Sandbox::new();
    sandbox.set("VRAMGUARD_FORCE", "maybe").write(
        USUAL,
        r#"margn = 1.1
reserve = 2
path = "/opt/llama-server"
[llama-server]
[tools.olama]
[tools.vllm]
keep = ["context"]
[models.llama-3.1]
[models."*"]
vram = "8G"
[watch]
enabeld = true
"#,
    );
    assert_snapshot!(sandbox.run("check llama-server --version"), @r#"
    exit 2
    --- stderr
    vramguard: ~/.config/vramguard/config.toml:1: unknown key `margn`; the nearest is `margin`
    vramguard: ~/.config/vramguard/config.toml:2: reserve: `2` is not a size; write it as 8G, 7.5G or 512M
    vramguard: ~/.config/vramguard/config.toml:3: `path` belongs in a tool's section, [tools.NAME]
    vramguard: ~/.config/vramguard/config.toml:4: write this section as [tools.llama-server]
    vramguard: ~/.config/vramguard/config.toml:5: unknown tool `olama`; the nearest is `ollama`
    vramguard: ~/.config/vramguard/config.toml:7: keep: `context` is not one of split, flash, ctx, slots, kv, experts, batch, projector, draft, graphs, layers, gpus, prompt-cache, share, models, all
    vramguard: ~/.config/vramguard/config.toml:8: put a name with a dot in quotes: [models."NAME"]
    vramguard: ~/.config/vramguard/config.toml:10: `vram` cannot be set for one model
    vramguard: ~/.config/vramguard/config.toml:12: unknown key `enabeld`; the nearest is `enabled`
    vramguard: VRAMGUARD_FORCE: `maybe` is not true or false
    "#);
}

#[test]
fn a_file_that_cannot_be_read_is_named_with_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.write("syntax.toml", "margin = 1.1\nreserve = 1G\n");
    sandbox.write("large.toml", "#".repeat(2 << 20));
    sandbox.write("deep.toml", format!("keep = {}", "[".repeat(100_000)));
    sandbox.write("secret.toml", "[watch]\nenabled = 'https://hooks.test/SECRET'");
    let said = ["syntax.toml", "large.toml", "deep.toml", "secret.toml", "absent.toml", "bin"].map(|file| {
        let run = sandbox.run(&format!("check --config {file} llama-server --version"));
        assert_eq!(run.status, Some(2));
        run.stderr
    });
    assert_snapshot!(said.concat(), @r"
    vramguard: syntax.toml:2: string values must be quoted, expected literal string
    vramguard: large.toml: larger than the limit of 1 MiB
    vramguard: deep.toml:1: cannot recurse further; max recursion depth met
    vramguard: secret.toml:2: expected a boolean, not a string
    vramguard: absent.toml: No such file or directory (os error 2)
    vramguard: bin: not a regular file
    ");
}

#[test]
fn a_mistake_does_not_stop_a_launch_and_the_rest_applies() {
    let mut sandbox = Sandbox::new();
    let tool = FakeTool::install(&mut sandbox, "elsewhere");
    sandbox.write(USUAL, "min_cxt = 4096\n[tools.llama-server]\npath = '~/bin/elsewhere'");
    sandbox.set("VRAMGUARD_MARGIN", "15%");
    assert_snapshot!(sandbox.run("llama-server --version"), @r"
    exit 0
    --- stderr
    vramguard: warning: ~/.config/vramguard/config.toml:1: unknown key `min_cxt`; the nearest is `min-ctx` (ignored)
    vramguard: warning: VRAMGUARD_MARGIN: `15%` is not `exact` or a factor from 1 to 10 (ignored)
    ");
    assert_eq!(tool.runs(), ["--version"]);
}

#[test]
fn a_launch_says_how_much_a_mistake_costs() {
    let mut sandbox = Sandbox::new();
    FakeTool::install(&mut sandbox, "llama-server");
    let said = ["margin = 1.1\nreserve = 1G", "[tools.kobold]", "[watch]\nenabeld = true", "colour = 1"].map(|text| {
        sandbox.write("c.toml", text);
        sandbox.run("--config c.toml llama-server --version").stderr
    });
    assert_snapshot!(said.concat(), @"
    vramguard: warning: c.toml:2: string values must be quoted, expected literal string (the whole file is ignored)
    vramguard: warning: c.toml:1: unknown tool `kobold`; the nearest is `koboldcpp` (the whole section is ignored)
    vramguard: warning: c.toml:2: unknown key `enabeld`; the nearest is `enabled` (the whole section is ignored)
    vramguard: warning: c.toml:1: unknown key `colour` (ignored)
    ");
}

#[test]
fn no_config_is_read_when_off_or_from_the_working_directory() {
    let mut sandbox = Sandbox::new();
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    for file in ["config.toml", "vramguard.toml", "vramguard/config.toml"] {
        sandbox.write(file, "broken");
    }
    assert_eq!(sandbox.set("XDG_CONFIG_HOME", ".").run("llama-server --version").stderr, "");
    sandbox.write(USUAL, "broken");
    assert_eq!(sandbox.run("--config /dev/null llama-server --version").stderr, "");
    sandbox.set("VRAMGUARD", "OFF");
    assert_eq!(sandbox.run("llama-server -m absent.gguf").stderr, "");
    assert_eq!(sandbox.run("--verbose llama-server -m absent.gguf").stderr, "");
    assert_eq!(
        sandbox.run("--dry-run llama-server -m a.gguf").to_string(),
        "exit 0\n--- stdout\nllama-server -m a.gguf\n"
    );
    assert_eq!(tool.runs().len(), 4);
}

#[test]
fn everything_after_the_tool_is_the_tools() {
    let mut sandbox = Sandbox::new();
    let tool = FakeTool::install(&mut sandbox, "tool");
    let awkward = [OsString::from_vec(b"\xff\xfe".into()), "".into(), "--".into(), "--quiet".into(), "check".into()];
    let mut run = 0;
    for own in [&[][..], &["--quiet"], &["--keep", "ctx", "--"]] {
        for first in ["--", "check", "--version", "--margin", "-V"] {
            assert!(sandbox.guard().args(own).args(["tool", first]).args(&awkward).output().unwrap().status.success());
            assert_eq!(tool.argv(run)[1..], [&[first.into()], &awkward[..]].concat(), "{own:?} {first}");
            run += 1;
        }
    }
}

#[test]
fn wrong_usage_exits_125_for_a_launch_and_2_otherwise() {
    let sandbox = Sandbox::new();
    for (line, status) in [
        ("--margin big llama-server", 125),
        ("--unknown 3 ollama run check", 125),
        ("--dry-run", 125),
        ("--margin big check llama-server", 2),
        ("check --format xml llama-server", 2),
        ("check", 2),
        ("--dry-run shims install", 2),
        ("init tcsh", 2),
        ("", 2),
        ("check --help", 0),
        ("--version", 0),
    ] {
        assert_eq!(sandbox.run(line).status, Some(status), "{line}");
    }
    assert_snapshot!(sandbox.run("--vram 8 llama-server"), @r"
    exit 125
    --- stderr
    vramguard: error: invalid value '8' for '--vram <SIZE,…>': `8` is not a size; write it as 8G, 7.5G or 512M

    For more information, try '--help'.
    ");
}

#[test]
fn help_the_manual_page_and_the_docs_cover_every_option() {
    let sandbox = Sandbox::new();
    let manual = sandbox.run("man").stdout.replace(r"\-", "-");
    for page in [&sandbox.run("--help").stdout, &manual, include_str!("../../docs/options.md")] {
        for setting in SETTINGS {
            assert!(page.contains(&format!("--{}", setting.name)) && page.contains(&setting.variable()), "{setting:?}");
        }
    }
}

#[test]
fn the_documented_config_is_valid() {
    let sandbox = Sandbox::new();
    let (_, example) = include_str!("../../docs/options.md").split_once("```toml").unwrap();
    sandbox.write(USUAL, example.split_once("```").unwrap().0);
    assert!(sources(&sandbox, &[]).resolve(Some("llama-server"), &[]).path.is_some());
}
