//! `koboldcpp`.

use super::{Habits, Tool};

pub static TOOL: Tool = Tool {
    name: "koboldcpp",
    recognises: |command| command.name() == "koboldcpp",
    read: |_, _| anyhow::bail!("koboldcpp is not supported"),
    habits: |_| Habits::default(),
    secret_flags: &[],
};
