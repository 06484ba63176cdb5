//! A throwaway home, working directory and set of simulated cards.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

/// Total, reserved and context MiB, compute capability, multiprocessors, name: as in `tests/lab/simgpu.py`.
const CARDS: [(&str, &str); 6] = [
    ("1080", "8192 96 128 61 20 NVIDIA GeForce GTX 1080"),
    ("4060", "8188 256 128 89 24 NVIDIA GeForce RTX 4060"),
    ("3060", "12288 256 128 86 28 NVIDIA GeForce RTX 3060"),
    ("3090", "24576 320 288 86 82 NVIDIA GeForce RTX 3090"),
    ("4090", "24564 384 416 89 128 NVIDIA GeForce RTX 4090"),
    ("h100", "81559 480 544 90 132 NVIDIA H100 80GB HBM3"),
];

pub struct Sandbox {
    root: tempfile::TempDir,
    env: BTreeMap<OsString, OsString>,
    /// Locked books, which the simulator takes for live processes.
    holds: Vec<File>,
}

impl Sandbox {
    /// `PATH` starts with the sandbox's `bin`. The hub is offline until a test points it at a server of its own.
    pub fn new() -> Self {
        let mut sandbox = Self { root: tempfile::tempdir().unwrap(), env: BTreeMap::new(), holds: Vec::new() };
        for folder in ["bin", "run", "tmp"] {
            fs::create_dir(sandbox.path(folder)).unwrap();
        }
        let root = sandbox.root.path().to_owned();
        sandbox.set("HOME", &root).set("XDG_RUNTIME_DIR", root.join("run")).set("TMPDIR", root.join("tmp"));
        sandbox.set("PATH", format!("{}/bin:/usr/bin:/bin", root.display())).set("HF_HUB_OFFLINE", "1");
        sandbox
    }

    /// With simulated cards behind the real NVML code, and ample RAM whatever the host has.
    pub fn with_cards(names: &[&str]) -> Self {
        let mut sandbox = Self::new();
        let line = |name: &&str| format!("{}\n", CARDS.iter().find(|card| card.0 == *name).unwrap().1);
        sandbox.write("sim/gpus", names.iter().map(line).collect::<String>());
        let library = compile_c("tests/lab/simgpu.c", &["-shared", "-fPIC", "-pthread"]);
        let folder = sandbox.path("sim");
        symlink(library, folder.join("libnvidia-ml.so.1")).unwrap();
        sandbox.set("SIMGPU_DIR", &folder).set("LD_LIBRARY_PATH", &folder).set("VRAMGUARD_RAM", "64G");
        sandbox
    }

    /// Books `mib` on a simulated card to the process `pid`, until `release` or the end of the sandbox.
    pub fn hold(&mut self, pid: u32, gpu: usize, mib: u64) {
        let mut books = [0u64; 16];
        books[gpu] = mib << 20;
        let file = File::open(self.write(format!("sim/proc.{pid}"), books.map(u64::to_ne_bytes).concat())).unwrap();
        file.lock().unwrap();
        self.holds.push(file);
    }

    pub fn release(&mut self) {
        self.holds.drain(..).for_each(|file| file.unlock().unwrap());
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.insert(name.into(), value.as_ref().into());
        self
    }

    pub fn unset(&mut self, name: &str) -> &mut Self {
        self.env.remove(OsStr::new(name));
        self
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(relative)
    }

    pub fn write(&self, relative: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// An executable shell script.
    pub fn script(&self, relative: &str, body: &str) -> PathBuf {
        // Another process writes it: one that we held open during another test's fork would be "text file busy".
        let source = self.write(format!("{relative}.source"), format!("#!/bin/sh\n{body}\n"));
        let path = self.path(relative);
        assert!(Command::new("install").args(["-m", "755"]).args([&source, &path]).status().unwrap().success());
        fs::remove_file(source).unwrap();
        path
    }

    /// Any program, in the sandbox's environment and working directory.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(self.root.path()).stdin(Stdio::null());
        command
    }

    pub fn guard(&self) -> Command {
        self.command(env!("CARGO_BIN_EXE_vramguard"))
    }

    /// Runs vramguard to its end, with arguments split as a shell would.
    pub fn run(&self, args: &str) -> Run {
        self.finish(self.guard().args(shlex::split(args).unwrap()).output().unwrap())
    }

    /// With the sandbox's path shown as `~`.
    pub fn finish(&self, output: Output) -> Run {
        let text = |bytes| String::from_utf8_lossy(bytes).replace(self.root.path().to_str().unwrap(), "~");
        Run { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

/// Displays as a snapshot: the exit status and both streams.
#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}:\n{self}"))
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "exit {}", self.status.map_or("by signal".into(), |code| code.to_string()))?;
        for (name, text) in [("stderr", &self.stderr), ("stdout", &self.stdout)] {
            if !text.is_empty() {
                write!(f, "--- {name}\n{text}")?;
            }
        }
        Ok(())
    }
}

/// Builds a C file of the repository, once for each content and set of flags. The flags are part of its name.
pub fn compile_c(source: &str, flags: &[&str]) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let mut key = DefaultHasher::new();
    (fs::read(&source).unwrap(), flags).hash(&mut key);
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("c-{:016x}{}", key.finish(), flags.concat()));
    let turn = File::create(built.with_extension("lock")).unwrap();
    turn.lock().unwrap();
    if !built.exists() {
        let partial = built.with_extension("partial");
        assert!(Command::new("cc").arg(&source).args(flags).arg("-o").arg(&partial).status().unwrap().success());
        fs::rename(partial, &built).unwrap();
    }
    turn.unlock().unwrap();
    built
}
