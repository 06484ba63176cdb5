//! A record of each guarded server, which holds for as long as its process lives.

use std::cell::LazyCell;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::claims::Claim;
use crate::env::Env;
use crate::order::Order as _;
use crate::os::{self, PidScope, Process};

/// Far more servers than one machine runs.
const MAX_RECORDS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Server {
    /// The tool's, or the guard's where it supervises.
    pub pid: u32,
    started: u64,
    /// `None` in older records.
    scope: Option<PidScope>,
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
        Self {
            pid,
            started,
            scope: Some(PidScope::current()),
            tool: tool.into(),
            model,
            changes: Vec::new(),
            planned: Vec::new(),
            claim: None,
        }
    }

    /// Whether `pid` is this server or one of its workers.
    pub fn owns(&self, pid: u32) -> bool {
        Process::lineage(pid).any(|pid| pid == self.pid)
    }

    /// Its process, and all below that.
    pub(super) fn family(&self) -> Vec<u32> {
        [vec![self.pid], Process::descendants(self.pid, &[])].concat()
    }

    fn is_alive(&self) -> bool {
        Process::find(self.pid).is_some_and(|process| process.started == self.started && !process.ended)
    }

    /// The start time keeps apart the PID 1s of containers that share the folder.
    fn file(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}-{}.json", self.pid, self.started))
    }

    pub(super) fn write(&self, folder: &Path) {
        let _ = super::store(&self.file(folder), self);
    }

    /// A service's report reaches only the journal, so it leaves a copy of its record for any user's `status`.
    pub(super) fn publish(&self, env: &Env) {
        let Some(folder) = os::own_service_folder(env) else { return };
        Self { claim: None, ..self.clone() }.write(&folder);
        let _ = os::let_all_read(&self.file(&folder));
    }
}

/// This user's and the system's services, oldest first.
pub fn running(env: &Env) -> Vec<Server> {
    let mut servers = read_all(&[os::runtime_folders(env), os::service_folders(env)].concat());
    servers.dedup_by_key(|(_, server)| server.pid);
    servers.into_iter().map(|(_, server)| server).collect()
}

/// Each with its folder. Clears away the records of the dead, since a tool that was exec'd cannot remove its own.
pub(super) fn read_all(folders: &[PathBuf]) -> Vec<(PathBuf, Server)> {
    let (here, mut servers) = (LazyCell::new(PidScope::current), Vec::new());
    for folder in folders {
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension().is_some_and(|kind| kind == "json")).take(MAX_RECORDS) {
            let Some(server) = super::load::<Server>(&path) else { continue };
            match &server.scope {
                Some(scope) if scope.boot != here.boot => _ = fs::remove_file(path),
                // Whether another container's process lives cannot be seen from here.
                Some(scope) if scope.namespace != here.namespace => {}
                _ if server.is_alive() => servers.push((folder.clone(), server)),
                Some(_) => _ = fs::remove_file(path),
                // It may be another container's.
                None => {}
            }
        }
    }
    servers.order_by(|(_, server)| (server.started, server.pid));
    servers
}
