//! What a process pays for using a GPU at all. The figures bound what users of real cards have published.

use crate::machine::{Backend, Gpu};
use crate::size::{KIB, MIB};

/// For a card of unknown size: above the largest context reported, 555 MiB on an RTX PRO 6000.
const LARGEST_CUDA_CONTEXT: u64 = 640 * MIB;
/// Users report 158 to 202 MiB before a model loads.
const ROCM_CONTEXT: u64 = 208 * MIB;
/// What is left of the 238 and 251 MiB that were reported on an RTX 3090 and an L4, once `LOADED` is taken off.
const VULKAN_CONTEXT: u64 = 64 * MIB;
/// On CUDA a loaded model is reported to add up to 136 MiB beyond its buffers; the rest is for graphs.
/// Nothing is published for Metal, so it is charged the same.
const LOADED: u64 = 192 * MIB;

/// The bare driver context: what a tool already misses when it first reads the free memory.
pub fn context(gpu: &Gpu) -> u64 {
    match gpu.backend() {
        Backend::Cuda => gpu.multiprocessors.map_or(LARGEST_CUDA_CONTEXT, |count| cuda_context(count, gpu.capability)),
        Backend::Rocm => ROCM_CONTEXT,
        Backend::Vulkan => VULKAN_CONTEXT,
        Backend::Metal => 0,
    }
}

/// The context, with loaded kernels, library workspaces and graphs.
pub fn allowance(gpu: &Gpu) -> u64 {
    context(gpu) + LOADED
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
    use crate::machine::Vendor;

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

    #[test]
    fn the_allowance_covers_what_loaded_servers_held_beyond_their_buffers_by_at_most_192_mib() {
        let cuda =
            |capability, count| Gpu { capability: Some(capability), multiprocessors: Some(count), ..Gpu::default() };
        let rocm = Gpu { vendor: Vendor::Amd, ..Gpu::default() };
        let published = [
            ("RTX 3090", cuda(86, 82), 330),
            ("RTX 4070 Laptop", cuda(89, 36), 227),
            ("RTX PRO 6000", cuda(120, 188), 749),
            ("RTX 3090 on Vulkan", Gpu { via_vulkan: true, ..cuda(86, 82) }, 238),
            ("L4 on Vulkan", Gpu { via_vulkan: true, ..cuda(89, 58) }, 251),
            ("MI50", rocm.clone(), 253),
            ("Radeon APU", rocm.clone(), 313),
        ];
        for (name, gpu, mib) in published {
            assert!((mib..=mib + 192).contains(&(allowance(&gpu) / MIB)), "{name}");
        }
        assert!((202..=158 + 64).contains(&(context(&rocm) / MIB)));
    }
}
