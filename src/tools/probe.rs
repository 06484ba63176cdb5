//! Asks a tool about itself, once for each binary.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::env::Env;
use crate::os::helper;
use crate::{cache, files};

/// A tool that answers sooner is asked at every launch, if there is no other way to see that it was upgraded.
const QUICK: Duration = Duration::from_secs(2);
const DAY: u64 = 24 * 3600;

/// What `learn` found out about this tool. It runs again when the tool changes.
pub fn cached<T: Serialize + DeserializeOwned>(
    env: &Env,
    executable: &Path,
    topic: &str,
    learn: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (started, is_seen_through) = (Instant::now(), cache::real_programs(executable, env).is_some());
    let is_worth_keeping = || is_seen_through || started.elapsed() > QUICK;
    cache::remember_if(env, topic, executable, stamp(executable, env), learn, is_worth_keeping)
}

/// Changes when the tool behind `executable` is upgraded or, where that cannot be seen, every day.
pub fn stamp(executable: &Path, env: &Env) -> u64 {
    let today = || UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / DAY;
    cache::real_programs(executable, env).map_or_else(today, cache::stamp)
}

/// Runs `command` without stdin, and returns its stdout and stderr together, whatever its exit status.
pub fn output(command: &mut Command, deadline: Duration) -> Result<String> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    // The tool may be a script that leads to one of our shims.
    let bytes =
        helper::output(command.env("VRAMGUARD", "off"), deadline).map_err(|error| anyhow!("`{shown}` {error:#}"))?;
    Ok(files::decode(&bytes))
}
