//! `lms`.

use super::{Habits, Tool};

pub static TOOL: Tool = Tool {
    name: "lms",
    recognises: |command| command.name() == "lms",
    read: |_, _| anyhow::bail!("lms is not supported"),
    habits: |_| Habits::default(),
    secret_flags: &[],
};
