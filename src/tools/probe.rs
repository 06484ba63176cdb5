//! Asks a tool about itself, once for each binary.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::env::Env;
use crate::size::MIB;
use crate::{files, launch};

const OUTPUT_LIMIT: u64 = 4 * MIB;

/// What `learn` found out about this binary. It runs again when the file, the topic or vramguard's version changes.
pub fn cached<T: Serialize + DeserializeOwned>(
    env: &Env,
    executable: &Path,
    topic: &str,
    learn: impl FnOnce() -> Result<T>,
) -> Result<T> {
    cached_while(env, executable, topic, 0, learn)
}

/// The same for what depends on more than the binary: it also runs again when `stamp` changes.
pub fn cached_while<T: Serialize + DeserializeOwned>(
    env: &Env,
    executable: &Path,
    topic: &str,
    stamp: u64,
    learn: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let entry = cache_entry(env, executable, topic);
    let stored = |path| serde_json::from_str::<(u64, T)>(&files::read_text(path, OUTPUT_LIMIT).ok()?).ok();
    if let Some((_, known)) = entry.as_deref().and_then(stored).filter(|(then, _)| *then == stamp) {
        return Ok(known);
    }
    let learned = learn()?;
    if let Some(path) = entry {
        // A read-only or full cache costs only time.
        let _ = files::replace(&path, &serde_json::to_vec(&(stamp, &learned))?);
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
    let (reader, writer) = std::io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    // The tool may be a script that leads to one of our shims.
    let spawned = launch::spawn_apart(command.env("VRAMGUARD", "off"));
    // The pipe ends only once our own copies of it are closed.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = spawned.with_context(|| format!("cannot run `{shown}`"))?;
    let (sender, receiver) = mpsc::channel();
    let reading = std::thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        sender.send(reader.take(OUTPUT_LIMIT).read_to_end(&mut bytes).map(|_| bytes))
    });
    let outcome = receiver.recv_timeout(deadline);
    // None of these fails unless the tool is gone already. One that answered keeps any daemon that it woke.
    let _ = outcome.is_err().then(|| killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL));
    let _ = (child.kill(), child.wait());
    reading?;
    let bytes = outcome.ok().with_context(|| format!("`{shown}` did not finish within {} s", deadline.as_secs()))?;
    Ok(files::decode(&bytes?))
}
