//! The kernel's account of the machine: `/proc`, `/sys` and `/dev`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::env::Env;
use crate::files;
use crate::size::{self, MIB};

/// The kernel cuts a process's name to this many bytes.
const NAME_LIMIT: usize = 15;

/// `/`, or the folder in `VRAMGUARD_SYSTEM_ROOT`, such as a host's tree mounted in a container.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(env: &Env) -> Self {
        Self(env.path("VRAMGUARD_SYSTEM_ROOT").unwrap_or_else(|| "/".into()))
    }

    pub fn join(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.join(relative)
    }

    pub fn has(&self, relative: impl AsRef<Path>) -> bool {
        self.join(relative).exists()
    }

    /// Never an argument: those can hold secrets.
    pub fn process_name(&self, pid: u32) -> String {
        let Some(name) = text(self.join(format!("proc/{pid}/comm"))) else {
            // A driver reports processes of other containers too.
            return "a hidden process".into();
        };
        let uncut = || {
            let command = self.command_line(pid)?;
            let program = command.split(['\0', ' ']).next()?.rsplit('/').next()?;
            program.starts_with(&name).then(|| program.to_owned())
        };
        (name.len() == NAME_LIMIT).then(uncut).flatten().unwrap_or(name)
    }

    /// Its words end in NULs. They can hold secrets, so they are only for telling what a process is.
    pub fn command_line(&self, pid: u32) -> Option<String> {
        text(self.join(format!("proc/{pid}/cmdline")))
    }

    pub fn parent(&self, pid: u32) -> Option<u32> {
        value(&text(self.join(format!("proc/{pid}/status")))?, "PPid")?.parse().ok().filter(|&parent| parent > 0)
    }
}

pub fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(files::read_text(path.as_ref(), MIB).ok()?.trim().to_owned())
}

pub fn number(path: impl AsRef<Path>) -> Option<u64> {
    whole(&text(path)?)
}

/// A larger figure stands for "no limit" or "unknown", and would overflow a sum.
fn whole(text: &str) -> Option<u64> {
    text.parse().ok().filter(|&number| number <= size::LARGEST)
}

/// The names in a folder, in no order. One that cannot be listed has none.
pub fn names(folder: impl AsRef<Path>) -> impl Iterator<Item = String> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

/// The value on the line `key value` or `key: value`.
pub fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix([':', ' '])?.trim()))
}

/// The same as a number, times any unit that follows it.
pub fn amount(text: &str, key: &str) -> Option<u64> {
    let value = value(text, key)?;
    whole(value).or_else(|| size::parse(value).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_is_found_by_its_whole_key_in_any_unit() {
        let text = "file_mapped 7\nfile 9\nMemTotal:   16 kB\ndrm-memory-vram:\t2 MiB\n";
        let amounts = ["file", "MemTotal", "drm-memory-vram", "Mem"].map(|key| amount(text, key));
        assert_eq!(amounts, [Some(9), Some(16 << 10), Some(2 << 20), None]);
    }
}
