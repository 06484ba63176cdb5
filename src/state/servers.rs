//! A record of each guarded server, which holds for as long as its process lives.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::claims::Claim;
use crate::env::Env;
use crate::os::Process;

/// Far more servers than one machine runs.
const MAX_RECORDS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Server {
    /// The tool's, or the guard's where it supervises.
    pub pid: u32,
    started: u64,
    /// As in `tools::TOOLS`.
    pub tool: String,
    pub model: String,
    /// As the launch reported them.
    pub changes: Vec<String>,
    /// How full each GPU, by id, is meant to be once the tool has loaded.
    pub planned: Vec<(String, u64)>,
    pub claim: Option<Claim>,
}

impl Server {
    /// This process, which stays the same one through `exec`.
    pub fn current(tool: &str, model: String) -> Self {
        let pid = std::process::id();
        let started = Process::find(pid).map_or(0, |process| process.started);
        Self { pid, started, tool: tool.into(), model, changes: Vec::new(), planned: Vec::new(), claim: None }
    }

    /// Whether `pid` is this server or one of its workers.
    pub fn owns(&self, pid: u32) -> bool {
        Process::descends_from(pid, self.pid)
    }

    fn is_alive(&self) -> bool {
        Process::find(self.pid).is_some_and(|process| process.started == self.started && !process.ended)
    }

    /// The start time keeps apart the PID 1s of containers that share the folder.
    pub(super) fn write(&self, folder: &Path) {
        let _ = super::store(&folder.join(format!("{}-{}.json", self.pid, self.started)), self);
    }
}

/// Oldest first.
pub fn running(env: &Env) -> Vec<Server> {
    folder(env).map(|folder| read_all(&folder)).unwrap_or_default()
}

/// Clears away the records of the dead, since a tool that was exec'd cannot remove its own.
pub(super) fn read_all(folder: &Path) -> Vec<Server> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut servers = Vec::new();
    for path in paths.filter(|path| path.extension().is_some_and(|kind| kind == "json")).take(MAX_RECORDS) {
        match super::load::<Server>(&path) {
            Some(server) if server.is_alive() => servers.push(server),
            Some(_) => _ = fs::remove_file(path),
            None => {}
        }
    }
    servers.sort_by_key(|server| (server.started, server.pid));
    servers
}

/// The folder, if it exists and is ours: anyone could have made one of that name under /tmp.
pub(super) fn folder(env: &Env) -> Option<PathBuf> {
    Some(location(env)).filter(|folder| is_ours(folder.symlink_metadata()))
}

pub fn make_folder(env: &Env) -> Option<PathBuf> {
    let _ = DirBuilder::new().mode(0o700).create(location(env));
    folder(env)
}

/// cron and `su` leave `XDG_RUNTIME_DIR` unset or another user's, and their launches should still meet a login's.
fn location(env: &Env) -> PathBuf {
    let absolute = |name| env.path(name).filter(|path| path.is_absolute());
    let mut runtime = absolute("XDG_RUNTIME_DIR").into_iter().chain([format!("/run/user/{}", geteuid()).into()]);
    match runtime.find(|folder| is_ours(folder.metadata())) {
        Some(runtime) => runtime.join("vramguard"),
        None => absolute("TMPDIR").unwrap_or("/tmp".into()).join(format!("vramguard-{}", geteuid())),
    }
}

fn is_ours(folder: io::Result<fs::Metadata>) -> bool {
    folder.is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw())
}
