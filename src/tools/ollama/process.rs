//! The environment of a running server. No route of its API tells, but Linux does.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::address::Address;
use super::command::Subcommand;
use crate::command::CommandLine;
use crate::env::Env;
use crate::tools::probe;

/// The variables that steer a server, and choose its GPUs and its store. Nothing else of another process is kept.
const PREFIXES: [&str; 7] = ["OLLAMA_", "LLAMA_ARG_", "CUDA_", "HIP_", "ROCR_", "GPU_", "HOME"];
const SYSTEMD_DEADLINE: Duration = Duration::from_secs(1);

/// Of the server on `port`, among the `processes` of `/proc`. `own` is our environment.
pub fn server_environment(processes: &Path, port: u16, own: &Env) -> Option<Env> {
    let servers = fs::read_dir(processes).ok()?.flatten().map(|entry| entry.path()).filter(|path| is_server(path));
    let mut environments = servers.filter_map(|process| of_process(&process).or_else(|| of_service(&process, own)));
    environments.find(|env| Address::of(env).port == port)
}

/// The name comes first: reading it never waits on a process that is stuck.
fn is_server(process: &Path) -> bool {
    fs::read(process.join("comm")).is_ok_and(|name| name == b"ollama\n")
        && fs::read(process.join("cmdline")).is_ok_and(|line| {
            Subcommand::of(&CommandLine::new(words(&line).map(OsStr::from_bytes))) == Subcommand::Serve
        })
}

fn of_process(process: &Path) -> Option<Env> {
    let block = fs::read(process.join("environ")).ok()?;
    Some(relevant(words(&block).filter_map(|pair| str::from_utf8(pair).ok())))
}

/// Ollama's installer makes it a service under a user of its own, whose environment only systemd will show.
fn of_service(process: &Path, own: &Env) -> Option<Env> {
    let groups = fs::read_to_string(process.join("cgroup")).ok()?;
    let unit = groups.lines().filter_map(|line| line.rsplit('/').next()).find(|name| name.ends_with(".service"))?;
    let mut systemctl = Command::new("systemctl");
    systemctl.env("PATH", own.get("PATH")?).args([
        "show",
        "--property=MainPID,Environment,EnvironmentFiles",
        "--",
        unit,
    ]);
    let said = probe::output(&mut systemctl, SYSTEMD_DEADLINE).ok()?;
    let property = |name| said.lines().find_map(|line| line.strip_prefix(name)).filter(|value| !value.is_empty());
    // A wrapper in front of the server, or a file of variables, may set others.
    if process.file_name()? != property("MainPID=")? || property("EnvironmentFiles=").is_some() {
        return None;
    }
    Some(relevant(shlex::split(property("Environment=").unwrap_or_default())?.iter().map(String::as_str)))
}

fn relevant<'a>(assignments: impl Iterator<Item = &'a str>) -> Env {
    let pairs = assignments.filter_map(|assignment| assignment.split_once('='));
    pairs.filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix))).collect()
}

fn words(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    block.split(|byte| *byte == 0).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A server whose own environment cannot be read, under a `systemctl` that prints `properties`.
    fn context_of_service(properties: &str) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("77")).unwrap();
        for (file, content) in [
            ("77/comm", "ollama\n"),
            ("77/cmdline", "/usr/local/bin/ollama\0serve\0"),
            ("77/cgroup", "0::/system.slice/ollama.service\n"),
            ("script", &format!("#!/bin/sh\n[ \"$4\" = ollama.service ] && printf '{properties}'")),
        ] {
            fs::write(root.path().join(file), content).unwrap();
        }
        assert!(Command::new("install").args(["script", "systemctl"]).current_dir(&root).status().unwrap().success());
        let env = server_environment(root.path(), 11434, &Env::from_iter([("PATH", root.path())]))?;
        env.text("OLLAMA_CONTEXT_LENGTH").map(Into::into)
    }

    #[test]
    fn systemd_tells_of_a_service_that_it_alone_sets_up() {
        let variables = "Environment=\"PATH=/a b\" OLLAMA_CONTEXT_LENGTH=9000";
        assert_eq!(context_of_service(&format!("MainPID=77\n{variables}")).as_deref(), Some("9000"));
        assert_eq!(context_of_service(&format!("MainPID=76\n{variables}")), None);
        assert_eq!(context_of_service(&format!("MainPID=77\n{variables}\nEnvironmentFiles=/etc/ollama")), None);
        assert_eq!(context_of_service(&format!("MainPID=77\n{variables} OLLAMA_HOST=:8080")), None);
    }
}
