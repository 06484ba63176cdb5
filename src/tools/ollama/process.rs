//! The environment of a running server. No route of its API tells, but Linux shows it to the same user.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::address::Address;
use super::command::Subcommand;
use crate::command::CommandLine;
use crate::env::Env;

/// The variables that steer a server and choose its GPUs. Nothing else of another process is kept.
const PREFIXES: [&str; 6] = ["OLLAMA_", "LLAMA_ARG_", "CUDA_", "HIP_", "ROCR_", "GPU_"];

pub fn server_environment(port: u16) -> Option<Env> {
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let mut servers = processes.filter(|process| is_server(process)).filter_map(|process| environment(&process));
    servers.find(|env| Address::of(env).port == port)
}

/// The name comes first: reading it never waits on a process that is stuck.
fn is_server(process: &Path) -> bool {
    fs::read(process.join("comm")).is_ok_and(|name| name == b"ollama\n")
        && fs::read(process.join("cmdline")).is_ok_and(|line| {
            Subcommand::of(&CommandLine::new(words(&line).map(OsStr::from_bytes))) == Subcommand::Serve
        })
}

fn environment(process: &Path) -> Option<Env> {
    let block = fs::read(process.join("environ")).ok()?;
    let pairs = words(&block).filter_map(|pair| str::from_utf8(pair).ok()?.split_once('='));
    Some(pairs.filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix))).collect())
}

fn words(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    block.split(|byte| *byte == 0).filter(|word| !word.is_empty())
}
