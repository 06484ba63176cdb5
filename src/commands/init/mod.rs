//! `vramguard init`: aliases and completions for a shell's profile.

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::env::Env;
use crate::launch::find::{self, OWN_NAME};
use crate::terminal::print;
use crate::tools::TOOLS;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

pub fn run(shell: Shell, mut grammar: clap::Command, env: &Env) -> Result<ExitCode> {
    let (template, generator) = match shell {
        Shell::Bash => (include_str!("init.bash"), clap_complete::Shell::Bash),
        Shell::Zsh => (include_str!("init.zsh"), clap_complete::Shell::Zsh),
        Shell::Fish => (include_str!("init.fish"), clap_complete::Shell::Fish),
    };
    let mut completions = Vec::new();
    clap_complete::generate(generator, &mut grammar, OWN_NAME, &mut completions);
    // The path goes in last, so that nothing in it is taken for a placeholder.
    let script = template
        .replace("# @COMPLETIONS@", String::from_utf8(completions)?.trim())
        .replace("@TOOLS@", &TOOLS.map(|tool| tool.name).join(" "))
        .replace("@PROGRAM@", &shlex::try_quote(&program(env)?)?);
    print(script);
    Ok(ExitCode::SUCCESS)
}

/// The shell word that runs this binary: its name if `PATH` leads here, and otherwise its path.
fn program(env: &Env) -> Result<String> {
    let path = find::own_path(env)?;
    if find::on_path(OWN_NAME.as_ref(), env).next().as_ref() == Some(&path) {
        return Ok(OWN_NAME.into());
    }
    let text = path.to_str().with_context(|| format!("{}: put vramguard on PATH first", path.display()))?;
    Ok(shlex::try_quote(text)?.into_owned())
}
