//! `vramguard watch`, and watching during a launch.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};

use insta::assert_snapshot;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::machine::{add_process, quirky, with_tree};
use crate::support::Sandbox;
use crate::support::fake_tool::{FakeTool, wait_until};
use crate::support::gguf::Gguf;

/// vramguard in the background, until the test ends.
pub struct Running {
    child: Child,
    stderr: PathBuf,
}

impl Running {
    pub fn start(sandbox: &Sandbox, args: &str) -> Self {
        let stderr = tempfile::NamedTempFile::new_in(sandbox.path("tmp")).unwrap().keep().unwrap().1;
        let mut guard = sandbox.guard();
        guard.args(shlex::split(args).unwrap()).stdout(Stdio::null()).stderr(File::create(&stderr).unwrap());
        Self { child: guard.spawn().unwrap(), stderr }
    }

    pub fn said(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        wait_until(text, || self.said().contains(text));
    }

    pub fn end(&mut self) -> ExitStatus {
        wait_until("vramguard to end", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    pub fn stop(mut self) -> ExitStatus {
        kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM).unwrap();
        self.end()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Readings come fast, and count at once.
pub fn configure(sandbox: &Sandbox, rest: &str) {
    let config = format!("[watch]\ninterval = 0.05\nsustain = 0\ncsv = '~/vram.csv'\n{rest}\n");
    sandbox.write(".config/vramguard/config.toml", config);
}

fn wait_for_readings(sandbox: &Sandbox) {
    let rows = || fs::read_to_string(sandbox.path("vram.csv")).unwrap_or_default().lines().count();
    let before = rows();
    wait_until("more readings", || rows() > before + 6);
}

/// A server that takes 6000 MiB of the first card, where `SERVER` plans for about 7500.
pub fn server(sandbox: &mut Sandbox) -> FakeTool {
    let tool = FakeTool::install(sandbox, "llama-server");
    tool.steps("vram 6000; ready; linger");
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    tool
}

pub const SERVER: &str = "--watch llama-server -m m.gguf -c 16384 -ngl 99";

fn without_times(csv: &str) -> String {
    csv.lines().map(|line| format!("{}\n", line.split_once("Z,").map_or(line, |(_, rest)| rest))).collect()
}

#[test]
fn a_pipe_gets_csv_in_which_a_name_stays_text() {
    let mut sandbox = quirky(&["4060", "3090"], "");
    add_process(&sandbox, 60, 1, "=SUM(1,\"2\")\x1b");
    sandbox.hold(60, 0, 4000);
    assert_snapshot!(without_times(&sandbox.run("watch --count 1").stdout), @r#"
    time,id,name,total_bytes,used_bytes,free_bytes,used_percent,top_holder,top_holder_bytes
    GPU-51000000-0000-0000-0000-000000000000,RTX 4060,8585740288,4462739456,4123000832,52,"'=SUM(1,""2"")\u{1b}",4194304000
    GPU-51000001-0000-0000-0000-000000000000,RTX 3090,25769803776,335544320,25434259456,1,,
    "#);
}

#[test]
fn a_csv_file_is_continued_under_one_header() {
    let sandbox = quirky(&["4060"], "");
    for _ in 0..2 {
        assert_eq!(sandbox.run("watch --count 2 --interval 0 --csv 'é b.csv'").to_string(), "exit 0\n");
    }
    let csv = fs::read_to_string(sandbox.path("é b.csv")).unwrap();
    assert_eq!((csv.matches("time,").count(), csv.matches("RTX 4060").count()), (1, 4));
}

#[test]
fn it_ends_quietly_when_its_reader_does() {
    let sandbox = quirky(&["4060"], "");
    let mut watch = sandbox.guard().args(["watch", "--interval", "0"]).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(watch.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert!(watch.wait().unwrap().success());
}

#[test]
fn what_cannot_be_watched_is_said_at_once() {
    assert_snapshot!(with_tree(Sandbox::new()).run("watch"), @"
    exit 1
    --- stderr
    vramguard: there is no GPU to watch
    ");
    assert_snapshot!(quirky(&["4060"], "").run("watch --csv missing/vram.csv"), @"
    exit 1
    --- stderr
    vramguard: missing/vram.csv: No such file or directory (os error 2)
    ");
    assert_snapshot!(quirky(&["4060"], "").run("watch --alert-above 0.9"), @"
    exit 2
    --- stderr
    vramguard: error: invalid value '0.9' for '--alert-above <PERCENT>': `0.9` is not a percentage above 1 and up to 100, such as 90

    For more information, try '--help'.
    ");
}

#[test]
fn a_full_card_its_recovery_and_its_loss_are_each_told_once() {
    let mut sandbox = quirky(&["4060"], "");
    configure(&sandbox, "");
    add_process(&sandbox, 60, 1, "chrome");
    sandbox.hold(60, 0, 7400);
    let watch = Running::start(&sandbox, "watch");
    wait_for_readings(&sandbox);
    sandbox.release();
    wait_for_readings(&sandbox);
    sandbox.write("lost", "");
    watch.wait_for("no longer");
    fs::remove_file(sandbox.path("lost")).unwrap();
    wait_for_readings(&sandbox);
    assert_snapshot!(watch.said(), @"
    vramguard: RTX 4060 is 94% full, with 532 MiB free; chrome (pid 60) holds 7.2 GiB
    vramguard: RTX 4060 is back to 3% full, with 7.7 GiB free
    vramguard: the GPUs can no longer be read: cannot read NVIDIA GPU 0: device fell off the bus or has otherwise become inacessible
    ");
}

#[test]
fn a_watched_plan_stays_below_the_threshold() {
    let mut sandbox = quirky(&["3060"], "");
    server(&mut sandbox);
    configure(&sandbox, "enabled = true\nrestart-above = 70");
    let verdict = sandbox.run("check --format json llama-server -m m.gguf -c 65536 -ngl 99").json();
    let used_mib = (verdict["planned"]["gpus"][0]["need_bytes"].as_u64().unwrap() >> 20) + 256;
    assert!((12288 * 65 / 100..=12288 * 70 / 100).contains(&used_mib), "{used_mib}");
}

#[test]
fn above_one_threshold_the_server_restarts_with_half_the_context() {
    let mut sandbox = quirky(&["3090"], "");
    let tool = server(&mut sandbox);
    tool.steps("vram 9000; ready; linger | vram 6000; ready; linger");
    configure(&sandbox, "restart-above = 85\ncommand = 'echo $ALERT_EVENT >> events'");
    let guard = Running::start(&sandbox, &SERVER.replace("16384", "32768"));
    tool.wait_for("ready", 1);
    sandbox.hold(60, 0, 12000);
    tool.wait_for("ready", 2);
    wait_for_readings(&sandbox);
    assert_eq!(tool.runs(), ["-m m.gguf -c 32768 -ngl 99", "-m m.gguf -c 16384 -ngl 99"], "{}", guard.said());
    wait_until("the alert", || fs::read_to_string(sandbox.path("events")).is_ok_and(|events| events == "restarted\n"));
    guard.stop();
}

#[test]
fn above_another_it_stops_but_not_for_a_card_that_it_does_not_use() {
    let mut sandbox = quirky(&["3090", "4060"], "");
    let tool = server(&mut sandbox);
    sandbox.set("CUDA_VISIBLE_DEVICES", "0").hold(60, 1, 7900);
    configure(&sandbox, "alert-above = 100\nstop-above = 95\ncommand = 'echo $ALERT_EVENT: $ALERT_MESSAGE >> events'");
    let mut guard = Running::start(&sandbox, SERVER);
    tool.wait_for("ready", 1);
    wait_for_readings(&sandbox);
    sandbox.hold(61, 0, 17500);
    assert!(!guard.end().success());
    assert_snapshot!(fs::read_to_string(sandbox.path("events")).unwrap(), @"stopped: stopping llama-server: RTX 3090 is 98% full, with 468 MiB free");
    assert_eq!(tool.runs().len(), 1);
}

#[test]
fn a_servers_planned_use_raises_no_alarm_in_either_watcher() {
    let mut sandbox = quirky(&["4060"], "");
    let tool = server(&mut sandbox);
    tool.steps("vram 7100; ready; linger");
    let guard = Running::start(&sandbox, &SERVER.replace("--watch", "--margin 1.15"));
    tool.wait_for("ready", 1);
    let run = sandbox.run("watch --count 1 --sustain 0 --alert-above 85");
    assert!(run.stdout.contains(",91,") && run.stderr.is_empty(), "{run}");
    guard.stop();

    configure(&sandbox, "alert-above = 85");
    let guard = Running::start(&sandbox, &format!("--force {SERVER}"));
    tool.wait_for("ready", 2);
    wait_for_readings(&sandbox);
    assert!(!guard.said().contains("% full"), "{}", guard.said());
    guard.stop();
}

#[test]
fn a_driver_that_hangs_later_holds_up_no_signal() {
    let mut sandbox = quirky(&["3090"], "");
    let tool = server(&mut sandbox);
    tool.steps("catch; ready; signals 1; exit 7");
    configure(&sandbox, "");
    let guard = Running::start(&sandbox, SERVER);
    tool.wait_for("ready", 1);
    wait_for_readings(&sandbox);
    sandbox.write("stuck", "");
    guard.wait_for("did not answer");
    assert_eq!(guard.stop().code(), Some(7));
}
