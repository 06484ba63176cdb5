//! The user's own command. The alert reaches it in variables, so that no shell ever parses a process's name.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use serde::Deserialize;

use super::{Alert, Channel, Failure, Then};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Waiting by a handler for SIGCHLD would take that signal from the supervisor.
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a line for the shell, or a list of a program and its arguments")]
pub enum AlertCommand {
    Shell(String),
    Words(Vec<String>),
}

struct Open {
    program: String,
    args: Vec<String>,
}

impl AlertCommand {
    pub(super) fn open(&self) -> Result<Box<dyn Channel>> {
        let (program, args) = match self {
            Self::Shell(line) => ("/bin/sh".into(), vec!["-c".into(), line.clone()]),
            Self::Words(words) => (words.first().context("`command` is empty")?.clone(), words[1..].to_vec()),
        };
        Ok(Box::new(Open { program, args }))
    }
}

impl Channel for Open {
    /// Never twice for one alert: a command that failed may have done half its work.
    fn send(&mut self, alert: &Alert) -> Result<(), Failure> {
        self.run(alert).map_err(|error| Failure { reason: format!("{error:#}"), then: Then::GiveUp })
    }
}

impl Open {
    fn run(&self, alert: &Alert) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.envs([("ALERT_EVENT", alert.kind.name()), ("ALERT_HOST", &alert.host), ("ALERT_MESSAGE", &alert.text)]);
        // Stdin and stdout are the tool's.
        command.args(&self.args).stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
        // SAFETY: setting the mask is safe between `fork` and `exec`. It would else inherit the supervisor's.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        let mut child = command.spawn().context("it cannot be run")?;
        let start = Instant::now();
        while start.elapsed() < TIMEOUT {
            if let Some(status) = child.try_wait()? {
                ensure!(status.success(), "it ended with {status}");
                return Ok(());
            }
            thread::sleep(POLL);
        }
        killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL)?;
        child.wait()?;
        bail!("it did not finish within {} s", TIMEOUT.as_secs())
    }
}
