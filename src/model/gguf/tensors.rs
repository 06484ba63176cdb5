//! A header's list of tensors, and their sizes.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::metadata::name;
use super::stream::Stream;
use crate::size::{Size, TIB};

/// For all shards together. The largest models have about 2000.
pub const MAX_TENSORS: u64 = 1 << 16;
/// ggml itself stops at 64.
const MAX_NAME_BYTES: usize = 256;
/// The largest models take 2 TiB. `MAX_TENSORS` of this size still add up within a `u64`.
const MAX_DATA_BYTES: u64 = 64 * TIB;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The length of a row comes first.
    pub shape: [u64; 4],
    pub bytes: u64,
    kind: u32,
    offset: u64,
}

impl Tensor {
    pub fn parse(stream: &mut Stream) -> Result<Self> {
        let name = name(stream, MAX_NAME_BYTES)?;
        let mut shape = [1; 4];
        let rank = stream.u32()? as usize;
        for length in shape.get_mut(..rank).with_context(|| format!("tensor {name} has {rank} dimensions"))? {
            *length = stream.u64()?;
        }
        let (kind, offset) = (stream.u32()?, stream.u64()?);
        // An empty dimension counts as 1, so that it cannot hide a huge one.
        let extent = shape.iter().fold(1u64, |product, &length| product.saturating_mul(length.max(1)));
        let within = extent <= MAX_DATA_BYTES / 8 && offset <= MAX_DATA_BYTES;
        ensure!(within, "tensor {name} lies beyond the limit of {}", Size(MAX_DATA_BYTES));
        let mut tensor = Self { name, shape, bytes: 0, kind, offset };
        tensor.bytes = block(kind).map_or(0, |(elements, bytes)| tensor.elements().div_ceil(elements) * bytes);
        Ok(tensor)
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn is_quantised(&self) -> bool {
        block(self.kind).is_none_or(|(elements, _)| elements > 1)
    }

    /// Whether CUDA can multiply a batch by it without first converting it to floats.
    pub fn has_integer_kernel(&self) -> bool {
        // IQ1_M, TQ1_0 and TQ2_0 have none.
        self.is_quantised() && !matches!(self.kind, 29 | 34 | 35)
    }

    /// Where its data ends, counted from the start of all data.
    pub fn end(&self) -> u64 {
        self.offset + self.bytes
    }
}

/// Forks and newer releases add types. Such a tensor reaches to the next one, or to the end of the file's data.
pub fn size_unknown_types(tensors: &mut [Tensor], data_bytes: u64) {
    if tensors.iter().all(|tensor| block(tensor.kind).is_some()) {
        return;
    }
    tensors.sort_by_key(|tensor| tensor.offset);
    let mut densities = HashMap::new();
    for index in 0..tensors.len() {
        let next = tensors.get(index + 1).map_or(data_bytes.min(MAX_DATA_BYTES), |next| next.offset);
        let tensor = &mut tensors[index];
        if block(tensor.kind).is_some() {
            continue;
        }
        let elements = tensor.elements().max(1) as f64;
        tensor.bytes = next.saturating_sub(tensor.offset);
        if tensor.bytes > 0 {
            densities.insert(tensor.kind, tensor.bytes as f64 / elements);
        } else {
            // The last tensor of a bare header: as dense as others of its type, or else as f16.
            tensor.bytes = ((elements * densities.get(&tensor.kind).unwrap_or(&2.0)) as u64).min(MAX_DATA_BYTES);
        }
    }
}

/// The elements and the bytes in one block of a ggml type. Id 42 is left out: forks disagree about it.
fn block(kind: u32) -> Option<(u64, u64)> {
    Some(match kind {
        0 | 26 => (1, 4),      // F32, I32
        1 | 25 | 30 => (1, 2), // F16, I16, BF16
        2 | 20 => (32, 18),    // Q4_0, IQ4_NL
        3 => (32, 20),         // Q4_1
        4 | 39 => (32, 17),    // MXFP4, which Ollama first numbered 4
        6 => (32, 22),         // Q5_0
        7 => (32, 24),         // Q5_1
        8 => (32, 34),         // Q8_0
        9 => (32, 36),         // Q8_1
        10 => (256, 84),       // Q2_K
        11 | 21 => (256, 110), // Q3_K, IQ3_S
        12 => (256, 144),      // Q4_K
        13 => (256, 176),      // Q5_K
        14 => (256, 210),      // Q6_K
        15 => (256, 292),      // Q8_K
        16 | 35 => (256, 66),  // IQ2_XXS, TQ2_0
        17 => (256, 74),       // IQ2_XS
        18 => (256, 98),       // IQ3_XXS
        19 => (256, 50),       // IQ1_S
        22 => (256, 82),       // IQ2_S
        23 => (256, 136),      // IQ4_XS
        24 => (1, 1),          // I8
        27 | 28 => (1, 8),     // I64, F64
        29 => (256, 56),       // IQ1_M
        34 => (256, 54),       // TQ1_0
        40 => (64, 36),        // NVFP4
        41 => (128, 18),       // Q1_0
        _ => return None,
    })
}
