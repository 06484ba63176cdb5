//! What users have stored opens whole. The samples in `tests/fixtures/state` never change.
//!
//! Those of a learned shortfall and a server's record are read in `learning.rs` and `sharing.rs`.
#![cfg(target_os = "linux")]

use std::fs;

use crate::support::Sandbox;
use crate::support::gguf::Gguf;
use crate::support::process::llama_on;

#[test]
fn a_config_keeps_its_effect() {
    let (sandbox, tool) = llama_on("4060", "");
    sandbox.write(".config/vramguard/config.toml", include_str!("../fixtures/state/config.toml"));
    // Only the config's `path` leads to the tool.
    let configured = sandbox.write("llama.cpp/build/bin/llama-server", "");
    fs::rename(&tool.path, configured).unwrap();
    Gguf::llama_8b().write(sandbox.path("qwen3-coder.gguf"));
    let planned = |model: &str| {
        let run = sandbox.run(&format!("check --format json llama-server -m {model} -c 32768 -ngl 99"));
        assert_eq!(run.status, Some(1), "{run}");
        run.json()["planned"]["context"].as_u64().unwrap()
    };
    assert!((16384..32768).contains(&planned("m.gguf")));
    assert_eq!(planned("qwen3-coder.gguf"), 32768);
    assert_eq!((sandbox.run("llama-server -m m.gguf -c 4096").status, tool.runs().len()), (Some(0), 1));
}

#[test]
fn a_csv_is_continued_in_the_same_columns() {
    let (sandbox, before) = (Sandbox::with_cards(&["4060"]), include_str!("../fixtures/state/watch.csv"));
    let path = sandbox.write("vram.csv", before);
    assert_eq!(sandbox.run("watch --count 1 --csv vram.csv").status, Some(0));
    let after = fs::read_to_string(path).unwrap();
    let without_time = |rows: &str| rows.split_once(',').unwrap().1.trim_end().to_owned();
    assert_eq!(without_time(after.strip_prefix(before).unwrap()), without_time(before.lines().last().unwrap()));
}

#[test]
fn a_shim_is_a_link_under_the_tools_name() {
    let (mut sandbox, tool) = llama_on("4060", "");
    let folder = sandbox.path(".local/share/vramguard/shims");
    fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_vramguard"), folder.join("llama-server")).unwrap();
    let path = format!("{}:{}:/usr/bin:/bin", folder.display(), sandbox.path("bin").display());
    let typed = ["-m", "m.gguf", "-c", "32768", "-ngl", "99"];
    assert!(sandbox.set("PATH", path).command("llama-server").args(typed).output().unwrap().status.success());
    assert!(tool.runs()[0].contains("q8_0"));
    assert_eq!((sandbox.run("shims remove").status, folder.exists()), (Some(0), false));
}
