//! Asks a tool about itself, once for each binary.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use wait_timeout::ChildExt;

use crate::env::Env;
use crate::files;
use crate::size::MIB;

const OUTPUT_LIMIT: u64 = 4 * MIB;

/// What `learn` found out about this binary. It runs again when the file, the topic or vramguard's version changes.
pub fn cached<T: Serialize + DeserializeOwned>(
    env: &Env,
    executable: &Path,
    topic: &str,
    learn: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let entry = cache_entry(env, executable, topic);
    let stored = |path| serde_json::from_str(&files::read_text(path, OUTPUT_LIMIT).ok()?).ok();
    if let Some(known) = entry.as_deref().and_then(stored) {
        return Ok(known);
    }
    let learned = learn()?;
    if let Some(path) = entry {
        // A read-only or full cache costs only time.
        let _ = files::replace(&path, &serde_json::to_vec(&learned)?);
    }
    Ok(learned)
}

fn cache_entry(env: &Env, executable: &Path, topic: &str) -> Option<PathBuf> {
    let file = executable.metadata().ok()?;
    let mut key = DefaultHasher::new();
    // Package managers and Nix keep a file's mtime across upgrades; they cannot keep its ctime.
    (executable, file.ino(), file.len(), file.mtime(), file.ctime(), file.ctime_nsec()).hash(&mut key);
    env!("CARGO_PKG_VERSION").hash(&mut key);
    Some(env.cache_home()?.join(format!("vramguard/{topic}-{:016x}.json", key.finish())))
}

/// Runs `command` without stdin, and returns its stdout and stderr together, whatever its exit status.
pub fn output(command: &mut Command, deadline: Duration) -> Result<String> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    // A file cannot fill up and stall the tool, as a pipe can.
    let mut capture = tempfile::tempfile().context("cannot make a temporary file")?;
    command.stdin(Stdio::null()).stdout(capture.try_clone()?).stderr(capture.try_clone()?);
    // The tool may be a script that leads to one of our shims.
    command.env("VRAMGUARD", "off").process_group(0);
    let mut child = command.spawn().with_context(|| format!("cannot run `{shown}`"))?;
    if child.wait_timeout(deadline)?.is_none() {
        killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL)?;
        child.wait()?;
        bail!("`{shown}` did not finish within {} s", deadline.as_secs());
    }
    let mut bytes = Vec::new();
    capture.rewind()?;
    capture.take(OUTPUT_LIMIT).read_to_end(&mut bytes)?;
    Ok(files::decode(&bytes))
}
