//! Asks a tool about itself, once for each binary.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::env::Env;
use crate::launch::{self, find};
use crate::size::MIB;
use crate::{cache, files};

const OUTPUT_LIMIT: u64 = 4 * MIB;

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
    let script = find::script_head(executable)?;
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
