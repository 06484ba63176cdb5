//! A header's keys and values. Only what a memory formula could read is kept.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use super::Replacement;
use super::stream::Stream;

/// Real files have under 100 keys, and names of under 100 bytes.
const MAX_KEYS: u64 = 2048;
const MAX_KEY_BYTES: usize = 1024;
/// The largest tokenizers have half a million merges.
const MAX_ARRAY_ITEMS: u64 = 1 << 24;
/// The deepest models have 126 blocks. A longer array cannot be a value for each block, so it is skipped.
pub const MAX_BLOCKS: u64 = 4096;
/// Longer text, such as a chat template, is skipped.
const KEPT_TEXT_BYTES: u64 = 256;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Debug, Default)]
pub struct Metadata(pub(super) HashMap<String, Value>);

#[derive(Debug)]
pub enum Value {
    /// An integer or a boolean. A negative one, which means "none" where it occurs, is 0.
    Number(u64),
    Numbers(Vec<u32>),
    Text(String),
    Skipped,
}

impl Metadata {
    pub fn parse(stream: &mut Stream, count: u64) -> Result<Self> {
        ensure!(count <= MAX_KEYS, "{count} metadata keys are above the limit of {MAX_KEYS}");
        let entry = |_| Ok((name(stream, MAX_KEY_BYTES)?, value(stream)?));
        (0..count).map(entry).collect::<Result<_>>().map(Self)
    }

    pub fn replace(&mut self, key: &str, replacement: &Replacement) {
        let value = match replacement {
            Replacement::Integer(number) => Value::Number(u64::try_from(*number).unwrap_or(0)),
            Replacement::Bool(flag) => Value::Number(u64::from(*flag)),
            Replacement::Text(text) => Value::Text(text.clone()),
            Replacement::Float(_) => Value::Skipped,
        };
        self.0.insert(key.into(), value);
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        if let Value::Number(number) = self.0.get(key)? { Some(*number) } else { None }
    }

    pub fn numbers(&self, key: &str) -> Option<&[u32]> {
        if let Value::Numbers(numbers) = self.0.get(key)? { Some(numbers) } else { None }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        if let Value::Text(text) = self.0.get(key)? { Some(text) } else { None }
    }
}

/// The name of a key or a tensor.
pub fn name(stream: &mut Stream, limit: usize) -> Result<String> {
    let length = stream.u64()?;
    ensure!(length <= limit as u64, "a name of {length} bytes is above the limit of {limit}");
    let name = text(stream, length)?;
    // A downloader may reserve the whole file first, and the zeros that it has yet to fill read as empty names.
    let is_blank = name.is_empty() || name.ends_with('\0');
    ensure!(!is_blank, "the header has zeros where a name should be; the download looks incomplete");
    Ok(name)
}

fn text(stream: &mut Stream, length: u64) -> Result<String> {
    Ok(String::from_utf8_lossy(stream.take(length as usize)?).into_owned())
}

fn value(stream: &mut Stream) -> Result<Value> {
    match stream.u32()? {
        STRING => match stream.u64()? {
            length @ ..=KEPT_TEXT_BYTES => text(stream, length).map(Value::Text),
            length => stream.skip(length).map(|()| Value::Skipped),
        },
        ARRAY => array(stream),
        kind => match Scalar::of(kind)? {
            Scalar { width, class: Class::Float } => stream.skip(width as u64).map(|()| Value::Skipped),
            scalar => Ok(Value::Number(scalar.decode(stream.take(scalar.width)?))),
        },
    }
}

fn array(stream: &mut Stream) -> Result<Value> {
    let (kind, count) = (stream.u32()?, stream.u64()?);
    ensure!(kind != ARRAY, "the metadata has an array of arrays, which no engine reads");
    ensure!(count <= MAX_ARRAY_ITEMS, "an array of {count} items is above the limit of {MAX_ARRAY_ITEMS}");
    if kind == STRING {
        return stream.skip_strings(count).map(|()| Value::Skipped);
    }
    let scalar = Scalar::of(kind)?;
    if count > MAX_BLOCKS || scalar.class == Class::Float {
        return stream.skip(count * scalar.width as u64).map(|()| Value::Skipped);
    }
    let items = stream.take(count as usize * scalar.width)?.chunks(scalar.width);
    Ok(Value::Numbers(items.map(|item| u32::try_from(scalar.decode(item)).unwrap_or(u32::MAX)).collect()))
}

#[derive(Clone, Copy)]
struct Scalar {
    width: usize,
    class: Class,
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Unsigned,
    Signed,
    Float,
}

impl Scalar {
    fn of(kind: u32) -> Result<Self> {
        let (width, class) = match kind {
            0 | 7 => (1, Class::Unsigned),
            1 => (1, Class::Signed),
            2 => (2, Class::Unsigned),
            3 => (2, Class::Signed),
            4 => (4, Class::Unsigned),
            5 => (4, Class::Signed),
            6 => (4, Class::Float),
            10 => (8, Class::Unsigned),
            11 => (8, Class::Signed),
            12 => (8, Class::Float),
            _ => bail!("the metadata has a value of unknown type {kind}"),
        };
        Ok(Self { width, class })
    }

    fn decode(self, bytes: &[u8]) -> u64 {
        let negative = self.class == Class::Signed && bytes[self.width - 1] >= 0x80;
        if negative { 0 } else { bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)) }
    }
}
