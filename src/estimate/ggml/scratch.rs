//! The GPU backend's pool of temporary memory. It is in no log, grows as the context fills, and keeps its peak.

use super::cache::CELL_STEP;
use super::graph::{Step, Work};
use super::widths::{Attention, Matrices};
use crate::machine::{Backend, Gpu, Vendor};
use crate::model::Span;
use crate::size::MIB;

/// The driver rounds each allocation up to this.
pub(super) const GRANULE: f64 = 2.0 * MIB as f64;
/// Weights, up to three caches, the compute buffer and the pool.
const ALLOCATIONS: f64 = 6.0;
/// With `-sm tensor`, as `ggml_cuda_ar_pipeline_init` logs it.
const EXCHANGE_BYTES: f64 = 34.0 * MIB as f64;
/// For a card whose count is unknown: the RTX PRO 6000's, the highest in `machine/cards.rs`.
const MOST_MULTIPROCESSORS: u32 = 188;

/// ROCm's pool allocates this much more than it is asked for (`ggml_cuda_pool_leg` in ggml-cuda.cu).
const LOOK_AHEAD: f64 = 1.05;
/// A small request can take a larger buffer from that pool, which a flush then cannot free. It cost up to 24 MiB in
/// `tests/lab/measured_backends.jsonl`.
const OVERSIZED_BUFFERS: f64 = 32.0 * MIB as f64;
/// Vulkan's partial sums, which it keeps only where a product has too few tiles to fill the card.
const VULKAN_PARTIAL_SUMS: f64 = 8.0 * MIB as f64;

pub(super) fn pool(step: &Step, work: &Work, gpu: &Gpu) -> f64 {
    ALLOCATIONS * GRANULE
        + match gpu.backend() {
            Backend::Vulkan => vulkan_buffers(step, work),
            Backend::Rocm if step.engine.flushes_pool => LOOK_AHEAD * hungriest(step, work, gpu) + OVERSIZED_BUFFERS,
            Backend::Rocm => LOOK_AHEAD * hungriest(step, work, gpu) + outgrown(step, work),
            _ => hungriest(step, work, gpu),
        }
}

/// What a pool that frees nothing is left with once the context has filled: a buffer for each size that attention
/// outgrew. Sizes rise by a step of cells at first, and by the look-ahead once that is more.
fn outgrown(step: &Step, work: &Work) -> f64 {
    let copies = |span: Span| (step.caches.cells(span) / CELL_STEP as f64 / 2.0).min(1.0 / (LOOK_AHEAD - 1.0));
    let last = |span, shape: Attention| match (step.flash, step.converts_cache) {
        (false, _) => step.floats(shape.heads * step.caches.cells(span)) / 2.0,
        (true, true) => step.caches.bytes_as_f16(span, shape),
        (true, false) => 0.0,
    };
    let grows = work.attention && step.widths.cached;
    if grows { step.most(|span, shape| LOOK_AHEAD * copies(span) * last(span, shape)) } else { 0.0 }
}

/// Vulkan has no pool, but a buffer for each side of a product, which keeps its peak (`prealloc_x` and `prealloc_y`
/// in ggml-vulkan.cpp). Cards with matrix cores take their inputs as f16.
fn vulkan_buffers(step: &Step, work: &Work) -> f64 {
    let unpacks = work.attention && if step.flash { step.converts_cache_apart } else { step.widths.cached };
    let cache = if unpacks { step.most(|span, shape| step.caches.bytes_as_f16(span, shape)) } else { 0.0 };
    let scores = if work.attention && !step.flash { step.scores() / 2.0 } else { 0.0 };
    let inputs = 2.0 * step.caches.batch * step.widths.matrices.quantised_inputs.max(step.widths.embedding);
    cache + scores.max(inputs) + VULKAN_PARTIAL_SUMS
}

/// One operation runs at a time, so a pool that reuses its memory is as large as the largest one needs.
fn hungriest(step: &Step, work: &Work, gpu: &Gpu) -> f64 {
    let attention = if work.attention { attention(step, gpu) } else { 0.0 };
    let exchange = if work.shares_rows { step.floats(step.widths.matrices.sides) } else { 0.0 };
    let head = if work.logits { multiplication(step, &step.widths.head, gpu) } else { 0.0 };
    // Each round has a buffer of its own for the other GPU's part (ggml-backend-meta.cpp).
    let part = step.floats(step.widths.embedding.max(step.widths.routed.results));
    let summing = if work.summing_rounds > 0 { EXCHANGE_BYTES + f64::from(work.summing_rounds) * part } else { 0.0 };
    blas_workspace(step, gpu)
        + summing
        + (multiplication(step, &step.widths.matrices, gpu) + exchange).max(attention).max(head)
}

/// 32 MiB from Hopper on (`cublas_workspace_sizes` in ggml-cuda/common.cuh).
fn blas_workspace(step: &Step, gpu: &Gpu) -> f64 {
    let mib = match gpu.capability {
        _ if !step.engine.owns_blas_workspace || gpu.vendor != Vendor::Nvidia => 0,
        Some(..90) => 4,
        _ => 32,
    };
    (mib * MIB) as f64
}

fn multiprocessors(gpu: &Gpu) -> f64 {
    gpu.multiprocessors.unwrap_or(MOST_MULTIPROCESSORS).into()
}

/// How a card may have to multiply a batch by a quantised matrix.
#[derive(Clone, Copy, PartialEq)]
enum Arithmetic {
    /// As it is, on integer tensor cores.
    Integer,
    /// Unpacked whole to f16. Turing does so in builds that were not compiled for it.
    Half,
    /// Unpacked whole to f32, on a card that is slow at f16.
    Single,
}

impl Arithmetic {
    fn of(gpu: &Gpu) -> Self {
        match (gpu.vendor, gpu.capability) {
            (Vendor::Nvidia, Some(60 | 70..80)) | (Vendor::Amd, _) => Self::Half,
            (Vendor::Nvidia, Some(..70)) => Self::Single,
            _ => Self::Integer,
        }
    }
}

fn multiplication(step: &Step, matrices: &Matrices, gpu: &Gpu) -> f64 {
    let batch = step.caches.batch;
    // Inputs become 8-bit blocks of 36 bytes for 32, and each multiprocessor has a tile of partial sums.
    let integer = batch * matrices.quantised_inputs * 36.0 / 32.0 + multiprocessors(gpu) * 128.0 * 128.0 * 4.0;
    integer.max(match Arithmetic::of(gpu) {
        // Vega 20, RDNA2 and RDNA4 never unpack a matrix (`ggml_cuda_should_use_mmq`).
        _ if step.engine.lean_graph && matches!(gpu.card.gfx, Some(90006 | 103_000..110_000 | 120_000..130_000)) => {
            2.0 * (matrices.unpacked_elements + batch * matrices.float_sides)
        }
        Arithmetic::Integer => 2.0 * (matrices.unpacked_elements + batch * matrices.float_sides),
        Arithmetic::Half => 2.0 * (matrices.elements + batch * matrices.sides) + step.floats(matrices.expert_sides),
        Arithmetic::Single => 4.0 * matrices.elements + step.floats(matrices.expert_sides),
    })
}

fn attention(step: &Step, gpu: &Gpu) -> f64 {
    if !step.flash {
        if Arithmetic::of(gpu) == Arithmetic::Single {
            // The scores stay in f32. Keys or values are gathered, and a head of them is converted.
            let queries = step.most(|_, shape| step.floats(shape.queries));
            return queries + step.most(|span, shape| step.caches.bytes_as_f16(span, shape)) * 1.5;
        }
        // The scores in f16, to match a cache, and the queries or the answers beside them.
        let scores = if step.widths.cached { step.scores() } else { 0.0 };
        return (scores + step.most(|_, shape| step.floats(shape.queries))) / 2.0;
    }
    step.most(|span, shape| {
        let converted =
            if step.converts_cache && !step.engine.lean_graph { step.caches.bytes_as_f16(span, shape) } else { 0.0 };
        converted + partial_rows(step, gpu, shape.heads) * 4.0 * (shape.value_size + 4.0)
    })
}

/// How many partial answers flash attention keeps, each as wide as one head's values.
fn partial_rows(step: &Step, gpu: &Gpu, heads: f64) -> f64 {
    // Tensor-core kernels keep two tiles of 64 rows on each multiprocessor. Older ones divide each row's cells.
    let (tiles, rows) = (128.0 * multiprocessors(gpu), (step.caches.batch + 63.0) * heads);
    let divided = (4.0 * rows).max(8.0 * tiles);
    match (step.engine.lean_flash_scratch, gpu.capability) {
        (true, _) if Arithmetic::of(gpu) == Arithmetic::Integer => tiles,
        (true, _) | (false, Some(..70)) => divided,
        // Old builds take eight times as much; and before Ada they may keep a tile for every 64 rows.
        (false, Some(89..)) => 8.0 * tiles,
        (false, _) => 8.0 * tiles.max(rows),
    }
}
