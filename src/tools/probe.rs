//! Asks a tool about itself, once for each binary.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::env::Env;
use crate::os::helper;
use crate::{cache, files};

/// What `learn` found out about this tool. It runs again when the tool changes.
pub fn cached<T: Serialize + DeserializeOwned>(
    env: &Env,
    executable: &Path,
    topic: &str,
    learn: impl FnOnce() -> Result<T>,
) -> Result<T> {
    cache::remember(env, topic, executable, behind_script(executable, env).unwrap_or(0), learn)
}

/// A wrapper stays the same while the tool behind it is upgraded. So its stamp is that of the programs that it names
/// by path or, if it names none, today's date.
fn behind_script(executable: &Path, env: &Env) -> Option<u64> {
    let script = files::script_head(executable)?;
    let path = |word: &str| match ["~/", "$HOME/"].iter().find_map(|home| word.strip_prefix(home)) {
        Some(under_home) => Some(env.home()?.join(under_home)),
        None => word.starts_with('/').then(|| word.into()),
    };
    let words = script.lines().skip(1).flat_map(|line| line.split([' ', '\t', '"', '\'', '=']));
    let programs: Vec<_> = words.filter_map(path).filter(|path| which::which(path).is_ok()).collect();
    let today = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / (24 * 3600);
    Some(if programs.is_empty() { today } else { cache::stamp(programs) })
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
