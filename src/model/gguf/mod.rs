//! GGUF headers.

use anyhow::{Result, bail};

use super::Model;
use super::source::Source;

/// A metadata value given on the command line in place of the file's.
#[derive(Clone, Debug, PartialEq)]
pub enum Replacement {
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(String),
}

/// Reads the header of a model, and of each further shard.
pub fn read(source: &Source, _replacements: &[(String, Replacement)]) -> Result<Model> {
    bail!("{source}: not supported")
}
