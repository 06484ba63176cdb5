//! The kernel's account of the machine: `/proc`, `/sys` and `/dev`.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use super::{FileId, Process};
use crate::env::Env;
use crate::size::{self, MIB};

/// The kernel cuts a process's name to this many bytes (`TASK_COMM_LEN`, less its NUL).
const NAME_LIMIT: usize = 15;

/// `/`, or the folder in `VRAMGUARD_SYSTEM_ROOT`, such as a host's tree mounted in a container.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(env: &Env) -> Self {
        env.path("VRAMGUARD_SYSTEM_ROOT").map_or_else(Self::own, Self)
    }

    /// The real `/`, whatever the variable says, since our own pids mean nothing in another tree.
    pub fn own() -> Self {
        Self("/".into())
    }

    pub fn join(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.join(relative)
    }

    pub fn has(&self, relative: impl AsRef<Path>) -> bool {
        self.join(relative).exists()
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> + use<> {
        names(self.join("proc")).filter_map(|name| name.parse().ok())
    }

    fn of_process(&self, pid: u32, file: &str) -> PathBuf {
        self.join(format!("proc/{pid}/{file}"))
    }

    /// The fields are those of proc_pid_stat(5).
    pub fn process(&self, pid: u32) -> Option<Process> {
        let stat = text(self.of_process(pid, "stat"))?;
        // The name before these fields may hold anything, parentheses included.
        let fields: Vec<&str> = stat.rsplit(')').next()?.split_whitespace().collect();
        let (parent, started) = (fields.get(1)?.parse().ok()?, fields.get(19)?.parse().ok()?);
        // Its first thread can be a zombie while another is still giving the GPU's memory back.
        let ended = fields[0] == "Z" && matches!(fields[17], "0" | "1");
        Some(Process { pid, parent, started, ended })
    }

    pub fn parent(&self, pid: u32) -> Option<u32> {
        Some(self.process(pid)?.parent).filter(|&parent| parent > 0)
    }

    /// Never an argument: those can hold secrets.
    pub fn process_name(&self, pid: u32) -> String {
        let Some(name) = text(self.of_process(pid, "comm")) else {
            // A driver reports processes of other containers too.
            return "a hidden process".into();
        };
        let uncut = || {
            let command = self.command_line(pid)?;
            let program = command.first()?.to_str()?.split(' ').next()?.rsplit('/').next()?;
            program.starts_with(&name).then(|| program.to_owned())
        };
        (name.len() == NAME_LIMIT).then(uncut).flatten().unwrap_or(name)
    }

    /// Unlike its words, a process's name can be read while it is stuck in a driver.
    pub fn is_named(&self, pid: u32, name: &str) -> bool {
        text(self.of_process(pid, "comm")).is_some_and(|found| found == name)
    }

    /// The words can hold secrets, so they are only for telling what a process is.
    pub fn command_line(&self, pid: u32) -> Option<Vec<OsString>> {
        self.words(pid, "cmdline")
    }

    /// As `NAME=value`, at the process's start. Only its own user can read it.
    pub fn environment(&self, pid: u32) -> Option<Vec<OsString>> {
        self.words(pid, "environ")
    }

    fn words(&self, pid: u32, file: &str) -> Option<Vec<OsString>> {
        let block = read(&self.of_process(pid, file))?;
        let words = block.split(|&byte| byte == 0).filter(|word| !word.is_empty());
        Some(words.map(super::word).map(OsStr::to_owned).collect())
    }

    pub fn executable(&self, pid: u32) -> Option<FileId> {
        FileId::of(&self.of_process(pid, "exe"))
    }

    /// Whether it has a handler for SIGTERM.
    pub fn handles_stop(&self, pid: u32) -> bool {
        let mask = || u64::from_str_radix(value(&text(self.of_process(pid, "status"))?, "SigCgt")?, 16).ok();
        mask().is_some_and(|mask| mask & 1 << (Signal::SIGTERM as u32 - 1) != 0)
    }

    /// Those of the process's network, named as [`Self::open_files`] takes them. The columns are those of proc_net(5).
    pub(super) fn listening_sockets(&self, pid: u32, port: u16) -> Option<Vec<String>> {
        const LISTEN: &str = "0A";
        let table = |name| text(self.of_process(pid, name));
        let (tables, port) = ([table("net/tcp")?, table("net/tcp6").unwrap_or_default()], format!(":{port:04X}"));
        let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, _, LISTEN, _, _, _, _, _, inode, ..] if local.ends_with(&port) => {
                Some(format!("socket:[{inode}]"))
            }
            _ => None,
        };
        Some(tables.iter().flat_map(|table| table.lines()).filter_map(socket).collect())
    }

    /// The systemd unit that the process runs in.
    pub fn service(&self, pid: u32) -> Option<String> {
        let groups = text(self.of_process(pid, "cgroup"))?;
        groups
            .lines()
            .filter_map(|line| line.rsplit('/').next())
            .find(|name| name.ends_with(".service"))
            .map(Into::into)
    }

    /// The kernel's record of each file at or under `path` that the process has open.
    pub fn open_files(&self, pid: u32, path: &str) -> Vec<String> {
        let (handles, records) = (self.of_process(pid, "fd"), self.of_process(pid, "fdinfo"));
        let is_under = |fd: &String| fs::read_link(handles.join(fd)).is_ok_and(|to| to.starts_with(path));
        names(&handles).filter(is_under).filter_map(|fd| text(records.join(fd))).collect()
    }
}

pub fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&read(path.as_ref())?).trim().to_owned())
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    super::open_without_waiting().read(true).open(path).ok()?.take(MIB).read_to_end(&mut bytes).ok()?;
    Some(bytes)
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
