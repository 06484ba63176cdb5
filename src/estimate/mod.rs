//! Settings and a model in, bytes per device out. Pure: nothing here reads the machine or a file.

pub mod ggml;
pub mod paged;
pub mod runtime;
pub mod speed;
