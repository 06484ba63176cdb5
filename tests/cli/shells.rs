//! Shims, and the aliases in bash. `tests/engines/test_shells.py` has the other shells, and completions.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use insta::assert_snapshot;
use vramguard::internals::TOOLS;

use crate::support::fake_tool::FakeTool;
use crate::support::gguf::Gguf;
use crate::support::{Run, Sandbox};

const BINARY: &str = env!("CARGO_BIN_EXE_vramguard");
const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/shims");
const TOO_LARGE: &str = "llama-server -m m.gguf -c 32768 -ngl 99";

/// vramguard and a fake llama-server on `PATH`, and a model that needs a change.
fn installed() -> (Sandbox, FakeTool) {
    let mut sandbox = Sandbox::new();
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    symlink(BINARY, sandbox.path("bin/vramguard")).unwrap();
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    sandbox.set("VRAMGUARD_VRAM", "8G");
    (sandbox, tool)
}

fn shell(sandbox: &Sandbox, name: &str, script: &str) -> Run {
    sandbox.finish(sandbox.command(name).args(["-c", script]).output().unwrap())
}

#[test]
fn installing_twice_and_removing_twice_leaves_nothing() {
    let (sandbox, _) = installed();
    let first = sandbox.run("shims install");
    assert_snapshot!(first, @r#"
    exit 0
    --- stderr
    vramguard: shims in ~/.local/share/vramguard/shims: llama-server, llama-cli, llama, ollama, koboldcpp, vllm, lms
    vramguard: warning: that folder is not on PATH
    vramguard: hint: end your profile with: export PATH=~/.local/share/vramguard/shims:"$PATH"
    "#);
    assert_eq!(sandbox.run("shims install").to_string(), first.to_string());
    // The name on `PATH` outlives an upgrade; the file behind it may not.
    assert_eq!(
        fs::read_link(sandbox.path(".local/share/vramguard/shims/vllm")).unwrap(),
        sandbox.path("bin/vramguard")
    );
    assert_snapshot!(sandbox.run("shims remove"), @"
    exit 0
    --- stderr
    vramguard: removed from ~/.local/share/vramguard/shims: llama-server, llama-cli, llama, ollama, koboldcpp, vllm, lms
    ");
    assert_snapshot!(sandbox.run("shims remove"), @r"
    exit 0
    --- stderr
    vramguard: no shims in ~/.local/share/vramguard/shims
    ");
    assert_eq!(fs::read_dir(sandbox.path(".local/share")).unwrap().count(), 0);
}

#[test]
fn another_file_is_never_replaced_or_removed() {
    let sandbox = Sandbox::new();
    let real = sandbox.write("bin/ollama", "the real one");
    symlink("unmounted/vllm", sandbox.path("bin/vllm")).unwrap();
    assert_snapshot!(sandbox.run("shims install --dir bin"), @"
    exit 1
    --- stderr
    vramguard: shims in ~/bin: llama-server, llama-cli, llama, koboldcpp, lms
    vramguard: ~/bin/ollama is not a shim, and was left alone; choose another folder with --dir
    vramguard: ~/bin/vllm is not a shim, and was left alone; choose another folder with --dir
    ");
    assert_eq!(sandbox.run("shims --dir bin remove").status, Some(0));
    assert_eq!(fs::read_to_string(real).unwrap(), "the real one");
    assert_eq!(fs::read_dir(sandbox.path("bin")).unwrap().count(), 2);
}

#[test]
fn list_says_what_defeats_a_shim_and_install_mends_a_broken_one() {
    let (mut sandbox, _) = installed();
    sandbox.script("venv/vllm", "");
    sandbox.set("PATH", std::env::join_paths(["venv", "my shims", "bin"].map(|name| sandbox.path(name))).unwrap());
    assert_snapshot!(sandbox.run("shims install --dir 'my shims' llama-server vllm ollama"), @r#"
    exit 0
    --- stderr
    vramguard: shims in ~/my shims: llama-server, ollama, vllm
    vramguard: warning: ~/venv/vllm comes first on PATH, so scripts will run it unguarded
    vramguard: hint: end your profile with: export PATH='~/my shims':"$PATH"
    "#);
    symlink("/moved/vramguard", sandbox.path("my shims/lms")).unwrap();
    assert_snapshot!(sandbox.run("shims list --dir 'my shims'"), @"
    exit 0
    --- stdout
    llama-server  in effect, for ~/bin/llama-server
    llama-cli     no shim
    llama         no shim
    ollama        in effect, but the tool is not on PATH
    koboldcpp     no shim
    vllm          not in effect: ~/venv/vllm comes first on PATH
    lms           broken: ~/my shims/lms leads nowhere; run `vramguard shims install`
    ");
    sandbox.run("shims install --dir 'my shims' lms");
    assert!(sandbox.path("my shims/lms").exists());
}

#[test]
fn a_second_copy_knows_the_firsts_shims_and_its_own_name() {
    let (mut sandbox, _) = installed();
    sandbox.run("shims install --dir links");
    assert!(shell(sandbox.set("GUARD", BINARY), "sh", r#"mkdir new && cp "$GUARD" new/"#).status == Some(0));
    let said = |line: &str| shell(&sandbox, "sh", &format!("PATH=$HOME/links:$PATH; {line}")).stdout;
    assert_eq!(
        said("new/vramguard shims list --dir links llama-server"),
        "llama-server  in effect, for ~/bin/llama-server\n"
    );
    for folder in ["new", "bin"] {
        let unit = said(&format!("{folder}/vramguard systemd {TOO_LARGE}"));
        assert!(unit.contains(&format!("ExecStart=~/{folder}/vramguard ~/bin/{TOO_LARGE}\n")), "{unit}");
    }
}

#[test]
fn every_way_in_checks_once_and_runs_the_same_command() {
    let (sandbox, tool) = installed();
    sandbox.run("shims install --dir links");
    let direct = sandbox.run(TOO_LARGE);
    assert!(tool.runs()[0].contains("q8_0"), "{direct}");
    let profile = "shopt -s expand_aliases; eval \"$(vramguard init bash)\"\n";
    let ways = [
        format!("PATH=~/links:$PATH; {TOO_LARGE}"),
        format!("links/{TOO_LARGE}"),
        format!("PATH='{SHIPPED}':$PATH; {TOO_LARGE}"),
        format!("{profile}{TOO_LARGE}"),
        format!("{profile}PATH=~/links:'{SHIPPED}':~/links:$PATH; {TOO_LARGE}"),
        format!("{profile}PATH=~/links:'{SHIPPED}':$PATH; vramguard {TOO_LARGE}"),
    ];
    for script in &ways {
        assert_eq!(shell(&sandbox, "bash", script).to_string(), direct.to_string(), "{script}");
    }
    assert_eq!(tool.runs(), vec![tool.runs()[0].clone(); ways.len() + 1]);
}

#[test]
fn the_profile_keeps_the_users_own_alias_and_works_off_path() {
    let mut sandbox = Sandbox::new();
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    let binary = sandbox.path("it's $HOME `é`/vramguard");
    fs::create_dir(binary.parent().unwrap()).unwrap();
    assert!(sandbox.command("cp").arg(BINARY).arg(&binary).status().unwrap().success());
    let script = "shopt -s expand_aliases; alias ollama='echo mine'; eval \"$(\"$GUARD\" init bash)\"
                  ollama; llama-server -m absent.gguf";
    let run = shell(sandbox.set("GUARD", binary), "bash", script);
    assert_eq!((run.stdout.as_str(), tool.runs()), ("mine\n", vec!["-m absent.gguf".into()]));
    assert!(run.stderr.starts_with("vramguard: "), "{run}");
}

#[test]
fn one_script_is_shipped_for_each_tool() {
    assert_eq!(fs::read_dir(SHIPPED).unwrap().count(), TOOLS.len());
    let mut sandbox = Sandbox::new();
    sandbox.script("bin/vramguard", r#"printf '[%s]' "$@""#);
    for tool in TOOLS {
        let run = shell(sandbox.set("SHIM", Path::new(SHIPPED).join(tool.name)), "sh", r#""$SHIM" 'a b' ''"#);
        assert_eq!(run.stdout, format!("[{}][a b][]", tool.name));
    }
}

#[test]
fn a_misspelt_command_draws_a_hint() {
    let sandbox = Sandbox::new();
    let said = ["stats", "shim install", "llama_server -m m.gguf", "frobnicate"].map(|line| sandbox.run(line).stderr);
    assert_snapshot!(said.concat(), @"
    vramguard: stats: not found on PATH
    vramguard: hint: the nearest command is `vramguard status`
    vramguard: shim: not found on PATH
    vramguard: hint: the nearest command is `vramguard shims`
    vramguard: llama_server: not found on PATH
    vramguard: hint: the nearest command is `vramguard llama-server`
    vramguard: frobnicate: not found on PATH
    ");
}

#[test]
fn colour_follows_the_terminal_and_no_color() {
    let mut sandbox = crate::machine::quirky(&["4060"], "");
    let is_coloured = |sandbox: &Sandbox| {
        let pty = nix::pty::openpty(None, None).unwrap();
        assert!(sandbox.guard().arg("status").stdout(pty.slave.try_clone().unwrap()).status().unwrap().success());
        let mut first = [0];
        std::io::Read::read_exact(&mut fs::File::from(pty.master), &mut first).unwrap();
        first == *b"\x1b"
    };
    assert!(is_coloured(sandbox.set("TERM", "xterm")));
    assert!(!sandbox.run("status").stdout.contains('\x1b'));
    assert!(!is_coloured(sandbox.set("NO_COLOR", "1")));
}

#[test]
fn a_command_that_loads_no_model_is_silent_and_loads_no_driver() {
    let mut sandbox = crate::machine::quirky(&["4060"], "traced");
    let commands = ["llama-server --version", "ollama list", "koboldcpp --version", "lms ls", "vllm chat"];
    let tools = commands.map(|line| FakeTool::install(&mut sandbox, line.split(' ').next().unwrap()));
    sandbox.run("shims install --dir links");
    for line in commands {
        assert_eq!(shell(&sandbox, "sh", &format!("PATH=$HOME/links:$PATH; {line}")).to_string(), "exit 0\n", "{line}");
    }
    assert!(tools[0].runs().contains(&"chat".into()));
}
