//! `vramguard status`.

mod json;
mod role;
mod survey;
mod text;

use std::process::ExitCode;

use survey::Survey;

use crate::env::Env;
use crate::report::Format;
use crate::terminal;

/// As for `check`.
const CANNOT_TELL: u8 = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How to print it
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
}

/// Shows the machine as it is, so no option applies.
pub fn run(args: &Args, env: &Env) -> ExitCode {
    let survey = Survey::take(env);
    match args.format {
        Format::Text => terminal::print(text::render(&survey)),
        Format::Json => terminal::print_json(&json::render(&survey)),
    }
    survey.error.map_or(ExitCode::SUCCESS, |error| {
        terminal::say(error);
        terminal::say("hint: launches go unchecked unless `--vram SIZE` or VRAMGUARD_VRAM says what is free");
        ExitCode::from(CANNOT_TELL)
    })
}
