//! What one guard tells the next through the environment, when a wrapper script leads back to vramguard.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use super::{Failure, Program};
use crate::command::CommandLine;
use crate::env::Env;
use crate::uv;

const DEPTH: &str = "VRAMGUARD_DEPTH";
const CHECKED: &str = "VRAMGUARD_CHECKED";
/// Far more guards than anyone stacks on purpose.
const MAX_DEPTH: u32 = 20;

/// Counts this guard, so that a loop through a script or a copy of our binary ends.
pub fn descend(executable: PathBuf, typed: &CommandLine, env: &Env) -> Result<Program, Failure> {
    let mut program = Program { executable, command: typed.clone() };
    let depth: u32 = env.text(DEPTH).and_then(|text| text.parse().ok()).unwrap_or(0);
    if depth >= MAX_DEPTH {
        let message = format!(
            "{} keeps calling vramguard again; remove it, or make it call the real tool by its full path",
            program.executable.display()
        );
        return Err(Failure { status: Failure::REFUSED, message });
    }
    program.command.env.insert(DEPTH.into(), Some((depth + 1).to_string().into()));
    Ok(program)
}

/// Spares this command a second check. Any other that the tool goes on to launch is still guarded.
pub fn mark_checked(tool: &str, command: &mut CommandLine) {
    command.env.insert(CHECKED.into(), Some(fingerprint(tool, command).into()));
}

pub fn is_checked(tool: &str, command: &CommandLine, env: &Env) -> bool {
    env.text(CHECKED).is_some_and(|mark| mark == fingerprint(tool, command))
}

/// Without the program, which each wrapper spells in its own way.
fn fingerprint(tool: &str, command: &CommandLine) -> String {
    let mut hasher = DefaultHasher::new();
    let run = uv::Run::of(command);
    (tool, &run.as_ref().map_or(command, |run| &run.command).args).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
