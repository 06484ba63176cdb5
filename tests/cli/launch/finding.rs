//! Shims, wrappers and missing tools.

use std::fs;
use std::os::unix::fs::symlink;

use super::{GUARDS, SERVE};
use crate::support::Sandbox;
use crate::support::process::*;

const BINARY: &str = env!("CARGO_BIN_EXE_vramguard");
const TOO_LARGE: &str = "llama-server -m m.gguf -c 32768 -ngl 99";

fn link_shim(sandbox: &Sandbox, folder: &str) {
    fs::create_dir(sandbox.path(folder)).unwrap();
    symlink(BINARY, sandbox.path(folder).join("llama-server")).unwrap();
}

fn search(sandbox: &mut Sandbox, folders: &[&str]) {
    let path = std::env::join_paths(folders.iter().map(|folder| sandbox.path(folder))).unwrap();
    sandbox.set("PATH", path);
}

#[test]
fn stacked_guards_shims_and_wrappers_check_once() {
    let (mut sandbox, tool) = llama_on("4060", "");
    let direct = sandbox.run(TOO_LARGE);
    assert!(direct.stderr.contains("now needs"), "{direct}");
    link_shim(&sandbox, "shims");
    link_shim(&sandbox, "more-shims");
    sandbox.script("wrapper/llama-server", &format!("exec '{BINARY}' ~/bin/llama-server \"$@\""));
    for folders in [&["shims", "more-shims", "shims", "bin"][..], &["shims", "wrapper", "more-shims", "bin"]] {
        search(&mut sandbox, folders);
        for mode in ["exec", "supervise"] {
            for front in ["", "vramguard", "vramguard vramguard"] {
                let line = format!("{front} {TOO_LARGE}");
                let run = Running::start(sandbox.set("VRAMGUARD_MODE", mode), &line).finish(&sandbox);
                assert_eq!(run.to_string(), direct.to_string(), "{line}, {mode}, with {folders:?}");
            }
        }
    }
    assert_eq!(tool.runs(), vec![tool.runs()[0].clone(); 13]);
}

#[test]
fn another_launch_by_a_guarded_tool_is_guarded_too() {
    let (sandbox, tool) = llama_on("4060", "");
    let other = "case $1 in --help) exec llama-server --help;; esac";
    sandbox.script("outer/llama-server", &format!("{other}\nexec '{BINARY}' {TOO_LARGE}"));
    let run = sandbox.run(&format!("outer/{SERVE}"));
    assert!(run.stderr.starts_with("vramguard: fits") && tool.runs()[0].contains("q8_0"), "{run}");
}

#[test]
fn a_wrapper_that_leads_back_to_itself_is_named() {
    let mut sandbox = Sandbox::new();
    sandbox.script("loop/llama-server", &format!("exec '{BINARY}' llama-server \"$@\""));
    search(&mut sandbox, &["loop"]);
    insta::assert_snapshot!(sandbox.run("llama-server --version"), @"
    exit 125
    --- stderr
    vramguard: ~/loop/llama-server keeps calling vramguard again; remove it, or make it call the real tool by its full path
    ");
}

#[test]
fn a_shim_alone_is_no_tool() {
    let mut sandbox = Sandbox::new();
    link_shim(&sandbox, "shims");
    search(&mut sandbox, &["shims"]);
    insta::assert_snapshot!(Running::start(&sandbox, SERVE).finish(&sandbox), @"
    exit 127
    --- stderr
    vramguard: llama-server: not found on PATH, which has only the shim ~/shims/llama-server
    ");
}

#[test]
fn a_tool_that_cannot_run_gets_the_status_of_env_and_its_cause() {
    let sandbox = Sandbox::new();
    sandbox.write("plain", "");
    sandbox.write("script", "#!/no/such/python -u\n");
    assert!(command(&sandbox, "install -m 755 script orphan").status().unwrap().success());
    let cases = [
        ("absent", 127, "absent: not found on PATH"),
        ("./absent", 127, "./absent: no such file"),
        ("./plain", 126, "./plain: not executable"),
        ("./bin", 126, "./bin: is a folder"),
        ("./orphan", 127, "./orphan: its interpreter /no/such/python does not exist"),
    ];
    for (program, status, cause) in cases {
        for guard in GUARDS {
            let run = Running::start(&sandbox, &format!("{guard} {program}")).finish(&sandbox);
            assert_eq!((run.status, run.stderr.lines().last()), (Some(status), Some(&*format!("vramguard: {cause}"))));
        }
    }
}
