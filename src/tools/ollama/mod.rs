//! `ollama`.

use super::{Habits, Tool};

pub static TOOL: Tool = Tool {
    name: "ollama",
    recognises: |command| command.name() == "ollama",
    read: |_, _| anyhow::bail!("ollama is not supported"),
    habits: |_| Habits::default(),
    secret_flags: &[],
};
