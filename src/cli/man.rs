//! `vramguard man`: the manual page, from the same definitions as `--help`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::help::{SECTIONS, USAGE};
use crate::options::SETTINGS;
use crate::terminal::print;

pub fn run(grammar: Command) -> Result<ExitCode> {
    let mut grammar = grammar.disable_help_subcommand(true);
    grammar.build();
    let man = Man::new(grammar.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    synopsis().to_writer(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    let mut rest = Roff::new();
    rest.control("SH", ["COMMANDS"]);
    grammar.get_subcommands().for_each(|command| describe(command, &mut rest));
    for (heading, entries) in SECTIONS {
        rest.control("SH", [heading.to_uppercase().as_str()]);
        entries.iter().for_each(|(term, meaning)| define(term, meaning, &mut rest));
    }
    rest.to_writer(&mut page)?;
    print(String::from_utf8(page)?);
    Ok(ExitCode::SUCCESS)
}

fn synopsis() -> Roff {
    let mut roff = Roff::new();
    roff.control("SH", ["SYNOPSIS"]);
    for line in USAGE {
        roff.text([roman(line)]).control("br", []);
    }
    roff
}

/// A command with what is its own: its actions, and the options that are not listed above.
fn describe(command: &Command, roff: &mut Roff) {
    let about = |command: &Command| command.get_about().unwrap_or_default().to_string();
    let usage = command.clone().render_usage().to_string();
    roff.control("SS", [usage.trim_start_matches("Usage: ")]).text([roman(about(command))]);
    command.get_subcommands().for_each(|action| define(action.get_name(), &about(action), roff));
    let is_shared =
        |name: &str| ["help", "config"].contains(&name) || SETTINGS.iter().any(|setting| setting.name == name);
    for arg in command.get_arguments().filter(|arg| !arg.is_hide_set() && !is_shared(arg.get_id().as_str())) {
        let choices: Vec<String> = arg.get_possible_values().iter().map(|value| value.get_name().into()).collect();
        let choices = if choices.is_empty() { String::new() } else { format!(" ({})", choices.join(", ")) };
        define(&arg.to_string(), &format!("{}{choices}", arg.get_help().unwrap_or_default()), roff);
    }
}

fn define(term: &str, meaning: &str, roff: &mut Roff) {
    roff.control("TP", []).text([bold(term)]).text([roman(meaning)]);
}
