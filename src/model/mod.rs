//! Model files in, descriptions out. Only headers are read.

mod architecture;
pub mod checkpoint;
mod describe;
mod description;
mod encoder;
pub mod file_name;
pub mod gguf;
pub mod hub;
mod keys;
mod memory;
pub mod source;

pub use description::{Block, Model, SideCache, Span, State, TensorRole};
pub use encoder::Encoder;
