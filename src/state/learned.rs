//! Shortfalls that earlier launches revealed.

use crate::env::Env;
use crate::tools::{Job, Tool};

/// Bytes to add to the estimate on each of the job's GPUs, with a note on the job where there are any.
pub fn recall(_env: &Env, _tool: &Tool, job: &mut Job) -> Vec<u64> {
    vec![0; job.request.gpus.len()]
}
