//! `vramguard forget`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::env::Env;
use crate::secrets;
use crate::state::learned::{self, Entry};
use crate::terminal::{self, plain};
use crate::tools::TOOLS;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// As `status` names it, or the path of its file [default: every model]
    #[arg(value_hint = clap::ValueHint::FilePath)]
    model: Option<String>,
}

pub fn run(args: &Args, env: &Env) -> Result<ExitCode> {
    let entries = learned::entries(env, &TOOLS.map(|tool| tool.name));
    let wanted = args.model.as_deref().map(secrets::url);
    let is_wanted = |entry: &&Entry| wanted.as_ref().is_none_or(|wanted| Path::new(wanted).ends_with(&entry.model));
    let chosen: Vec<_> = entries.iter().filter(is_wanted).collect();
    match &wanted {
        _ if entries.is_empty() => terminal::print("Nothing has been learned.\n"),
        Some(wanted) if chosen.is_empty() => {
            let known: Vec<_> = entries.iter().map(|entry| entry.model.as_str()).collect();
            bail!("nothing has been learned about {wanted}, only about {}", known.join(", "))
        }
        _ => {}
    }
    for entry in chosen {
        entry.forget()?;
        terminal::print(format!("Forgot what was learned about {} under {}.\n", plain(&entry.model), entry.tool));
    }
    Ok(ExitCode::SUCCESS)
}
