pub mod fake_tool;
pub mod gguf;
pub mod process;
mod sandbox;
pub mod server;

pub use sandbox::{Run, Sandbox, compile_c};
