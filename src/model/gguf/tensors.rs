//! A header's list of tensors, and their sizes.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::metadata::name;
use super::stream::Stream;
use crate::model::TensorRole;
use crate::order::Order as _;
use crate::size::{Size, TIB};

/// For all shards together. The largest models have about 2000.
pub const MAX_TENSORS: u64 = 1 << 16;
/// ggml itself stops at 64.
const MAX_NAME_BYTES: usize = 256;
/// The largest models take 2 TiB. `MAX_TENSORS` of this size still add up within a `u64`.
const MAX_DATA_BYTES: u64 = 64 * TIB;
/// Forks gave the ids from here on to other types than ggml did, so a file's offsets decide their sizes.
const FIRST_CONTESTED_TYPE: u32 = 42;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The length of a row comes first.
    pub shape: [u64; 4],
    pub bytes: u64,
    pub role: TensorRole,
    kind: u32,
    offset: u64,
}

impl Tensor {
    pub(super) fn parse(stream: &mut Stream) -> Result<Self> {
        let name = name(stream, MAX_NAME_BYTES)?;
        let mut shape = [1; 4];
        for length in dimensions(&mut shape, stream.u32()? as usize, &name)? {
            *length = stream.u64()?;
        }
        Self::new(name, shape, stream.u32()?, stream.u64()?)
    }

    /// From a server's account of a file, which names the type.
    pub fn listed(name: &str, type_name: &str, lengths: &[u64]) -> Result<Self> {
        let row = TYPES.iter().find(|row| row.1.eq_ignore_ascii_case(type_name));
        let kind = row.with_context(|| format!("tensor {name} has the unknown type {type_name}"))?.0;
        let mut shape = [1; 4];
        dimensions(&mut shape, lengths.len(), name)?.copy_from_slice(lengths);
        Self::new(name.into(), shape, kind, 0)
    }

    fn new(name: String, shape: [u64; 4], kind: u32, offset: u64) -> Result<Self> {
        // An empty dimension counts as 1, so that it cannot hide a huge one.
        let extent = shape.iter().fold(1u64, |product, &length| product.saturating_mul(length.max(1)));
        let within = extent <= MAX_DATA_BYTES / 8 && offset <= MAX_DATA_BYTES;
        ensure!(within, "tensor {name} lies beyond the limit of {}", Size(MAX_DATA_BYTES));
        let mut tensor = Self { role: TensorRole::named(&name), name, shape, bytes: 0, kind, offset };
        tensor.bytes = block(kind).map_or(0, |(elements, bytes)| tensor.elements().div_ceil(elements) * bytes);
        Ok(tensor)
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// How many elements of a row are quantised together.
    pub fn block_length(&self) -> u64 {
        block(self.kind).map_or(1, |(elements, _)| elements)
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

fn dimensions<'a>(shape: &'a mut [u64; 4], rank: usize, name: &str) -> Result<&'a mut [u64]> {
    shape.get_mut(..rank).with_context(|| format!("tensor {name} has {rank} dimensions, above the limit of 4"))
}

/// Whether the last entry was cut short by zeros, after its name. ggml takes tensors only in the order of their data.
pub fn ends_out_of_order(tensors: &[Tensor]) -> bool {
    matches!(tensors, [.., before, last] if last.offset < before.offset + before.elements().min(1))
}

/// Forks and newer releases add types. Such a tensor reaches to the next one, or to the end of the file's data.
pub fn size_unknown_types(tensors: &mut [Tensor], data_bytes: u64) {
    if tensors.iter().all(|tensor| tensor.kind < FIRST_CONTESTED_TYPE && block(tensor.kind).is_some()) {
        return;
    }
    tensors.order_by(|tensor| tensor.offset);
    let (mut densities, count) = (HashMap::new(), tensors.len());
    for index in 0..count {
        let next = tensors.get(index + 1).map_or(data_bytes.min(MAX_DATA_BYTES), |next| next.offset);
        let tensor = &mut tensors[index];
        let is_last_or_settled = index + 1 == count || tensor.kind < FIRST_CONTESTED_TYPE;
        if is_last_or_settled && block(tensor.kind).is_some() && !densities.contains_key(&tensor.kind) {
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

/// The elements and the bytes in one block of a type.
fn block(kind: u32) -> Option<(u64, u64)> {
    TYPES.iter().find(|row| row.0 == kind).map(|&(_, _, elements, bytes)| (elements, bytes))
}

/// Id, name, and a block's elements and bytes. Ollama first gave MXFP4 the id 4.
/// From `type_traits` in ggml.c.
const TYPES: &[(u32, &str, u64, u64)] = &[
    (0, "F32", 1, 4),
    (1, "F16", 1, 2),
    (2, "Q4_0", 32, 18),
    (3, "Q4_1", 32, 20),
    (4, "MXFP4", 32, 17),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (8, "Q8_0", 32, 34),
    (9, "Q8_1", 32, 36),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144),
    (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210),
    (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
    (42, "Q2_0", 64, 18),
    (43, "F8_E4M3", 1, 1),
];
