//! GGUF headers.

mod metadata;
mod stream;
mod strings;
mod tensors;

use std::io::Read;

use anyhow::{Context, Result, ensure};

pub use self::metadata::Value;
pub(super) use self::metadata::{MAX_BLOCKS, Metadata};
use self::stream::{MAX_HEADER_BYTES, Runs, Stream};
pub use self::tensors::Tensor;
use self::tensors::{MAX_TENSORS, size_unknown_types};
use super::source::Source;
use super::{Model, describe};
use crate::env::Env;
use crate::{cache, files};

/// Some publishers write a shard for each tensor.
const MAX_SHARDS: u64 = 8192;

/// A metadata value given on the command line in place of the file's.
#[derive(Clone, Debug, PartialEq)]
pub enum Replacement {
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(String),
}

/// Reads the header of a model, and of each further shard.
pub fn read(source: &Source, replacements: &[(String, Replacement)]) -> Result<Model> {
    let mut contents = Contents::default();
    let metadata = contents.add_file(source, &mut Runs::default())?;
    finish(source, replacements, contents, metadata)
}

/// The same, but it remembers where a local file's tokenizer lies, so that a later launch reads a tenth as much.
pub fn read_remembering(source: &Source, replacements: &[(String, Replacement)], env: &Env) -> Result<Model> {
    let Source::File(path) = source else { return read(source, replacements) };
    let known = cache::remember(env, "tokenizer", path, 0, || {
        let mut runs = Runs::default();
        Contents::default().add_file(source, &mut runs)?;
        Ok(runs.known)
    })?;
    let (mut file, mut contents) = (files::open(path)?, Contents::default());
    let (length, mut runs) = (file.metadata()?.len(), Runs { known, file: Some(file.try_clone()?) });
    let metadata = contents.add(&mut file, length, &mut runs).with_context(|| source.to_string())?;
    finish(source, replacements, contents, metadata)
}

fn finish(
    first: &Source,
    replacements: &[(String, Replacement)],
    mut contents: Contents,
    mut metadata: Metadata,
) -> Result<Model> {
    for name in other_shards(&first.file_name(), &metadata).with_context(|| first.to_string())? {
        contents.add_file(&first.sibling(&name), &mut Runs::default())?;
    }
    // An Ollama store keeps hundreds of these lists at once.
    contents.tensors.shrink_to_fit();
    for (key, replacement) in replacements {
        metadata.replace(key, replacement);
    }
    describe::model(&metadata, contents).with_context(|| first.to_string())
}

/// Reads a single file that is already in memory.
pub fn parse(mut bytes: &[u8]) -> Result<Model> {
    let mut contents = Contents::default();
    let length = bytes.len() as u64;
    let metadata = contents.add(&mut bytes, length, &mut Runs::default())?;
    describe::model(&metadata, contents)
}

/// Describes a file that is out of reach, from a server's account of its keys and tensors.
pub fn from_listing(keys: impl IntoIterator<Item = (String, Value)>, tensors: Vec<Tensor>) -> Result<Model> {
    allow_tensors(tensors.len() as u64)?;
    let file_bytes = tensors.iter().map(|tensor| tensor.bytes).sum();
    describe::model(&Metadata(keys.into_iter().collect()), Contents { tensors, file_bytes, ..Contents::default() })
}

fn allow_tensors(count: u64) -> Result<()> {
    ensure!(count <= MAX_TENSORS, "{count} tensors are above the limit of {MAX_TENSORS}");
    Ok(())
}

/// What the shards read so far hold.
#[derive(Default)]
pub(super) struct Contents {
    pub tensors: Vec<Tensor>,
    pub file_bytes: u64,
    pub incomplete: bool,
    header_bytes: u64,
}

impl Contents {
    fn add_file(&mut self, source: &Source, runs: &mut Runs) -> Result<Metadata> {
        let mut file = source.open()?;
        self.add(&mut file.reader, file.length, runs).with_context(|| source.to_string())
    }

    fn add(&mut self, reader: &mut dyn Read, length: u64, runs: &mut Runs) -> Result<Metadata> {
        let stream = &mut Stream::new(reader, MAX_HEADER_BYTES.saturating_sub(self.header_bytes), runs);
        ensure!(length >= 4 && stream.take(4)? == b"GGUF", "not a GGUF file");
        let version = stream.u32()?;
        ensure!(version & 0xffff != 0 || version == 0, "a big-endian GGUF file is not supported");
        ensure!(matches!(version, 2 | 3), "GGUF version {version} is not supported");
        let (tensor_count, key_count) = (stream.u64()?, stream.u64()?);
        let first = self.tensors.len();
        allow_tensors(tensor_count.saturating_add(first as u64))?;

        let metadata = Metadata::parse(stream, key_count)?;
        for _ in 0..tensor_count {
            self.tensors.push(Tensor::parse(stream)?);
        }
        self.header_bytes += stream.position();

        let alignment = metadata.number("general.alignment").unwrap_or(32);
        ensure!(alignment.is_power_of_two() && alignment <= u32::MAX.into(), "{alignment} is not a valid alignment");
        let data_start = stream.position().next_multiple_of(alignment);
        let tensors = &mut self.tensors[first..];
        size_unknown_types(tensors, length.saturating_sub(data_start));
        let data_bytes = tensors.iter().map(Tensor::end).max().unwrap_or(0);
        self.incomplete |= data_bytes > length.saturating_sub(data_start);
        self.file_bytes += data_start + data_bytes.next_multiple_of(alignment);
        Ok(metadata)
    }
}

fn other_shards(first: &str, metadata: &Metadata) -> Result<Vec<String>> {
    let count = metadata.number("split.count").unwrap_or(1);
    if count <= 1 {
        return Ok(Vec::new());
    }
    ensure!(count <= MAX_SHARDS, "{count} shards are above the limit of {MAX_SHARDS}");
    let ending = |number: u64| format!("-{number:05}-of-{count:05}.gguf");
    let stem = first.strip_suffix(&ending(1)).filter(|_| metadata.number("split.no").unwrap_or(0) == 0);
    let stem = stem.with_context(|| format!("one of {count} shards; name the first, which ends in {}", ending(1)))?;
    Ok((2..=count).map(|number| format!("{stem}{}", ending(number))).collect())
}
