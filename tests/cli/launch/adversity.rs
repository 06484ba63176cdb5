//! Whatever is wrong around the guard, the launch still happens.

use std::fs;
use std::process::Stdio;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use super::GUARDS;
use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::process::*;

const TYPED: &str = "-m m.gguf -c 32768 -ngl 99";
const FOLDERS: [&str; 4] = ["XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "TMPDIR"];

fn too_large() -> (Sandbox, FakeTool) {
    llama_on("4060", "exit 7")
}

/// Launches in both modes, each behind `front`. Returns their stderr.
#[track_caller]
fn launch(sandbox: &Sandbox, front: &str) -> [String; 2] {
    GUARDS.map(|guard| {
        let run = Running::start(sandbox, &format!("{front} {guard} llama-server {TYPED}")).finish(sandbox);
        assert_eq!(run.status, Some(7), "{run}");
        run.stderr
    })
}

#[track_caller]
fn assert_fitted(tool: &FakeTool) {
    assert!(!tool.runs().is_empty() && tool.runs().iter().all(|run| run != TYPED), "{:?}", tool.runs());
}

#[test]
fn with_a_file_in_place_of_a_folder() {
    for variable in FOLDERS {
        let (mut sandbox, tool) = too_large();
        let file = sandbox.write("file", "");
        launch(sandbox.set(variable, file), "");
        assert_fitted(&tool);
    }
}

#[test]
fn with_read_only_or_full_folders() {
    let Some(unshare) = unshare("--mount") else { return };
    for mount in
        ["mount -t tmpfs -o ro none disk", "mount -t tmpfs -o size=4k none disk && head -c 4096 m.gguf >disk/f"]
    {
        let (mut sandbox, tool) = too_large();
        let disk = sandbox.path("disk");
        fs::create_dir(&disk).unwrap();
        FOLDERS.iter().for_each(|variable| _ = sandbox.set(variable, &disk));
        launch(&sandbox, &format!("{unshare} sh -c '{mount} && exec \"$@\"' sh"));
        assert_fitted(&tool);
    }
}

#[test]
fn with_no_home() {
    let (mut sandbox, tool) = too_large();
    launch(sandbox.unset("HOME"), "");
    assert_fitted(&tool);
}

#[test]
fn with_corrupt_state_and_cache_files() {
    let (sandbox, tool) = too_large();
    sandbox.write(".local/state/vramguard/learned/llama-server-m.gguf-4912915776.json", "");
    sandbox.run(&format!("--mode supervise llama-server {TYPED}"));
    let folders = [".cache/vramguard", ".local/state/vramguard/learned", "run/vramguard"];
    let files = folders.map(|folder| fs::read_dir(sandbox.path(folder)).unwrap().next().unwrap().unwrap().path());
    let absurd = br#"{"version": 1, "shortfall": {"GPU-51000000-0000-0000-0000-000000000000": 18446744073709551615}}"#;
    for damage in [&b""[..], b"{\"version\": 1, \"pid\"", b"\xff\xfe\0\0", b"{\"version\": 2}", absurd] {
        files.iter().for_each(|file| fs::write(file, damage).unwrap());
        launch(&sandbox, "");
    }
    for file in &files {
        fs::remove_file(file).unwrap();
        mkfifo(file, Mode::S_IRWXU).unwrap();
    }
    launch(&sandbox, "");
    assert_fitted(&tool);
}

#[test]
fn with_stderr_closed_or_unread() {
    let (sandbox, tool) = too_large();
    launch(&sandbox, "sh -c 'exec \"$@\" <&- >&- 2>&-' sh");
    for guard in GUARDS {
        let mut launch = command(&sandbox, &format!("{guard} llama-server {TYPED}"));
        let (_, unread) = std::io::pipe().unwrap();
        assert_eq!(launch.stderr(Stdio::from(unread)).status().unwrap().code(), Some(7));
    }
    assert_fitted(&tool);
}

#[test]
fn with_a_tool_whose_help_hangs() {
    let (sandbox, tool) = too_large();
    fs::remove_file(sandbox.path("fake/help")).unwrap();
    mkfifo(&sandbox.path("fake/help"), Mode::S_IRWXU).unwrap();
    for said in launch(&sandbox, "") {
        assert!(said.contains("as typed, unchecked") && said.contains("--help` did not finish"), "{said}");
    }
    assert_eq!((tool.runs(), survivors(&sandbox)), (vec![TYPED.to_owned(); 2], vec![]));
}

/// The simulated driver reads `file`, which nobody writes.
fn with_a_driver_stuck_on(file: &str) {
    let (sandbox, tool) = too_large();
    let _ = fs::remove_file(sandbox.path(file));
    mkfifo(&sandbox.path(file), Mode::S_IRWXU).unwrap();
    for said in launch(&sandbox, "") {
        assert!(said.contains("as typed, unchecked: the GPU driver did not answer"), "{said}");
    }
    assert_eq!(tool.runs(), [TYPED; 2]);
}

#[test]
fn with_a_driver_that_hangs_when_asked() {
    with_a_driver_stuck_on("sim/proc.1");
}

#[test]
fn with_a_driver_that_hangs_when_loaded() {
    with_a_driver_stuck_on("sim/gpus");
}

#[test]
fn every_other_command_ends_too_when_the_driver_hangs_when_loaded() {
    let (sandbox, _tool) = too_large();
    fs::remove_file(sandbox.path("sim/gpus")).unwrap();
    mkfifo(&sandbox.path("sim/gpus"), Mode::S_IRWXU).unwrap();
    let [check, dry_run, unit] = ["check", "--dry-run", "systemd"].map(|own| format!("{own} llama-server {TYPED}"));
    let lines = [&check, &dry_run, &unit, "status", "watch"];
    let start = |line| Running::logged(&sandbox, command(&sandbox, &format!("vramguard {line}")).stdout(Stdio::null()));
    let running = lines.map(start);
    assert_eq!(running.map(|mut each| each.wait().code()), [4, 0, 0, 4, 1].map(Some));
}
