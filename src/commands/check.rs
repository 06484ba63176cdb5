//! `vramguard check` and `--dry-run`: a verdict, and no server.

use std::process::ExitCode;
use std::time::Duration;

use crate::guard::{Circumstances, Guard, Judgement};
use crate::launch::Failure;
use crate::report::summary::{self, Occasion};
use crate::report::{self, Format, Verdict, annotation, breakdown, json};
use crate::terminal;

/// Nothing is waiting to start, so a slow network gets longer than it does at a launch.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(30);

fn judge(guard: &Guard) -> Judgement {
    guard.judge(&Circumstances { network_timeout: NETWORK_TIMEOUT, ..Circumstances::default() })
}

pub fn run(guard: &Guard, format: Format) -> ExitCode {
    let judgement = judge(guard);
    let verdict = Verdict::of(&judgement);
    let summary = || summary::lines(guard, &judgement, Occasion::Check);
    match format {
        Format::Json => terminal::print_json(&json::Report::new(guard, &judgement)),
        Format::Text => {
            if let Judgement::Judged(judged) = &judgement {
                terminal::print(breakdown::tables(judged));
            }
            summary().iter().for_each(|line| terminal::print(format_args!("{}\n", terminal::plain(line))));
        }
    }
    if guard.env.text("GITHUB_ACTIONS") == Some("true") {
        annotation::line(verdict, &summary()).into_iter().for_each(terminal::say_styled);
    }
    ExitCode::from(match verdict {
        Verdict::Fits => 0,
        Verdict::Adjusted => 1,
        Verdict::Refused => 3,
        Verdict::Unknown => 4,
    })
}

pub fn dry_run(guard: &Guard) -> ExitCode {
    let judgement = judge(guard);
    report::tell(guard, &judgement, Occasion::DryRun);
    let command = match &judgement {
        Judgement::Judged(judged) if judged.is_refused() => return Failure::REFUSED.into(),
        Judgement::Judged(judged) if judged.is_binding() => &judged.rewrite.command,
        _ => &guard.typed,
    };
    terminal::print_bytes(&[command.shell_line().as_slice(), b"\n"].concat());
    ExitCode::SUCCESS
}
