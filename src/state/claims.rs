//! VRAM that guarded servers have yet to take, so that two of them never count the same free memory.
//!
//! A server claims its whole footprint while it loads. After that, and for as long as it lives, it claims only what
//! comes with use: the footprint is an upper bound, and the rest of it may never be taken.
//!
//! Planning takes no lock. A launch notes the claims that it started from, and stakes its own only if none has been
//! added since; otherwise it plans again.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::servers::{self, Server};
use crate::env::Env;
use crate::http;
use crate::machine::{Gpu, Machine};
use crate::note::Note;
use crate::os::Process;
use crate::size::{MIB, Size};

/// The lock is held for one small write, so whoever keeps it this long is stopped or stuck.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// For all the servers together. One that is slow to answer just keeps its claim.
const READY_TIMEOUT: Duration = Duration::from_secs(1);
const START_TIME: Duration = Duration::from_secs(120);
/// Bytes a second, from a slow disk.
const LOAD_RATE: u64 = 50 * MIB;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    parts: Vec<Part>,
    /// When the load counts as over, in seconds since 1970; 0 once the server was seen to be ready.
    until: u64,
    ready_url: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Part {
    gpu: String,
    bytes: u64,
    /// How much of that may be taken after the load.
    #[serde(default)]
    late: u64,
    /// What will be free once this and all earlier claims are taken up.
    leaves: u64,
}

impl Claim {
    /// `bytes` and `late` for each of `gpus`.
    pub fn new(gpus: &[Gpu], bytes: &[u64], late: &[u64], ready_url: Option<String>) -> Self {
        let part = |((gpu, &bytes), &late): ((&Gpu, _), _)| Part {
            gpu: gpu.id.clone(),
            bytes,
            late,
            leaves: gpu.free.saturating_sub(bytes),
        };
        let parts = gpus.iter().zip(bytes).zip(late).map(part).filter(|part| part.bytes > 0).collect();
        Self { parts, until: now() + load_time(bytes).as_secs(), ready_url }
    }

    fn is_loading(&self) -> bool {
        self.until > now()
    }

    /// Its part on this GPU, if that is still in force.
    fn on(&self, gpu: &str) -> Option<&Part> {
        self.parts.iter().find(|part| part.gpu == gpu && (part.late > 0 || self.is_loading()))
    }

    fn is_served(&self, deadline: Instant) -> bool {
        let answers = |url| http::direct_agent(deadline.saturating_duration_since(Instant::now())).get(url).call();
        self.ready_url.as_ref().is_some_and(|url| answers(url).is_ok_and(|reply| reply.status() == 200))
    }
}

/// The longest that a server should take to fill this much VRAM.
pub fn load_time(bytes: &[u64]) -> Duration {
    START_TIME + Duration::from_secs(bytes.iter().map(|bytes| bytes / LOAD_RATE).sum())
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The other servers that have a claim, at one moment.
#[derive(Default)]
pub struct Claims(Vec<Server>);

impl Claims {
    /// As recorded, whether or not their servers are ready by now.
    pub fn recorded(env: &Env) -> Self {
        servers::folder(env).map(|folder| Self::in_folder(&folder)).unwrap_or_default()
    }

    fn in_folder(folder: &Path) -> Self {
        let mut servers = servers::read_all(folder);
        servers.retain(|server| server.claim.is_some() && !server.owns(std::process::id()));
        Self(servers)
    }

    /// Asks the servers that were loading whether they still are. Nothing of ours is left after an `exec` to tell us.
    ///
    /// Call it before reading the machine, or a server that gets ready in between shows in neither.
    pub fn pending(env: &Env) -> Self {
        let Some(folder) = servers::folder(env) else { return Self::default() };
        let (Self(mut servers), deadline) = (Self::in_folder(&folder), Instant::now() + READY_TIMEOUT);
        for server in &mut servers {
            if let Some(claim) = server.claim.as_mut().filter(|claim| claim.is_loading() && claim.is_served(deadline)) {
                claim.until = 0;
                server.write(&folder);
            }
        }
        Self(servers)
    }

    /// Takes what is claimed, and not yet allocated, off the free memory.
    pub fn subtract_from(&self, machine: &mut Machine) {
        for gpu in &mut machine.gpus {
            let claimed = self.outstanding(gpu).min(gpu.free);
            if claimed > 0 {
                (gpu.free, gpu.claimed) = (gpu.free - claimed, claimed);
                let owing = self.on(gpu).filter(|(server, part)| to_come(server, part, gpu) > 0);
                let names: Vec<_> = owing.map(|(server, _)| claimant(server)).collect();
                let text = format!("{} of {} is set aside for {}", Size(claimed), gpu.name, names.join("; "));
                machine.notes.push(Note::Info(text));
            }
        }
    }

    fn on<'a>(&'a self, gpu: &'a Gpu) -> impl Iterator<Item = (&'a Server, &'a Part)> {
        self.0.iter().filter_map(|server| Some((server, server.claim.as_ref()?.on(&gpu.id)?)))
    }

    fn outstanding(&self, gpu: &Gpu) -> u64 {
        let to_come = self.on(gpu).map(|(server, part)| to_come(server, part, gpu)).fold(0, u64::saturating_add);
        // In a container or under WSL the driver does not say whose memory is whose. There, the fall in free memory
        // since the claim is taken for the claimants' own.
        let knows_holders = gpu.holders.iter().any(|holder| holder.bytes.and(Process::find(holder.pid)).is_some());
        match self.on(gpu).map(|(_, part)| part.leaves).min() {
            Some(leaves) if !knows_holders => to_come.min(gpu.free.saturating_sub(leaves)),
            _ => to_come,
        }
    }

    /// Records `server`, unless another launch has claimed one of its GPUs since these claims were read.
    #[must_use]
    pub fn stake(&self, env: &Env, server: &Server) -> bool {
        let Some(folder) = servers::make_folder(env) else { return true };
        let _lock = lock(&folder);
        let wanted = server.claim.iter().flat_map(|claim| &claim.parts);
        let competes =
            |other: &Server| wanted.clone().any(|part| other.claim.iter().any(|claim| claim.on(&part.gpu).is_some()));
        let overtaken = Self::in_folder(&folder).0.iter().any(|other| !self.include(other) && competes(other));
        if !overtaken {
            server.write(&folder);
        }
        !overtaken
    }

    /// Getting ready makes no new claim.
    fn include(&self, other: &Server) -> bool {
        let same_parts = |known: &Server| known.claim.iter().zip(&other.claim).any(|(a, b)| a.parts == b.parts);
        self.0.iter().any(|known| known.pid == other.pid && same_parts(known))
    }
}

fn is_loading(server: &Server) -> bool {
    server.claim.as_ref().is_some_and(Claim::is_loading)
}

fn to_come(server: &Server, part: &Part, gpu: &Gpu) -> u64 {
    let held = gpu.holders.iter().filter(|holder| server.owns(holder.pid)).filter_map(|holder| holder.bytes).sum();
    part.bytes.saturating_sub(held).min(if is_loading(server) { part.bytes } else { part.late })
}

fn claimant(server: &Server) -> String {
    let why = if is_loading(server) { "still loading" } else { "which takes more as it is used" };
    format!("{} (pid {}), {why}", server.tool, server.pid)
}

/// The kernel drops the lock with its holder, so there is none to go stale.
fn lock(folder: &Path) -> Option<File> {
    let (file, start) = (File::open(folder).ok()?, Instant::now());
    while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && start.elapsed() < LOCK_TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
    }
    Some(file)
}
