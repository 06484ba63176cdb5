//! Finds the real tool, and runs it.

pub mod find;
