//! Model files in, descriptions out. Only headers are read.

mod architecture;
pub mod checkpoint;
mod describe;
mod description;
pub mod gguf;
pub mod hub;
pub mod source;

pub use architecture::State;
pub use description::{Block, Encoder, Model, Span, TensorRole};
