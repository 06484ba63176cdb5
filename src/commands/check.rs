//! `vramguard check` and `--dry-run`: a verdict, and no server.

use std::process::ExitCode;
use std::time::Duration;

use crate::env::Env;
use crate::guard::{Circumstances, Guard, Judgement, Named};
use crate::launch::Failure;
use crate::report::summary::{self, Occasion};
use crate::report::{self, Format, Verdict, annotation, breakdown, json, results};
use crate::terminal;

/// Nothing is waiting to start, so a slow network gets longer than it does at a launch.
pub const NETWORK_TIMEOUT: Duration = Duration::from_secs(30);
pub const CANNOT_TELL: u8 = 4;

pub fn judge(guard: &Guard) -> Judgement {
    guard.judge(&Circumstances { network_timeout: NETWORK_TIMEOUT, ..Circumstances::default() })
}

pub fn run(guard: &Guard, format: Format) -> ExitCode {
    let judgement = judge(guard);
    let lines = summary::lines(guard.typed.name(), &judgement, Occasion::Check);
    match (format, &judgement) {
        (Format::Json, _) => terminal::print_json(&json::Report::new(&guard.typed, guard.tool, &judgement)),
        (Format::Text, Judgement::Judged(judged)) => print(&breakdown::tables(judged), &lines),
        (Format::Text, Judgement::Router(router)) if !router.models.is_empty() => {
            print(&results::table(&router.models), &lines)
        }
        (Format::Text, _) => print("", &lines),
    }
    conclude(Verdict::of(&judgement), &lines, guard.env)
}

/// Shows several results, and returns the status of the worst.
#[allow(dead_code)]
pub fn show_several(results: &[Named], format: Format, env: &Env) -> ExitCode {
    match format {
        Format::Json => terminal::print_json(&json::Report::of_several(results)),
        Format::Text => print(&results::table(results), &results::lines(results, Occasion::Check)),
    }
    conclude(results::worst(results), &results::lines(results, Occasion::DryRun), env)
}

fn print(tables: &str, lines: &[String]) {
    terminal::print(tables);
    lines.iter().for_each(|line| terminal::print(format_args!("{}\n", terminal::plain(line))));
}

fn conclude(verdict: Verdict, summary: &[String], env: &Env) -> ExitCode {
    if env.text("GITHUB_ACTIONS") == Some("true") {
        annotation::line(verdict, summary).into_iter().for_each(terminal::say_styled);
    }
    ExitCode::from(match verdict {
        Verdict::Fits => 0,
        Verdict::Adjusted => 1,
        Verdict::Refused => 3,
        Verdict::Unknown => CANNOT_TELL,
    })
}

pub fn dry_run(guard: &Guard) -> ExitCode {
    let judgement = judge(guard);
    report::tell(guard, &judgement, Occasion::DryRun);
    let command = match &judgement {
        Judgement::Judged(judged) if judged.is_refused() => return Failure::REFUSED.into(),
        Judgement::Judged(judged) if judged.is_binding() => Some(judged.rewrite.command.clone()),
        Judgement::Router(router) => super::launch::router::prepare(guard, router),
        _ => None,
    };
    terminal::print_bytes(&[command.as_ref().unwrap_or(&guard.typed).shell_line().as_slice(), b"\n"].concat());
    ExitCode::SUCCESS
}
