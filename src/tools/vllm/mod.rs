//! `vllm`.

use super::{Habits, Tool};

pub static TOOL: Tool = Tool {
    name: "vllm",
    recognises: |command| command.name() == "vllm",
    read: |_, _| anyhow::bail!("vllm is not supported"),
    habits: |_| Habits::default(),
    secret_flags: &[],
};
