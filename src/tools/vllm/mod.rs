//! `vllm serve`, and its `python -m` forms.

mod engine;
mod flags;
mod levers;
mod load;
mod model;
mod placement;
mod release;
mod write;
pub mod yaml;

use std::ffi::OsStr;

use anyhow::{Result, bail};
use flags::Flags;

use super::argparse::python::{self, Target};
use super::{Habits, Host, Job, Tool};
use crate::command::CommandLine;

pub static TOOL: Tool = Tool {
    name: "vllm",
    recognises: |command| command.name() == "vllm" || through_python(command).is_some(),
    read,
    habits,
    secret_flags: &["--api-key", "--hf-token"],
};

const OUT_OF_MEMORY: &[&str] = &[
    "is less than desired GPU memory utilization",
    "No available memory for the cache blocks",
    "which is larger than the available KV cache memory",
    "is larger than the maximum number of tokens that can be stored in KV cache",
    "Cannot auto-fit max_model_len",
    "exceeds available Mamba cache blocks",
    "CUDA out of memory",
    "HIP out of memory",
    "not enough GPU memory",
];

/// The two programs that start a server. They take the same flags, but read a few differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Program {
    Cli,
    ApiServer,
}

enum Purpose<'a> {
    /// With the number of arguments before the flags.
    Serve(Program, usize),
    /// Loads a model in a way that the estimate does not cover.
    Other(&'a str),
    NoModel,
}

fn through_python(command: &CommandLine) -> Option<(Program, usize)> {
    match python::target(command)? {
        (Target::Module("vllm.entrypoints.openai.api_server"), skip) => Some((Program::ApiServer, skip)),
        (Target::Module("vllm.entrypoints.cli.main"), skip) => Some((Program::Cli, skip)),
        (Target::Script(script), skip) if script.ends_with("vllm") => Some((Program::Cli, skip)),
        _ => None,
    }
}

fn purpose(command: &CommandLine) -> Purpose<'_> {
    let (program, skip) = through_python(command).unwrap_or((Program::Cli, 0));
    let words: Vec<_> = command.args[skip..].iter().map(|word| OsStr::to_str(word).unwrap_or_default()).collect();
    match (program, &words[..]) {
        _ if words.iter().any(|word| matches!(word.split('=').next(), Some("-h" | "--help"))) => Purpose::NoModel,
        _ if words.contains(&"--omni") => Purpose::Other("--omni"),
        (Program::ApiServer, _) => Purpose::Serve(program, skip),
        (_, ["serve", ..]) => Purpose::Serve(program, skip + 1),
        (_, [name @ ("run-batch" | "preload"), ..] | [name @ "snapshot", "create" | "restore", ..])
        | (_, [name @ "bench", "latency" | "throughput", ..]) => Purpose::Other(name),
        _ => Purpose::NoModel,
    }
}

fn read(command: &CommandLine, host: &Host) -> Result<Option<Job>> {
    match purpose(command) {
        Purpose::Serve(program, skip) => load::job(Flags::read(command, program, skip)?, host),
        Purpose::Other(name) => bail!("only a plain `vllm serve` is understood, and not `{name}`"),
        Purpose::NoModel => Ok(None),
    }
}

fn habits(command: &CommandLine) -> Habits {
    match purpose(command) {
        Purpose::NoModel => Habits::default(),
        _ => Habits { has_workers: true, out_of_memory: OUT_OF_MEMORY, fails_with_zero: true, ..Habits::default() },
    }
}
