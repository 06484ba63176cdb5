//! Launches that overlap, and `--wait`.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::path::PathBuf;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use serde_json::Value;

use crate::support::Sandbox;
use crate::support::fake_tool::{FakeTool, wait_until};
use crate::support::gguf::Gguf;
use crate::support::process::*;
use crate::support::server::{Reply, Server};

const MIB: u64 = 1 << 20;
/// Of an idle 3090.
const ALL_FREE: u64 = 24_256;

/// A 3090, and a tool whose health endpoint says "loading" until it is told otherwise.
struct Card {
    sandbox: Sandbox,
    tool: FakeTool,
    port: Port,
}

impl Card {
    fn new(steps: &str) -> Self {
        let (mut sandbox, tool) = llama_on("3090", &format!("serve; {steps}"));
        sandbox.unset("LLAMA_ARG_HOST");
        sandbox.write("loading", "");
        Self { sandbox, tool, port: Port::reserve() }
    }

    fn finish_loading(&self) {
        fs::remove_file(self.sandbox.path("loading")).unwrap();
    }

    fn serve(&self) -> String {
        format!("llama-server -m m.gguf -c 32768 -ngl 99 --port {}", self.port.number)
    }

    fn start(&self, options: &str) -> Running {
        let before = self.tool.events("ready").len();
        let launch = Running::start(&self.sandbox, &format!("vramguard {options} {}", self.serve()));
        self.tool.wait_for("ready", before + 1);
        launch
    }

    fn asked(&self) -> Value {
        self.sandbox.run(&format!("check --format json {}", self.serve())).json()["asked"]["gpus"][0].clone()
    }

    /// In MiB, as the next launch would see it.
    fn free(&self) -> u64 {
        self.asked()["free_bytes"].as_u64().unwrap().div_ceil(MIB)
    }

    /// The MiB that one server really takes.
    fn itemised(&self) -> u64 {
        let gpu = self.asked();
        let parts = ["weights", "kv", "compute", "runtime"].map(|part| gpu[format!("{part}_bytes")].as_u64().unwrap());
        parts.iter().sum::<u64>() / MIB
    }

    /// In MiB, the scratch that the one server has recorded.
    fn late(&self) -> u64 {
        let record: Value = serde_json::from_slice(&fs::read(self.record()).unwrap()).unwrap();
        record["claim"]["parts"][0]["late"].as_u64().unwrap() / MIB
    }

    fn record(&self) -> PathBuf {
        fs::read_dir(self.sandbox.path("run/vramguard")).unwrap().next().unwrap().unwrap().path()
    }
}

#[test]
fn a_launch_claims_its_need_until_it_is_ready_and_then_its_scratch() {
    for mode in ["--mode exec", "--mode supervise"] {
        let card = Card::new("ready; linger");
        let _loading = card.start(mode);
        assert_eq!(card.free(), ALL_FREE - card.itemised());
        card.finish_loading();
        assert!((1..100).contains(&card.late()));
        assert_eq!(card.free(), ALL_FREE - card.late());
        card.sandbox.write("loading", "");
        assert_eq!(card.free(), ALL_FREE - card.late(), "a load that has ended stays so");
    }
}

#[test]
fn a_ready_servers_claim_shrinks_as_its_scratch_grows_and_ends_with_it() {
    for holders_are_known in [true, false] {
        let mut card = Card::new("ready; linger");
        let (server, whole) = (card.start(""), card.itemised());
        let holder = if holders_are_known { server.pid() } else { i32::MAX }.cast_unsigned();
        card.finish_loading();
        for (held, set_aside) in [(whole - 500, card.late()), (whole - 10, 10), (whole + 10, 0)] {
            card.sandbox.release();
            card.sandbox.hold(holder, 0, held);
            assert_eq!(card.free(), ALL_FREE - held - set_aside);
        }
        card.sandbox.release();
        drop(server);
        assert_eq!(card.free(), ALL_FREE);
    }
}

#[test]
fn a_server_that_sleeps_keeps_room_to_wake() {
    for (seconds, sleeps) in [(60, true), (-1, false)] {
        let card = Card::new("ready; linger");
        let _asleep =
            Running::start(&card.sandbox, &format!("vramguard {} --sleep-idle-seconds {seconds}", card.serve()));
        card.tool.wait_for("ready", 1);
        card.finish_loading();
        assert_eq!(card.free() == ALL_FREE - card.itemised(), sleeps);
    }
}

#[test]
fn what_a_loading_server_has_taken_is_not_counted_twice() {
    for mode in ["--mode exec", "--mode supervise"] {
        let mut card = Card::new("vram 4000; ready; linger");
        let _loading = card.start(mode);
        card.sandbox.hold(1, 0, 1000);
        assert_eq!(card.free(), ALL_FREE - card.itemised() - 1000);
    }
}

#[test]
fn nor_is_it_where_the_driver_names_no_process_that_we_can_see() {
    let mut card = Card::new("ready; linger");
    let _loading = card.start("");
    card.sandbox.hold(i32::MAX.cast_unsigned(), 0, 4000);
    assert_eq!(card.free(), ALL_FREE - card.itemised());
}

#[test]
fn a_dead_processs_claim_is_void_and_cleared_away() {
    let card = Card::new("ready; linger");
    let loading = card.start("");
    let record = card.record();
    loading.signal(SIGKILL);
    wait_until("a zombie", || is_gone(loading.pid()));
    assert_eq!((card.free(), record.exists()), (ALL_FREE, false));
}

#[test]
fn a_load_is_over_when_its_time_is_up_and_a_claim_void_when_its_pid_is_anothers() {
    for (field, value) in [("/claim/until_uptime", 1), ("/started", 1), ("/scope/boot", 1), ("/version", 2)] {
        let card = Card::new("ready; linger");
        let _loading = card.start("");
        let mut record: Value = serde_json::from_slice(&fs::read(card.record()).unwrap()).unwrap();
        *record.pointer_mut(field).unwrap() = if field == "/scope/boot" { "earlier".into() } else { value.into() };
        fs::write(card.record(), record.to_string()).unwrap();
        let scratch = if field == "/claim/until_uptime" { card.late() } else { 0 };
        assert_eq!(card.free(), ALL_FREE - scratch, "{field}");
    }
}

#[test]
fn a_step_of_the_clock_does_not_end_a_load() {
    let card = Card::new("ready; linger");
    let _loading = card.start("");
    let mut record: Value = serde_json::from_slice(&fs::read(card.record()).unwrap()).unwrap();
    record["claim"]["until"] = 1.into();
    fs::write(card.record(), record.to_string()).unwrap();
    assert_eq!(card.free(), ALL_FREE - card.itemised());
}

#[test]
fn another_programs_200_does_not_end_a_load() {
    let (mut card, stranger) = (Card::new(""), Server::start(|_| Reply::new(200, "")));
    card.port.number = stranger.port();
    card.tool.steps("ready; linger");
    let _loading = card.start("");
    assert_eq!(card.free(), ALL_FREE - card.itemised());
}

#[test]
fn a_server_that_is_shutting_down_claims_nothing() {
    for mode in ["--mode exec", "--mode supervise"] {
        let card = Card::new("catch; ready; signals 1; unserve; ready; linger");
        let server = card.start(mode);
        assert_eq!(card.free(), ALL_FREE - card.itemised());
        server.signal(SIGTERM);
        card.tool.wait_for("ready", 2);
        assert_eq!(card.free(), ALL_FREE, "{mode}");
    }
}

#[test]
fn a_server_from_before_the_login_is_seen_after_it() {
    let card = Card::new("ready; linger");
    let _loading = card.start("");
    // Where it goes with no runtime folder. Without the variable, a test could write to the real /run/user.
    let at_boot = card.sandbox.path(format!("tmp/vramguard-{}", nix::unistd::geteuid()));
    fs::rename(card.sandbox.path("run/vramguard"), at_boot).unwrap();
    assert_eq!(card.free(), ALL_FREE - card.itemised());
    assert_eq!(card.sandbox.run("status --format json").json()["servers"][0]["model"], "m.gguf");
}

#[test]
fn a_container_that_shares_the_folder_leaves_the_hosts_records() {
    let Some(unshare) = unshare("--pid --fork --mount-proc") else { return };
    let card = Card::new("ready; linger");
    let _loading = card.start("");
    assert!(command(&card.sandbox, &format!("{unshare} vramguard status")).output().unwrap().status.success());
    assert_eq!(card.free(), ALL_FREE - card.itemised());
}

#[test]
fn a_version_1_record_still_opens() {
    let card = Card::new("");
    let owner = Running::start(&card.sandbox, "sleep 100");
    let started = vramguard::internals::Process::find(owner.child.id()).unwrap().started;
    let mut record: Value = serde_json::from_str(include_str!("../fixtures/state/server-v1.json")).unwrap();
    (record["pid"], record["started"]) = (owner.pid().into(), started.into());
    record["claim"]["until"] = 1.into();
    card.sandbox.write("run/vramguard/1-1.json", record.to_string());
    assert_eq!(card.free(), ALL_FREE - card.late(), "its load is long over");
    let shown = &card.sandbox.run("status --format json").json()["servers"][0];
    assert_eq!(
        ["tool", "model", "changes"].map(|field| &shown[field]),
        ["tool", "model", "changes"].map(|field| &record[field])
    );
    record["claim"]["until"] = u64::MAX.into();
    fs::write(card.record(), record.to_string()).unwrap();
    assert_eq!(card.free(), ALL_FREE - record["claim"]["parts"][0]["bytes"].as_u64().unwrap() / MIB);
}

#[test]
fn checks_dry_runs_and_refusals_claim_nothing() {
    let card = Card::new("");
    for options in ["check", "--dry-run", "--keep all --reserve 20G"] {
        card.sandbox.run(&format!("{options} {}", card.serve()));
    }
    assert!(!card.sandbox.path("run/vramguard").exists());
}

#[test]
fn a_record_holds_no_secret() {
    let card = Card::new("ready; linger");
    let line = format!("vramguard --reserve 16G {} --api-key hunter2", card.serve());
    let _loading = Running::start(&card.sandbox, &line);
    card.tool.wait_for("ready", 1);
    let record = fs::read_to_string(card.record()).unwrap();
    assert!(record.contains("q8_0") && !record.contains("hunter2"), "{record}");
}

#[test]
fn a_lock_that_is_never_let_go_blocks_nobody() {
    let card = Card::new("ready; linger");
    fs::create_dir(card.sandbox.path("run/vramguard")).unwrap();
    let folder = File::open(card.sandbox.path("run/vramguard")).unwrap();
    folder.lock().unwrap();
    let _loading = card.start("");
    assert_eq!(card.free(), ALL_FREE - card.itemised());
}

#[test]
fn launches_at_the_same_instant_get_what_they_would_in_turn() {
    let sorted = |mut runs: Vec<String>| {
        runs.sort();
        runs
    };
    let card = Card::new("ready; linger");
    drop([(); 3].map(|()| card.start("")));
    let in_turn = sorted(card.tool.runs());
    assert_eq!(in_turn.iter().filter(|run| card.serve().ends_with(*run)).count(), 2, "{in_turn:#?}");
    for round in 1..=5 {
        let _launches = [(); 3].map(|()| Running::start(&card.sandbox, &format!("vramguard {}", card.serve())));
        card.tool.wait_for("ready", 3 * round + 3);
        assert_eq!(sorted(card.tool.runs().split_off(3 * round)), in_turn);
    }
}

#[test]
fn the_tools_own_fitter_is_not_trusted_with_a_claim_that_it_cannot_see() {
    let card = Card::new("ready; linger");
    Gguf::llama_70b().write(card.sandbox.path("big.gguf"));
    let big = format!("llama-server -m big.gguf -c 8192 --port {}", card.port.number);
    let planned = || card.sandbox.run(&format!("check --format json {big}")).json()["planned"].clone();
    assert!(planned()["gpu_layers"].is_null());
    let loading = card.start("");
    assert!(planned()["gpu_layers"].is_u64());
    drop(loading);

    // The fitter fills the card up to its margin, which is further than the ladder would.
    let _fitting = Running::start(&card.sandbox, &format!("vramguard {big}"));
    card.tool.wait_for("ready", 2);
    assert_eq!(card.free().next_multiple_of(8), 1024 + 8);
}

#[test]
fn wait_lets_the_command_run_as_typed_once_there_is_room() {
    let mut card = Card::new("");
    card.sandbox.hold(1, 0, 18_000);
    let mut waiting = Running::start(&card.sandbox, &format!("vramguard --wait 600 {}", card.serve()));
    waiting.wait_for_line(" of RTX 3090 to come free; ");
    assert!(card.tool.runs().is_empty());
    card.sandbox.release();
    assert!(waiting.wait().success());
    assert_eq!(format!("llama-server {}", card.tool.runs()[0]), card.serve());
}

#[test]
fn wait_ends_with_the_changes_that_it_could_not_spare() {
    let mut card = Card::new("");
    card.sandbox.hold(1, 0, 16_000);
    let run = card.sandbox.run(&format!("--wait 1 {}", card.serve()));
    assert!(run.stderr.contains("gave up waiting after 1 s") && card.tool.runs()[0].contains("q8_0"), "{run}");
}

#[test]
fn a_check_that_fails_during_the_wait_starts_nothing() {
    let mut card = Card::new("");
    card.sandbox.hold(1, 0, 18_000);
    let mut waiting = Running::start(&card.sandbox, &format!("vramguard --wait 600 {}", card.serve()));
    waiting.wait_for_line(" to come free; ");
    let (model, away) = (card.sandbox.path("m.gguf"), card.sandbox.path("away"));
    fs::rename(&model, &away).unwrap();
    waiting.wait_for_line("cannot check again, so the last reading stands");
    assert!(card.tool.runs().is_empty());
    fs::rename(away, model).unwrap();
    card.sandbox.release();
    assert!(waiting.wait().success());
    assert_eq!(format!("llama-server {}", card.tool.runs()[0]), card.serve());
}

#[test]
fn wait_does_not_wait_for_an_idle_card_to_grow() {
    let (sandbox, _tool) = llama_on("4060", "");
    let run = Running::start(&sandbox, "vramguard --wait 600 llama-server -m m.gguf -c 32768").finish(&sandbox);
    assert!(run.status == Some(0) && run.stderr.starts_with("vramguard: not waiting"), "{run}");
}
