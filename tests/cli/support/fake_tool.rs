//! A stand-in for a server, which records how it was run and then follows a script.
//!
//! | Step | Does |
//! |---|---|
//! | `print TEXT`, `error TEXT` | A line on stdout, on stderr |
//! | `fragment TEXT`, `flood KIB` | Text, or binary, on stderr with no newline |
//! | `cat` | Copies stdin to stdout |
//! | `exit N`, `raise N` | Ends with a status, by a signal |
//! | `sleep MS`, `await FILE`, `linger` | Waits a while, for a file, for two minutes |
//! | `catch`, `signals N` | Records signals instead of dying; waits for the Nth |
//! | `ready` | Records `ready` |
//! | `worker [stubborn] [detached]` | Forks one that lingers; it may outlive SIGTERM, or leave the session |
//! | `vram MIB` | Allocates on the first simulated card, or dies as llama-server does |
//! | `model MIB` | The same for these weights, and the cache that its flags ask for. It dies only once `fake/may-fail` exists |
//! | `terminal` | Records how many streams are `terminals`, and stderr's `columns` |
//! | `serve`, `unserve` | Opens, closes its `--port`. It records `asked`, and answers 200, or 503 while the file `loading` exists |
//! | `shell LINE` | Runs a shell line |
//! | `setsid` | Leaves the process group |

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Sandbox, compile_c};

pub struct FakeTool {
    pub path: PathBuf,
    folder: PathBuf,
}

impl FakeTool {
    /// As `bin/NAME`. Until it is given steps, it exits 0 in silence. Tools in one sandbox share steps and records.
    pub fn install(sandbox: &mut Sandbox, name: &str) -> Self {
        let tool = Self { path: sandbox.path("bin").join(name), folder: sandbox.path("fake") };
        // A link to a program of another name would pass for a version manager's.
        symlink(
            compile_c("tests/cli/support/fake_tool.c", &["-ldl", "-pthread", &format!("-DNAME={name}")]),
            &tool.path,
        )
        .unwrap();
        sandbox.write("fake/steps", "");
        let home = sandbox.path("");
        sandbox.set("FAKE_HOME", home);
        if name == "llama-server" {
            tool.llama_build(7880);
        }
        tool
    }

    /// Answers `--help` as this build of llama-server does.
    pub fn llama_build(&self, build: u32) -> &Self {
        let fixture = format!("tests/fixtures/llama-server/help-{build}.txt");
        let _ = fs::remove_file(self.folder.join("help"));
        symlink(Path::new(env!("CARGO_MANIFEST_DIR")).join(fixture), self.folder.join("help")).unwrap();
        self
    }

    /// Steps end in `;`. A `|` starts those of the next run, and the last ones serve every later run.
    pub fn steps(&self, script: &str) -> &Self {
        fs::write(self.folder.join("steps"), script).unwrap();
        self
    }

    /// Each run's arguments, joined by spaces. `--help` is no run.
    pub fn runs(&self) -> Vec<String> {
        let line = |run| self.argv(run)[1..].join(" ".as_ref()).to_string_lossy().into_owned();
        (0..self.events("start").len()).map(line).collect()
    }

    pub fn argv(&self, run: usize) -> Vec<OsString> {
        self.words(&format!("{run}.args"))
    }

    pub fn env(&self, run: usize) -> BTreeMap<String, String> {
        let pair = |word: OsString| word.to_string_lossy().split_once('=').map(|(k, v)| (k.into(), v.into()));
        self.words(&format!("{run}.env")).into_iter().filter_map(pair).collect()
    }

    /// The numbers recorded so far: pids for `start`, `ready` and `worker`; signals for `signal` and `worker-signal`.
    pub fn events(&self, kind: &str) -> Vec<i32> {
        let log = fs::read_to_string(self.folder.join("events")).unwrap_or_default();
        log.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix(' ')?.parse().ok()).collect()
    }

    /// Waits for the `count`th event of a kind, and returns its number.
    pub fn wait_for(&self, kind: &str, count: usize) -> i32 {
        wait_until(&format!("{kind} {count}"), || self.events(kind).len() >= count);
        self.events(kind)[count - 1]
    }

    fn words(&self, file: &str) -> Vec<OsString> {
        let bytes = fs::read(self.folder.join(file)).unwrap();
        bytes.split_inclusive(|&byte| byte == 0).map(|word| OsString::from_vec(word[..word.len() - 1].into())).collect()
    }
}

/// Patient enough for a loaded machine.
#[track_caller]
pub fn wait_until(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
