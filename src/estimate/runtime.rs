//! What a process pays for using a GPU at all. The figures bound what users of real cards have published.

use crate::machine::{Gpu, Vendor};
use crate::size::{KIB, MIB};

/// For a card of unknown size: above the largest context reported, 555 MiB on an RTX PRO 6000.
const DEAREST_CUDA_CONTEXT: u64 = 640 * MIB;

/// The bare driver context: what a tool already misses when it first reads the free memory.
pub fn context(gpu: &Gpu) -> u64 {
    match gpu.vendor {
        Vendor::Nvidia => gpu.multiprocessors.map_or(DEAREST_CUDA_CONTEXT, |count| cuda_context(count, gpu.capability)),
        // The one report is of 90 MiB.
        Vendor::Amd => 128 * MIB,
        Vendor::Apple => 0,
    }
}

/// The context, with loaded kernels, library workspaces and graphs.
pub fn allowance(gpu: &Gpu) -> u64 {
    context(gpu)
        + match gpu.vendor {
            // A loaded model is reported to add up to 136 MiB beyond its buffers; the rest is for graphs.
            // Nothing is published for Metal, so it is charged the same.
            Vendor::Nvidia | Vendor::Apple => 192 * MIB,
            Vendor::Amd => outgrown_scratch(gpu),
        }
}

/// ROCm builds keep the scratch buffers that they outgrow: about 500 MiB over a very long prompt.
pub fn outgrown_scratch(gpu: &Gpu) -> u64 {
    if gpu.vendor == Vendor::Amd { 512 * MIB } else { 0 }
}

/// Mostly a stack for each thread that the card can hold at once, so it grows with the multiprocessors.
fn cuda_context(multiprocessors: u32, capability: Option<u32>) -> u64 {
    let each = match capability {
        Some(120..) => 3 * MIB,
        Some(75 | 86..=89) => 3584 * KIB,
        // Data-centre and older chips hold 2048 threads to those cards' 1536.
        _ => 3584 * KIB * 4 / 3,
    };
    (32 * MIB + u64::from(multiprocessors) * each).next_multiple_of(MIB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_context_covers_each_published_figure_by_at_most_64_mib() {
        let published = [
            ("RTX 3060", 86, 28, 119),
            ("RTX 4060 Ti", 89, 34, 107),
            ("RTX 4070", 89, 46, 169),
            ("RTX 3090", 86, 82, 264),
            ("RTX 3090 Ti", 86, 84, 281),
            ("RTX 4090", 89, 128, 472),
            ("RTX 5090", 120, 170, 506),
            ("RTX PRO 6000", 120, 188, 555),
        ];
        for (name, capability, count, mib) in published {
            let gpu = Gpu { capability: Some(capability), multiprocessors: Some(count), ..Gpu::default() };
            assert!((mib..=mib + 64).contains(&(context(&gpu) / MIB)), "{name}");
            assert!(allowance(&gpu) < allowance(&Gpu::default()), "{name}");
        }
    }
}
