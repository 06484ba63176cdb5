//! What a process pays for using a GPU at all.

use crate::machine::Gpu;
use crate::size::MIB;

/// The bare driver context: what a tool already misses when it first reads the free memory.
pub fn context(gpu: &Gpu) -> u64 {
    u64::from(gpu.multiprocessors.unwrap_or(188)) * 9 * MIB / 2
}

/// The context, with loaded kernels, library workspaces and graphs.
pub fn allowance(gpu: &Gpu) -> u64 {
    context(gpu) + 128 * MIB
}
