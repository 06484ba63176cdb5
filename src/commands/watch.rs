//! `vramguard watch`.

use std::process::ExitCode;

use crate::env::Env;
use crate::options::Options;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_args: &Args, _options: &Options, _env: &Env) -> anyhow::Result<ExitCode> {
    Ok(ExitCode::FAILURE)
}
