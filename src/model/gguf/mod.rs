//! GGUF headers.

mod metadata;
mod stream;
mod strings;
mod tensors;

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

pub use self::metadata::Value;
pub(super) use self::metadata::{MAX_BLOCKS, Metadata};
use self::stream::{MAX_HEADER_BYTES, Stream};
pub use self::tensors::Tensor;
use self::tensors::{MAX_TENSORS, ends_out_of_order, size_unknown_types};
use super::file_name::Shard;
use super::source::Source;
use super::{Model, TensorRole, describe};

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

/// Reads the header of a model, and of each further shard beside it.
pub fn read(source: &Source, replacements: &[(String, Replacement)]) -> Result<Model> {
    read_with_shards(source, &[], replacements)
}

/// The same, with shards that lie elsewhere. As in src/llama-model-loader.cpp, one that is named like a numbered shard
/// stands for it, and any other adds to the model.
pub fn read_with_shards(first: &Source, given: &[Source], replacements: &[(String, Replacement)]) -> Result<Model> {
    let mut contents = Contents::default();
    let mut metadata = contents.add_file(first)?;
    let numbered = other_shards(first, given, &metadata).with_context(|| first.to_string())?;

    let own_tensors = contents.tensors.len();
    let names: Vec<_> = numbered.iter().chain([first]).map(Source::file_name).collect();
    for shard in given.iter().filter(|shard| !names.contains(&shard.file_name())) {
        contents.add_file(shard)?;
    }
    let table = contents.tensors[own_tensors..].iter().find(|tensor| tensor.role == TensorRole::BlockInputs).cloned();
    for shard in &numbered {
        // A table that is given apart makes the shard that held it needless.
        if table.is_none() || shard.exists()? {
            contents.add_file(shard)?;
        }
    }
    if let Some(table) = table {
        contents.replace(table);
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
    let metadata = contents.add(&mut bytes, length)?;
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
    /// Leaves `tensor` as the only one of its name.
    fn replace(&mut self, tensor: Tensor) {
        let named = self.tensors.extract_if(.., |other| other.name == tensor.name);
        self.file_bytes = self.file_bytes.saturating_sub(named.map(|other| other.bytes).sum()) + tensor.bytes;
        self.tensors.push(tensor);
    }

    fn add_file(&mut self, source: &Source) -> Result<Metadata> {
        let mut file = source.open()?;
        self.add(&mut file.reader, file.length).with_context(|| source.to_string())
    }

    fn add(&mut self, reader: &mut dyn Read, length: u64) -> Result<Metadata> {
        let stream = &mut Stream::new(reader, MAX_HEADER_BYTES.saturating_sub(self.header_bytes));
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
        ensure!(!ends_out_of_order(tensors), "the header's last tensor is out of place; the download looks incomplete");
        size_unknown_types(tensors, length.saturating_sub(data_start));
        let data_bytes = tensors.iter().map(Tensor::end).max().unwrap_or(0);
        self.incomplete |= data_bytes > length.saturating_sub(data_start);
        self.file_bytes += data_start + data_bytes.next_multiple_of(alignment);
        Ok(metadata)
    }
}

/// The numbered shards after the first.
fn other_shards(first: &Source, given: &[Source], metadata: &Metadata) -> Result<Vec<Source>> {
    let count = metadata.number("split.count").unwrap_or(1);
    if count <= 1 {
        return Ok(Vec::new());
    }
    ensure!(count <= MAX_SHARDS, "{count} shards are above the limit of {MAX_SHARDS}");
    let (name, is_first) = (first.file_name(), metadata.number("split.no").unwrap_or(0) == 0);
    match Shard::named(&name).filter(|shard| (shard.number, shard.count) == (1, count)) {
        Some(shard) if is_first => {
            let locate = |name: String| {
                given.iter().find(|other| other.file_name() == name).cloned().unwrap_or_else(|| first.sibling(&name))
            };
            Ok((2..=count).map(|number| locate(shard.sibling(number))).collect())
        }
        // Shards without numbers in their names, as in an Ollama store, are given in order.
        None if is_first && given.len() as u64 + 1 == count => Ok(given.to_vec()),
        _ => bail!("one of {count} shards; name the first, which ends in -00001-of-{count:05}.gguf"),
    }
}
