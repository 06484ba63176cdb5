//! `vramguard TOOL ARGS…`.

use std::process::ExitCode;
use std::time::Duration;

use crate::command::CommandLine;
use crate::env::Env;
use crate::guard::{Circumstances, Guard, Judgement};
use crate::launch::{Failure, Program, find, nesting};
use crate::report;

/// For headers on the network. The tool is about to download the whole model, so this much goes unnoticed.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn run(guard: &Guard) -> ExitCode {
    launch(guard).unwrap_or_else(|failure| failure.report())
}

/// For `VRAMGUARD=off`: runs the real tool, and reads no config or driver.
pub fn bypass(typed: &CommandLine, env: &Env) -> ExitCode {
    let program = find::locate(typed, None, env).and_then(|executable| {
        let mut program = Program { executable, command: typed.clone() };
        nesting::descend(&mut program, env).map(|()| program)
    });
    program.map_or_else(|failure| failure, |program| program.exec()).report()
}

fn launch(guard: &Guard) -> Result<ExitCode, Failure> {
    let executable = match &guard.executable {
        Some(found) => found.clone(),
        None => find::locate(&guard.typed, guard.options.path.as_deref(), guard.env)?,
    };
    let mut program = Program { executable, command: guard.typed.clone() };
    nesting::descend(&mut program, guard.env)?;
    let tool = guard.tool.map_or("", |tool| tool.name);
    if find::is_guard(&guard.typed) || nesting::is_checked(tool, &guard.typed, guard.env) {
        return Err(program.exec());
    }
    let judgement = guard.judge(&Circumstances { patience: PATIENCE, ..Circumstances::default() });
    report::announce(guard, &judgement);
    if let Judgement::Judged(judged) = judgement
        && !(judged.options.force || judged.job.advisory)
    {
        if judged.outcome.is_err() {
            return Ok(ExitCode::from(Failure::REFUSED));
        }
        program.command.args = judged.rewrite.command.args;
        program.command.env.extend(judged.rewrite.command.env);
    }
    nesting::mark_checked(tool, &mut program.command);
    Err(program.exec())
}
