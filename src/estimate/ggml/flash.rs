//! Where flash attention works.

use super::Load;
use super::engine::Engine;
use crate::machine::Gpu;
use crate::model::{Block, State};
use crate::request::{CacheType, CacheTypes};

/// The CPU has a kernel for any head. Other backends are held to CUDA's list, which is the shortest.
pub(super) fn has_kernels(load: &Load) -> bool {
    let engine = load.engine;
    let runs = |block: &Block| load.gpus.iter().all(|gpu| takes_head(engine, gpu, block));
    load.model.rules.allows_flash && load.model.blocks.iter().filter(|block| block.attention.is_some()).all(runs)
}

fn takes_head(engine: Engine, gpu: &Gpu, block: &Block) -> bool {
    // The kernels for wide heads work on groups of heads that share their keys (ggml-cuda/fattn.cu).
    let group = block.heads / block.kv_heads.max(1);
    match (block.key_size, block.value_size) {
        (576 | 512, _) if group < 2 => false,
        (192, 128) if !group.is_multiple_of(8) => false,
        (320, 256) if !group.is_multiple_of(32) => false,
        (576, 512) => engine.general_flash_kernels || gpu.capability.is_none_or(|capability| capability >= 80),
        (192, 128) | (320, 256) => engine.uneven_flash_heads,
        (key, value) if key != value => false,
        (size, _) => takes_even_head(engine, size),
    }
}

/// For a head whose keys and values have one size.
pub(super) fn takes_even_head(engine: Engine, size: u64) -> bool {
    match size {
        64 | 80 | 96 | 112 | 128 | 256 => true,
        40 | 72 => engine.general_flash_kernels,
        512 => engine.wide_flash_heads,
        _ => false,
    }
}

/// Whether the scheduler gives a GPU the attention of a block on the CPU, so that `auto` turns flash attention off.
/// In older builds, attention sinks and short convolutions do that.
pub(super) fn strays_from_cpu(load: &Load) -> bool {
    let convolves = |block: &Block| block.recurrence.is_some_and(|state| state.kind == State::ShortConvolution);
    let convolutions_count = !load.engine.flashes_beside_convolutions;
    load.model
        .blocks
        .iter()
        .any(|block| block.sinks && !load.engine.flashes_beside_sinks || convolutions_count && convolves(block))
}

/// Stock GPU builds have kernels only for a few types, and the same one for keys and values.
pub(super) fn takes_cache(engine: Engine, cache: CacheTypes) -> bool {
    let usual = [CacheType::F16, CacheType::F32, CacheType::Q8_0, CacheType::Q4_0].contains(&cache.key);
    cache.key == cache.value && (usual || cache.key == CacheType::BF16 && engine.uneven_flash_heads)
}

/// Each head must be a whole number of the type's blocks of 32.
pub(super) fn can_quantise(load: &Load) -> bool {
    let mut caching = load.model.blocks.iter().filter(|block| block.caches).peekable();
    caching.peek().is_some()
        && caching.all(|block| block.key_size.is_multiple_of(32) && block.value_size.is_multiple_of(32))
        && has_kernels(load)
}
