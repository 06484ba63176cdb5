//! What llama.cpp and the tools built on it have in common.

mod patterns;

use anyhow::Result;

pub use self::patterns::Patterns;
use crate::estimate::ggml::{Load, Spread};
use crate::model::Model;
use crate::model::gguf::{self, Replacement};
use crate::model::source::Source;
use crate::note::Note;
use crate::request::BatchLimits;

/// A shortened context is a round number, and so a multiple of the 256 cells in which a cache is allocated.
pub const CONTEXT_STEP: u64 = 1024;
/// `n_ubatch` in common/common.h.
pub const DEFAULT_BATCH: u32 = 512;
/// llama-server's `--cache-ram` and `--ctx-checkpoints` (common/common.h).
pub const DEFAULT_PROMPT_CACHE_MIB: u32 = 8192;
pub const DEFAULT_CHECKPOINTS: u32 = 32;
/// Below this, prompts slow down sharply for little memory.
const LEAST_BATCH: u32 = 128;

/// Reads a GGUF, with a note if it is incomplete.
pub fn read_model(source: &Source, replacements: &[(String, Replacement)], notes: &mut Vec<Note>) -> Result<Model> {
    read_sharded(source, &[], replacements, notes)
}

/// The same, with `shards` that lie elsewhere.
pub fn read_sharded(
    source: &Source,
    shards: &[Source],
    replacements: &[(String, Replacement)],
    notes: &mut Vec<Note>,
) -> Result<Model> {
    let model = gguf::read_with_shards(source, shards, replacements)?;
    notes.extend(model.incomplete.then(|| Note::Incomplete(source.to_string())));
    Ok(model)
}

/// An image must fit one batch.
pub fn batch_limits(load: &Load) -> BatchLimits {
    BatchLimits { default: DEFAULT_BATCH, least: if load.projector.is_some() { DEFAULT_BATCH } else { LEAST_BATCH } }
}

/// The blocks whose feed-forward weights can move to RAM by themselves. A model with experts moves those instead.
pub fn feed_forward_blocks(load: &Load) -> u32 {
    let is_dense = load.model.expert_blocks == 0 && load.model.tensors.iter().any(|it| it.is_dense_feed_forward());
    if is_dense && load.spread == Spread::Layers && !load.gpus.is_empty() { load.model.blocks.len() as u32 } else { 0 }
}

/// A device's name is a backend and a number, as in `CUDA1` or `Vulkan0`.
pub fn device_index(name: &str) -> Option<usize> {
    if name == "Metal" { Some(0) } else { name.trim_start_matches(|c: char| c.is_ascii_alphabetic()).parse().ok() }
}

pub fn buffer_is_ram(name: &str) -> bool {
    name.starts_with("CPU") || name.ends_with("_Host")
}

/// A list of `KEY=TYPE:VALUE`, or one such entry whose text holds commas.
pub fn replacements(text: &str) -> Option<Vec<(String, Replacement)>> {
    text.split(',').map(replacement).collect::<Option<_>>().or_else(|| Some(vec![replacement(text)?]))
}

fn replacement(entry: &str) -> Option<(String, Replacement)> {
    let (key, typed) = entry.split_once('=')?;
    let value = match typed.split_once(':')? {
        ("int", value) => Replacement::Integer(value.parse().ok()?),
        ("float", value) => Replacement::Float(value.parse().ok()?),
        ("bool", value) => Replacement::Bool(value.parse().ok()?),
        ("str", value) => Replacement::Text(value.to_owned()),
        _ => return None,
    };
    Some((key.to_owned(), value))
}
