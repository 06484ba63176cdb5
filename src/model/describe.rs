//! A header's keys and tensors in, a [`Model`] out, read as llama.cpp reads them.

use anyhow::{Context, Result, ensure};

use super::architecture::{Architecture, Recurrent, State, WindowSize, Windows};
use super::description::{Block, Encoder, Model, Recurrence, Span, TensorRole};
use super::gguf::{Contents, MAX_BLOCKS, Metadata};
use crate::request::MAX_CONTEXT;

/// For widths, head counts and vocabularies; the largest real one is a vocabulary of 262208.
const MAX_DIMENSION: u64 = 1 << 24;

pub(super) fn model(metadata: &Metadata, contents: Contents) -> Result<Model> {
    let architecture = metadata.text("general.architecture").context("the header names no architecture")?;
    let keys = Keys { metadata, architecture };
    let Contents { tensors, file_bytes, incomplete, .. } = contents;
    ensure!(!tensors.is_empty(), "the header lists no tensors");
    let mut model = Model { architecture: architecture.into(), file_bytes, incomplete, tensors, ..Model::default() };
    if architecture == "clip" || model.tensors.iter().any(|tensor| tensor.role == TensorRole::Encoder) {
        model.encoder = Some(encoder(keys)?);
    }
    if architecture != "clip" && !matches!(metadata.text("general.type"), Some("adapter" | "mmproj" | "projector")) {
        language_model(keys, &mut model)?;
    }
    Ok(model)
}

/// The keys under the architecture's name.
#[derive(Clone, Copy)]
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    fn full(self, key: &str) -> String {
        [self.architecture, key].join(".")
    }

    fn number(self, key: &str) -> Option<u64> {
        self.metadata.number(&self.full(key))
    }

    fn list(self, key: &str) -> Option<&'a [u32]> {
        self.metadata.numbers(&self.full(key))
    }

    fn size_or(self, key: &str, default: u64) -> Result<u64> {
        self.bounded(key, self.number(key).unwrap_or(default))
    }

    fn size(self, key: &str) -> Result<u64> {
        self.size_or(key, 0)
    }

    /// A key that holds one value for all blocks, or one for each.
    fn per_block(self, key: &str, count: usize) -> Result<Option<Vec<u64>>> {
        let Some(list) = self.list(key) else {
            return self.number(key).map(|number| Ok(vec![self.bounded(key, number)?; count])).transpose();
        };
        let value = |index| self.bounded(key, list.get(index).copied().unwrap_or(0).into());
        (0..count).map(value).collect::<Result<_>>().map(Some)
    }

    fn bounded(self, key: &str, number: u64) -> Result<u64> {
        ensure!(number <= MAX_DIMENSION, "{} is {number}, above the limit of {MAX_DIMENSION}", self.full(key));
        Ok(number)
    }
}

fn language_model(keys: Keys, model: &mut Model) -> Result<()> {
    let required = |key| {
        let number = keys.number(key).filter(|&number| number > 0);
        number.with_context(|| format!("the header has no {}", keys.full(key)))
    };
    let count = required("block_count")?;
    ensure!(count <= MAX_BLOCKS, "{count} blocks are above the limit of {MAX_BLOCKS}");
    let known = Architecture::named(keys.architecture);
    model.rules = known.unwrap_or_default();
    model.doubt = doubt(keys, known);
    model.layers = count as u32 + 1;
    model.trained_context = required("context_length")?.min(MAX_CONTEXT);
    model.embedding = keys.bounded("embedding_length", required("embedding_length")?)?;
    let rows = model.tensor("token_embd.weight").map(|table| table.shape[1]);
    model.vocabulary = keys.bounded("vocab_size", rows.or(keys.number("vocab_size")).unwrap_or(0))?;
    model.experts_used = keys.size("expert_used_count")?;
    model.latent = keys.size("attention.key_length_mla")? > 0 && keys.size("attention.value_length_mla")? > 0;
    // "Unspecified" is -1, which llama.cpp's own writer stores unsigned.
    model.is_embedding = keys.number("pooling_type").is_some_and(|kind| (1..u32::MAX.into()).contains(&kind));
    model.blocks = vec![Block::default(); count as usize];
    weigh_blocks(model);
    attention(keys, model)?;
    recurrence(keys, model)?;
    windows(keys, model)?;
    caches(keys, model)
}

fn doubt(keys: Keys, known: Option<Architecture>) -> Option<String> {
    let name = keys.architecture;
    match known {
        None => Some(format!("the architecture {name} is new to vramguard")),
        Some(rules) if rules.rough || keys.number("attention.indexer.head_count").is_some() => {
            Some(format!("{name} has caches that vramguard does not model"))
        }
        Some(_) => None,
    }
}

/// Widths come from the tensors, since architectures name them in too many ways.
fn weigh_blocks(model: &mut Model) {
    for tensor in &model.tensors {
        let TensorRole::Block(index) = tensor.role else { continue };
        let Some(block) = model.blocks.get_mut(index) else { continue };
        block.weight_bytes += tensor.bytes;
        let inputs = if tensor.name.ends_with(".weight") { tensor.shape[0] } else { 0 };
        match tensor.part() {
            "ffn_down" | "ffn_down_shexp" | "channel_mix_value" => block.feed_forward = block.feed_forward.max(inputs),
            "ffn_down_exps" => {
                block.expert_width = block.expert_width.max(inputs);
                model.expert_blocks = model.expert_blocks.max(index as u32 + 1);
            }
            "attn_sinks" => block.sinks = true,
            _ => {}
        }
    }
}

fn attention(keys: Keys, model: &mut Model) -> Result<()> {
    let count = model.blocks.len();
    let heads = keys.per_block("attention.head_count", count)?.unwrap_or_else(|| vec![0; count]);
    let kv_heads = keys.per_block("attention.head_count_kv", count)?.unwrap_or_else(|| heads.clone());
    let even_share = heads.iter().find(|&&heads| heads > 0).map_or(0, |heads| model.embedding / heads);
    let key_size = keys.size_or("attention.key_length", even_share)?;
    let value_size = keys.size_or("attention.value_length", even_share)?;
    for (block, (heads, kv_heads)) in model.blocks.iter_mut().zip(heads.into_iter().zip(kv_heads)) {
        let attention = (kv_heads > 0).then_some(Span::Full);
        *block = Block { heads, kv_heads, key_size, value_size, attention, ..*block };
    }
    // Ollama's conversion records the heads as they are before compression.
    if keys.architecture == "glm4moelite" {
        let value_size = keys.size("attention.kv_lora_rank")?;
        let key_size = value_size + keys.size("rope.dimension_count")?;
        model.latent = true;
        model.blocks.iter_mut().for_each(|block| *block = Block { kv_heads: 1, key_size, value_size, ..*block });
    }
    Ok(())
}

fn recurrence(keys: Keys, model: &mut Model) -> Result<()> {
    let Some(state) = state(keys, model)? else { return Ok(()) };
    let interval = keys.size_or("full_attention_interval", 4)?;
    // Ollama's conversions mark recurrent blocks in the list of KV heads.
    let listed = model.blocks.iter().any(|block| block.kv_heads == 0);
    for (block, number) in model.blocks.iter_mut().zip(1u64..) {
        let recurrent = match model.rules.recurrent {
            Recurrent::None => false,
            Recurrent::All | Recurrent::AllWithAttention => true,
            Recurrent::BetweenAttention if !listed => !number.is_multiple_of(interval),
            Recurrent::WithoutKvHeads | Recurrent::BetweenAttention => block.kv_heads == 0,
            Recurrent::WithoutKvHeadsOrFeedForward => block.kv_heads + block.feed_forward + block.expert_width == 0,
        };
        block.recurrence = recurrent.then_some(state);
        if recurrent && !matches!(model.rules.recurrent, Recurrent::AllWithAttention) {
            block.attention = None;
        }
    }
    Ok(())
}

/// The last few inputs of a convolution, and the state proper.
fn state(keys: Keys, model: &Model) -> Result<Option<Recurrence>> {
    let kind = model.rules.state;
    let earlier_inputs = keys.size("ssm.conv_kernel")?.saturating_sub(1);
    let (width, channels, inputs, depth) = match kind {
        State::Mamba | State::DeltaNet => {
            let (width, depth) = (keys.size("ssm.inner_size")?, keys.size("ssm.state_size")?);
            (width, width + 2 * keys.size("ssm.group_count")? * depth, earlier_inputs, depth)
        }
        State::KimiDelta => {
            let depth = keys.size("kda.head_dim")?;
            let width = depth * model.blocks.iter().map(|block| block.heads).max().unwrap_or(0);
            (width, 3 * width, earlier_inputs, depth)
        }
        State::ShortConvolution => {
            (model.embedding, model.embedding, keys.size("shortconv.l_cache")?.saturating_sub(1), 0)
        }
        State::Rwkv => {
            (model.embedding, model.embedding, keys.size_or("token_shift_count", 2)?, keys.size("wkv.head_size")?)
        }
    };
    let elements = channels.saturating_mul(inputs).saturating_add(width.saturating_mul(depth));
    Ok((elements > 0).then_some(Recurrence { kind, elements, width }))
}

fn windows(keys: Keys, model: &mut Model) -> Result<()> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let count = model.blocks.len();
    let stated = keys.number("attention.sliding_window").map(|size| size.min(MAX_CONTEXT));
    let (size, windowed) = match model.rules.windows {
        Windows::None => return Ok(()),
        Windows::All => (stated, vec![1; count]),
        Windows::Listed => (stated, keys.per_block(PATTERN, count)?.unwrap_or_default()),
        Windows::Periodic(period) if period.only_with_blocks.is_some_and(|only| only != count as u64) => return Ok(()),
        Windows::Periodic(period) => {
            let size = match period.size {
                WindowSize::FileOr(default) => stated.or(Some(default)),
                WindowSize::Fixed(size) => (stated != Some(0)).then_some(size),
                WindowSize::FixedIfSet(size) => stated.filter(|&stated| stated > 0).and(Some(size)),
            };
            let length = keys.size_or(PATTERN, period.length)?;
            let is_windowed = |index: u64| !(index + u64::from(!period.full_first)).is_multiple_of(length);
            (size, (0..count as u64).map(|index| is_windowed(index).into()).collect())
        }
    };
    model.window = size.unwrap_or(0);
    let (key_size, value_size) = (keys.size("attention.key_length_swa")?, keys.size("attention.value_length_swa")?);
    for (block, windowed) in model.blocks.iter_mut().zip(windowed) {
        if model.window > 0 && windowed != 0 && block.attention.is_some() {
            block.attention = Some(Span::Window);
            if key_size > 0 && value_size > 0 {
                *block = Block { key_size, value_size, ..*block };
            }
        }
    }
    Ok(())
}

fn caches(keys: Keys, model: &mut Model) -> Result<()> {
    let count = model.blocks.len() as u64;
    let first_prediction = count.saturating_sub(keys.size("nextn_predict_layers")?);
    let caching = count.saturating_sub(keys.size("attention.shared_kv_layers")?).min(model.rules.caching_blocks);
    for (block, index) in model.blocks.iter_mut().zip(0..) {
        block.predicts = index >= first_prediction;
        if block.predicts {
            *block = Block { attention: Some(Span::Full), recurrence: None, ..*block };
        }
        block.caches = block.attention.is_some() && index < caching;
    }
    Ok(())
}

/// An encoder that takes images of any size is sized for 4096 merged tokens of four patches each.
const FREE_SIZE_PATCHES: u64 = 4 * 4096;
/// Thirty seconds, as Whisper's encoder takes them.
const AUDIO_FRAMES: u64 = 1500;

/// Of a vision and an audio encoder, the first is the larger.
fn encoder(keys: Keys) -> Result<Encoder> {
    let sense = if keys.number("vision.embedding_length").is_some() { "vision" } else { "audio" };
    let size = |key| keys.size(&format!("{sense}.{key}"));
    let embedding = size("embedding_length")?;
    let kind = ["projector_type", "vision.projector_type"].iter().find_map(|key| keys.metadata.text(&keys.full(key)));
    let kind = kind.unwrap_or(keys.architecture);
    let free_size = ["qwen", "pixtral", "mistral", "glm", "kimi", "lighton"].iter().any(|name| kind.starts_with(name));
    let positions = match size("image_size")?.checked_div(size("patch_size")?) {
        _ if sense == "audio" => AUDIO_FRAMES,
        Some(side @ 1..) if !free_size => side * side,
        _ => FREE_SIZE_PATCHES,
    };
    let feed_forward = size("feed_forward_length")?.max(3 * embedding);
    Ok(Encoder { embedding, feed_forward, heads: size("attention.head_count")?, positions })
}
