//! A header's bytes, through a buffer of fixed size.

use std::io::{ErrorKind, Read};

use anyhow::{Result, bail, ensure};

use super::strings;
use crate::size::{MIB, Size};

/// For all shards together. The largest tokenizers in use take 16 MiB.
pub const MAX_HEADER_BYTES: u64 = 256 * MIB;

/// Small enough to stay in the processor's cache, and larger than anything that `take` is asked for.
const BUFFER_BYTES: usize = 64 * 1024;

pub struct Stream<'a> {
    reader: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// `buffer[start..end]` is read but not yet consumed.
    start: usize,
    end: usize,
    fetched: u64,
    limit: u64,
}

impl<'a> Stream<'a> {
    /// `limit` is what earlier shards left of `MAX_HEADER_BYTES`.
    pub fn new(reader: &'a mut dyn Read, limit: u64) -> Self {
        Self { reader, buffer: vec![0; BUFFER_BYTES], start: 0, end: 0, fetched: 0, limit }
    }

    pub fn position(&self) -> u64 {
        self.fetched - (self.end - self.start) as u64
    }

    pub fn take(&mut self, count: usize) -> Result<&[u8]> {
        while self.end - self.start < count {
            self.refill()?;
        }
        self.start += count;
        Ok(&self.buffer[self.start - count..self.start])
    }

    pub fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into()?))
    }

    pub fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.take(8)?.try_into()?))
    }

    pub fn skip(&mut self, mut count: u64) -> Result<()> {
        self.allow(count)?;
        while count > (self.end - self.start) as u64 {
            count -= (self.end - self.start) as u64;
            self.start = self.end;
            self.refill()?;
        }
        self.start += count as usize;
        Ok(())
    }

    /// Most of a header is a tokenizer's strings, and each length must be read to find the next.
    pub fn skip_strings(&mut self, mut count: u64) -> Result<()> {
        while count > 0 {
            let (bytes, strings) = strings::span(&self.buffer[self.start..self.end], count - 1);
            self.start += bytes;
            count -= strings;
            // The last string, or the one that crosses the end of the buffer.
            let length = self.u64()?;
            self.skip(length)?;
            count -= 1;
        }
        Ok(())
    }

    fn allow(&self, count: u64) -> Result<()> {
        let within = self.position().saturating_add(count) <= self.limit;
        ensure!(within, "the header is larger than the limit of {}", Size(MAX_HEADER_BYTES));
        Ok(())
    }

    fn refill(&mut self) -> Result<()> {
        self.allow(0)?;
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        match self.reader.read(&mut self.buffer[self.end..]) {
            Ok(0) => bail!("the file ends inside its header"),
            Ok(count) => {
                self.end += count;
                self.fetched += count as u64;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}
