//! `vllm serve`. The fixtures hold the answers of the real vLLM; `regenerate.py` beside them asks it again.

pub mod checkpoint;
mod commands;
mod inputs;
mod oracle;
mod parallel;
mod plans;
mod remarks;
mod repositories;
mod uv;
