//! Watching goes on through trouble with its file, and tells each thing once.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal::SIGTERM;

use crate::machine::quirky;
use crate::support::Sandbox;
use crate::support::fake_tool::wait_until;
use crate::support::process::send;
use crate::watch::{Running, SERVER, configure, server};

const LOG_EVENTS: &str = "command = 'echo $ALERT_EVENT >> events'";

fn read(sandbox: &Sandbox, name: &str) -> String {
    fs::read_to_string(sandbox.path(name)).unwrap_or_default()
}

fn wait_for_header_and_rows(sandbox: &Sandbox) {
    wait_until("rows", || read(sandbox, "vram.csv").lines().count() > 2);
    assert!(read(sandbox, "vram.csv").starts_with("time,id,"));
}

#[test]
fn a_full_disk_costs_readings_but_no_alarm() {
    let mut sandbox = quirky(&["4060"], "");
    configure(&sandbox, "");
    symlink("/dev/full", sandbox.path("vram.csv")).unwrap();
    let watch = Running::start(&sandbox, "watch");
    watch.wait_for("No space left on device (os error 28); still watching");
    sandbox.hold(60, 0, 7400);
    watch.wait_for("94% full");
    fs::remove_file(sandbox.path("vram.csv")).unwrap();
    watch.wait_for("vram.csv again");
    wait_for_header_and_rows(&sandbox);
    assert_eq!(watch.said().lines().count(), 3, "{}", watch.said());
}

#[test]
fn a_row_that_does_not_fit_is_dropped_whole() {
    let sandbox = quirky(&["4060"], "");
    for destination in ["--csv named.csv", "> redirected.csv"] {
        let line = format!("trap '' XFSZ; ulimit -f 1; exec \"$0\" watch --interval 0 --count 12 {destination}");
        let output = sandbox.command("sh").args(["-c", &line, env!("CARGO_BIN_EXE_vramguard")]).output().unwrap();
        let (run, csv) = (sandbox.finish(output), read(&sandbox, destination.split(' ').next_back().unwrap()));
        assert!(run.status == Some(1) && run.stderr.contains("still watching"), "{run}");
        assert!(csv.ends_with('\n') && csv.lines().all(|row| row.split(',').count() == 9), "{csv}");
    }
}

#[test]
fn a_torn_row_is_closed_before_the_next() {
    let sandbox = quirky(&["4060"], "");
    for (torn, closed) in [("2026,GPU-1,RT", "2026,GPU-1,RT"), ("2026,\"a, b", "2026,\"a, b\"")] {
        sandbox.write("vram.csv", format!("time,id\n{torn}"));
        sandbox.run("watch --count 1 --csv vram.csv");
        let csv = read(&sandbox, "vram.csv");
        assert_eq!((csv.lines().nth(1), csv.lines().count()), (Some(closed), 3), "{csv}");
    }
}

#[test]
fn a_rotated_or_emptied_file_starts_again() {
    let sandbox = quirky(&["4060"], "");
    configure(&sandbox, "");
    let _watch = Running::start(&sandbox, "watch");
    wait_for_header_and_rows(&sandbox);
    fs::rename(sandbox.path("vram.csv"), sandbox.path("vram.csv.1")).unwrap();
    wait_for_header_and_rows(&sandbox);
    sandbox.write("vram.csv", "");
    wait_for_header_and_rows(&sandbox);
}

#[test]
fn a_clean_end_is_no_death() {
    let mut sandbox = quirky(&["3090"], "");
    let tool = server(&mut sandbox);
    tool.steps("exit 0 | exit 143 | ready; linger | exit 3");
    configure(&sandbox, LOG_EVENTS);
    assert_eq!([(); 2].map(|()| sandbox.run(SERVER).status), [Some(0), Some(143)]);
    let mut guard = Running::start(&sandbox, SERVER);
    send(tool.wait_for("ready", 1), SIGTERM);
    guard.end();
    assert_eq!(read(&sandbox, "events"), "");
    sandbox.run(SERVER);
    assert_eq!(read(&sandbox, "events"), "died\n");
}

#[test]
fn three_watched_servers_send_each_alert_once_and_another_channel_gets_its_own() {
    let mut sandbox = quirky(&["h100"], "");
    let tool = server(&mut sandbox);
    configure(&sandbox, LOG_EVENTS);
    sandbox.write("other.toml", "[watch]\ninterval = 0.05\nsustain = 0\ncommand = 'echo $ALERT_EVENT >> other'");
    let start = |count| (Running::start(&sandbox, SERVER), tool.wait_for("ready", count)).0;
    let mut watchers = Vec::from([1, 2, 3].map(start));
    watchers.push(Running::start(&sandbox, "--config other.toml watch"));
    sandbox.hold(60, 0, 60_000);
    watchers.iter().for_each(|watcher| watcher.wait_for("% full"));
    // Whichever of them told of the start, the end is told.
    watchers.remove(0).stop();
    sandbox.release();
    watchers.iter().for_each(|watcher| watcher.wait_for("is back to"));
    wait_until("the other channel", || read(&sandbox, "other") == "high\nrecovered\n");
    watchers.into_iter().for_each(|watcher| _ = watcher.stop());
    assert_eq!(read(&sandbox, "events"), "high\nrecovered\n");
}
