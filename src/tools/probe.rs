//! Asks a tool about itself, once for each binary.

use std::path::{Path, PathBuf};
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
/// How a script starts another program with its own arguments.
const HANDS_ON: [&str; 6] = ["exec", "$@", "${@", "$*", "argv", "ARGV"];
const DAY: u64 = 24 * 3600;

/// What `learn` found out about this tool. It runs again when the tool changes.
pub fn cached<T: Serialize + DeserializeOwned>(
    env: &Env,
    executable: &Path,
    topic: &str,
    learn: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (started, is_seen_through) = (Instant::now(), real_programs(executable, env).is_some());
    let is_worth_keeping = || is_seen_through || started.elapsed() > QUICK;
    cache::remember_if(env, topic, executable, stamp(executable, env), learn, is_worth_keeping)
}

/// Changes when the tool behind `executable` is upgraded or, where that cannot be seen, every day.
pub fn stamp(executable: &Path, env: &Env) -> u64 {
    let today = || UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / DAY;
    real_programs(executable, env).map_or_else(today, cache::stamp)
}

/// The files that change when the tool is upgraded. `None`: they cannot be known, as behind a version manager's link,
/// or a script that searches for the tool or starts a container.
fn real_programs(executable: &Path, env: &Env) -> Option<Vec<PathBuf>> {
    // `llama` for `llama-server`, which `.llama-server-wrapped` and `llama-server.real` also have in their names.
    let family = executable.file_name()?.to_str()?.split(['-', '_', '.']).find(|part| !part.is_empty())?;
    let is_of_family = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains(family));
    let is_the_tool = |path: &Path| path.canonicalize().is_ok_and(|real| is_of_family(&real));
    let Some(script) = files::script_head(executable) else {
        return is_the_tool(executable).then(|| vec![executable.into()]);
    };
    // In quotes, `$*` is one text to print or compare.
    let unquoted = script.replace("$*\"", "");
    if !HANDS_ON.iter().any(|word| unquoted.contains(word)) {
        return Some(vec![executable.into()]);
    }
    let folder = executable.canonicalize().ok()?.parent()?.to_owned();
    let path = |word: &str| match ["~/", "$HOME/"].iter().find_map(|home| word.strip_prefix(home)) {
        Some(under_home) => Some(env.home()?.join(under_home)),
        None if word.starts_with('/') => Some(PathBuf::from(word)),
        // The end of `$(dirname "$0")/…`.
        None => Some(folder.join(word.strip_prefix("$0)/")?)),
    };
    let script = script.replace(['"', '\''], "");
    let words = script.lines().skip(1).flat_map(|line| line.split([' ', '\t', '=']));
    let named: Vec<_> =
        words.filter_map(path).filter(|path| is_of_family(path) && which::which(path).is_ok()).collect();
    let are_final = named.iter().all(|path| is_the_tool(path) && files::script_head(path).is_none());
    (are_final && !named.is_empty()).then_some(named)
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
