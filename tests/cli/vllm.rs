//! `vllm serve`. The fixtures hold the answers of the real vLLM 0.33.0; `regenerate.py` beside them asks it again.

mod checkpoint;
mod inputs;
mod oracle;
mod plans;
