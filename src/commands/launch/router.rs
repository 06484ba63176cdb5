//! Starting a router, which loads nothing yet: it claims no VRAM, and is never refused.

use super::Launch;
use crate::command::CommandLine;
use crate::guard::{Guard, JudgedRouter};
use crate::report;
use crate::state::claims::Claims;
use crate::state::servers::Server;
use crate::terminal::say;

/// Stores its preset. `None`: that failed, so it runs as typed.
pub fn prepare(guard: &Guard, router: &JudgedRouter) -> Option<CommandLine> {
    let name = guard.typed.name();
    let explain =
        |error: &anyhow::Error| say(format!("running {name} as typed, as its preset cannot be kept: {error:#}"));
    router.prepare(guard.env).inspect_err(explain).ok()
}

/// Makes the planned command the one to run, and records it for `status`.
pub(super) fn adopt(launch: &mut Launch, router: &JudgedRouter) {
    let Some(command) = prepare(launch.guard, router) else { return };
    launch.typed.command.args = command.args;
    launch.typed.command.env.extend(command.env);
    let mut server = Server::current(launch.tool(), "router".into());
    server.changes = report::router::change_lines(router);
    // Without a claim, nothing can overtake it.
    let _ = Claims::default().stake(launch.guard.env, &server);
}
