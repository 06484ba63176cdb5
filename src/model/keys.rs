//! A header's keys under the name of its architecture.

use anyhow::{Result, ensure};

use super::gguf::Metadata;

/// For widths, head counts and vocabularies; the largest real one is a vocabulary of 262208.
const MAX_DIMENSION: u64 = 1 << 24;
/// llama.cpp's own writer stores "unspecified", which is -1, unsigned.
const UNSPECIFIED: u64 = u32::MAX as u64;

#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn full(self, key: &str) -> String {
        [self.architecture, key].join(".")
    }

    pub fn number(self, key: &str) -> Option<u64> {
        self.metadata.number(&self.full(key))
    }

    /// Whether a key whose value no formula needs turns something on.
    pub fn is_set(self, key: &str) -> bool {
        !matches!(self.number(key), None | Some(0 | UNSPECIFIED))
    }

    pub fn list(self, key: &str) -> Option<&'a [u32]> {
        self.metadata.numbers(&self.full(key))
    }

    pub fn size_or(self, key: &str, default: u64) -> Result<u64> {
        self.bounded(key, self.number(key).unwrap_or(default))
    }

    pub fn size(self, key: &str) -> Result<u64> {
        self.size_or(key, 0)
    }

    /// A key that holds one value for all blocks, or one for each.
    pub fn per_block(self, key: &str, count: usize) -> Result<Option<Vec<u64>>> {
        let Some(list) = self.list(key) else {
            return self.number(key).map(|number| Ok(vec![self.bounded(key, number)?; count])).transpose();
        };
        let value = |index| self.bounded(key, list.get(index).copied().unwrap_or(0).into());
        (0..count).map(value).collect::<Result<_>>().map(Some)
    }

    pub fn bounded(self, key: &str, number: u64) -> Result<u64> {
        ensure!(number <= MAX_DIMENSION, "{} is {number}, above the limit of {MAX_DIMENSION}", self.full(key));
        Ok(number)
    }
}
