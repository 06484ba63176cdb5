//! `llama-server`.

use super::{Habits, Tool};

pub static TOOL: Tool = Tool {
    name: "llama-server",
    recognises: |command| command.name() == "llama-server",
    read: |_, _| anyhow::bail!("llama-server is not supported"),
    habits: |_| Habits::default(),
    secret_flags: &[],
};
