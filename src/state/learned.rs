//! Shortfalls that earlier launches revealed: a file for each tool and model, with a figure for each card.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::env::Env;
use crate::note::Note;
use crate::size::{LARGEST, Size};
use crate::tools::{Job, Tool};

const UNSAFE_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// File systems allow 255 bytes.
const NAME_LIMIT: usize = 200;

#[derive(Default, Serialize, Deserialize)]
struct Shortfalls {
    /// Bytes, by the GPU's id.
    shortfall: BTreeMap<String, u64>,
}

/// Bytes to add to the estimate on each of the job's GPUs, with a note on the job where there are any.
pub fn recall(env: &Env, tool: &Tool, model: &str, job: &mut Job) -> Vec<u64> {
    let path = path(env, tool, model, job);
    let learned: Shortfalls = path.as_deref().and_then(super::load).unwrap_or_default();
    let on_gpu = |id| learned.shortfall.get(id).copied().filter(|&bytes| bytes <= LARGEST).unwrap_or(0);
    let bytes: Vec<u64> = job.loads.gpus().iter().map(|gpu| on_gpu(&gpu.id)).collect();
    if let (Some(&most @ 1..), Some(path)) = (bytes.iter().max(), path) {
        job.notes.push(Note::Info(format!(
            "the need includes {} learned from a launch that ran out of VRAM; to forget it, delete {}",
            Size(most),
            path.display()
        )));
    }
    bytes
}

/// Adds `bytes`, one figure for each of the job's GPUs, to what is known. Returns the file.
pub fn remember(env: &Env, tool: &Tool, model: &str, job: &Job, bytes: &[u64]) -> Result<PathBuf> {
    let path = path(env, tool, model, job).context("HOME is not set")?;
    let mut learned: Shortfalls = super::load(&path).unwrap_or_default();
    for (gpu, &bytes) in job.loads.gpus().iter().zip(bytes).filter(|(_, bytes)| **bytes > 0) {
        let known = learned.shortfall.entry(gpu.id.clone()).or_default();
        *known = known.saturating_add(bytes);
    }
    super::store(&path, learned).map(|()| path)
}

/// A file is known by its name and size, so that the learned follows it to another folder and misses a namesake.
fn path(env: &Env, tool: &Tool, model: &str, job: &Job) -> Option<PathBuf> {
    let by_file = |file: &PathBuf| Some(format!("{}-{}", file.file_name()?.display(), file.metadata().ok()?.len()));
    let model = job.file.as_ref().and_then(by_file).unwrap_or_else(|| model.into());
    let name = utf8_percent_encode(&model, UNSAFE_IN_NAMES).to_string();
    let name = &name[name.len().saturating_sub(NAME_LIMIT)..];
    Some(env.state_home()?.join(format!("vramguard/learned/{}-{name}.json", tool.name)))
}
