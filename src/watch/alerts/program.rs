//! The user's own command. The alert reaches it in variables, so that no shell ever parses a process's name.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::{Alert, Channel, Failure, NextStep};
use crate::cache;
use crate::os::helper;

const TIMEOUT: Duration = Duration::from_secs(30);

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
    fn destination(&self) -> u64 {
        cache::hash((&self.program, &self.args))
    }

    /// Never twice for one alert: a command that failed may have done half its work.
    fn send(&mut self, alert: &Alert) -> Result<(), Failure> {
        self.run(alert).map_err(|error| Failure { reason: format!("{error:#}"), then: NextStep::GiveUp })
    }
}

impl Open {
    fn run(&self, alert: &Alert) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.envs([("ALERT_EVENT", alert.kind.name()), ("ALERT_HOST", &alert.host), ("ALERT_MESSAGE", &alert.text)]);
        // Stdin and stdout are the tool's.
        let status = helper::run(command.args(&self.args).stdout(Stdio::null()), TIMEOUT)
            .map_err(|error| anyhow!("it {error:#}"))?;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }
}
