//! Model files in, descriptions out. Only headers are read.

pub mod checkpoint;
mod description;
pub mod gguf;
pub mod hub;
pub mod source;

pub use description::Model;
