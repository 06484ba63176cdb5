//! `uv run vllm serve`.

use insta::assert_snapshot;

use super::checkpoint::{machine, written};
use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;

fn environment(sandbox: &Sandbox, folder: &str, version: &str) {
    sandbox.write(format!("{folder}/lib/python3.12/site-packages/vllm-{version}.dist-info/METADATA"), "");
}

#[test]
fn the_plan_is_the_same_and_uv_keeps_its_own_words() {
    let mut sandbox = machine(&["4090"]);
    let changes = written(&sandbox, "vllm serve llama-8b");
    let uv = FakeTool::install(&mut sandbox, "uv");
    sandbox.write(".config/vramguard/config.toml", "[tools.vllm]\npath = '~/bin/vllm'");
    let commands = [
        "run vllm serve llama-8b",
        "-q run --with vllm -p 3.12 --extra=gpu -n -- vllm serve llama-8b",
        "run python -m vllm.entrypoints.openai.api_server --model llama-8b",
        "run -m vllm.entrypoints.openai.api_server --model llama-8b",
    ];
    for args in commands {
        assert_eq!(written(&sandbox, &format!("--tool vllm uv {args}")), changes, "{args}");
        sandbox.run(&format!("uv {args}"));
    }
    assert_eq!(uv.runs(), commands.map(|args| format!("{args} {changes}")));
}

#[test]
fn the_release_is_that_of_the_environment_which_uv_uses() {
    let mut sandbox = machine(&["4090"]);
    environment(&sandbox, ".venv", "0.35.0");
    environment(&sandbox, "active", "0.10.2");
    let default_share = |sandbox: &Sandbox, options| {
        let report = sandbox.run(&format!("check --format json uv run {options} vllm serve llama-8b")).json();
        report["changes"][0]["from"].as_str().filter(|from| from.ends_with('%')).unwrap_or("none").to_owned()
    };
    assert_eq!(default_share(&sandbox, ""), "none");
    assert_eq!(default_share(&sandbox, "--with vllm==0.20"), "92%");
    sandbox.set("VIRTUAL_ENV", sandbox.path("active"));
    assert_eq!(default_share(&sandbox, ""), "90%");
    sandbox.write("pyproject.toml", "");
    assert_eq!(default_share(&sandbox, ""), "none");
    assert_eq!(default_share(&sandbox, "--active"), "90%");
}

#[test]
fn another_folder_or_other_variables_are_not_guessed_at() {
    let mut sandbox = machine(&["4090"]);
    let mut lines = sandbox.run("check uv --directory=app run vllm serve llama-8b").to_string();
    sandbox.set("UV_ENV_FILE", ".env");
    lines += &sandbox.run("check uv run vllm serve llama-8b").to_string();
    assert_snapshot!(lines, @"
    exit 4
    --- stdout
    cannot check uv: with `--directory`, vLLM may find other files and GPUs; put vramguard after `uv run` and its options
    exit 4
    --- stdout
    cannot check uv: with `UV_ENV_FILE`, vLLM may find other files and GPUs; put vramguard after `uv run` and its options
    ");
}

#[test]
fn a_shim_behind_uv_does_not_check_again() {
    let sandbox = machine(&["4090"]);
    sandbox.script("bin/uv", &format!("shift; exec '{}' \"$@\"", env!("CARGO_BIN_EXE_vramguard")));
    let run = sandbox.run("uv run vllm serve llama-8b --max-model-len 8K");
    assert_eq!((run.status, run.stderr.matches("needs").count()), (Some(0), 1), "{run}");
}
