//! The GPU backend's pool of temporary memory. It is in no log, grows as the context fills, and keeps its peak.

use super::graph::{Step, Work};
use crate::machine::{Gpu, Vendor};
use crate::size::MIB;

/// The driver rounds each allocation up to this.
pub(super) const GRANULE: f64 = 2.0 * MIB as f64;
/// Weights, up to three caches, the compute buffer and the pool.
const ALLOCATIONS: f64 = 6.0;
/// For a card that does not say: the largest one sold.
const MOST_MULTIPROCESSORS: u32 = 188;

/// One operation runs at a time, so the pool is as large as the hungriest.
pub(super) fn pool(step: &Step, work: &Work, gpu: &Gpu) -> f64 {
    let attention = if work.attention { attention(step, gpu) } else { 0.0 };
    ALLOCATIONS * GRANULE + multiplication(step, gpu).max(attention)
}

fn multiprocessors(gpu: &Gpu) -> f64 {
    gpu.multiprocessors.unwrap_or(MOST_MULTIPROCESSORS).into()
}

/// Bytes for each element of a matrix that the card unpacks whole, for want of integer tensor cores.
fn unpacked_size(gpu: &Gpu) -> Option<f64> {
    match (gpu.vendor, gpu.capability) {
        (Vendor::Nvidia, Some(..70)) => Some(4.0),
        (Vendor::Nvidia, Some(70..75)) | (Vendor::Amd, _) => Some(2.0),
        _ => None,
    }
}

fn multiplication(step: &Step, gpu: &Gpu) -> f64 {
    let (matrices, batch) = (&step.widths.matrices, step.caches.batch);
    if let Some(size) = unpacked_size(gpu) {
        return size * (matrices.elements + batch * matrices.sides);
    }
    // Inputs become 8-bit blocks of 36 bytes for 32, and each multiprocessor has a tile of partial sums.
    let integer = batch * matrices.quantised_inputs * 36.0 / 32.0 + multiprocessors(gpu) * 128.0 * 128.0 * 4.0;
    integer.max(2.0 * (matrices.unpacked_elements + batch * matrices.float_sides))
}

fn attention(step: &Step, gpu: &Gpu) -> f64 {
    if !step.flash {
        // The scores in f16, and the queries or the answers beside them.
        return (step.scores() + step.most(|_, shape| step.floats(shape.queries))) / 2.0;
    }
    step.most(|span, shape| {
        let converted =
            if step.converts_cache { step.caches.bytes_as_f16(span, shape.keys, shape.values) } else { 0.0 };
        // Partial answers: for two tiles of 64 rows on each multiprocessor, or on older kernels for every row.
        let (tiles, row) = (128.0 * multiprocessors(gpu), 4.0 * (shape.value_size + 4.0));
        let lean = step.quirks.lean_flash_scratch && unpacked_size(gpu).is_none();
        converted + if lean { tiles * row } else { 8.0 * tiles.max((step.caches.batch + 63.0) * shape.heads) * row }
    })
}
