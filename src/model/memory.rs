//! What each block keeps between steps: a KV cache, a recurrent state, and the side caches of sparse attention.
//!
//! The sizes follow src/llama-hparams.cpp and the constructors in src/llama-kv-cache*.cpp.

use anyhow::{Result, ensure};

use super::architecture::{Indexer, Recurrent, WindowSize};
use super::description::{Block, Model, Recurrence, SideCache, Span, State, TensorRole};
use super::gguf::MAX_BLOCKS;
use super::keys::Keys;
use crate::request::MAX_CONTEXT;

/// DeepSeek V4 gives an indexer, and runs that overlap, to the blocks of this ratio (`DSV4_CSA_RATIO`).
const INDEXED_RATIO: u64 = 4;

/// Each step builds on those before it.
pub(super) fn describe(keys: Keys, model: &mut Model) -> Result<()> {
    attention(keys, model)?;
    predictions(keys, model)?;
    recurrence(keys, model)?;
    windows(keys, model)?;
    cache_owners(keys, model)?;
    match model.rules.indexer {
        Indexer::Compressed => compressors(keys, model)?,
        Indexer::Keys(vectors) => indexers(keys, model, vectors, false)?,
        Indexer::KeyAndValue => indexers(keys, model, 1, true)?,
    }
    ngram_history(keys, model)?;
    added_blocks(keys, model)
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
    model.latent = keys.is_set("attention.key_length_mla") && keys.is_set("attention.value_length_mla");
    // Ollama's conversion records the heads as they are before compression.
    if keys.architecture == "glm4moelite" {
        let value_size = keys.size("attention.kv_lora_rank")?;
        let key_size = value_size + keys.size("rope.dimension_count")?;
        model.latent = true;
        model.blocks.iter_mut().for_each(|block| *block = Block { kv_heads: 1, key_size, value_size, ..*block });
    }
    Ok(())
}

/// The last blocks may predict further tokens. Each of them attends, whatever the pattern of the others.
fn predictions(keys: Keys, model: &mut Model) -> Result<()> {
    let first = model.blocks.len().saturating_sub(keys.size("nextn_predict_layers")? as usize);
    // Some DeepSeek V4 files count a prediction block that their `block_count` leaves out.
    let is_miscounted = model.rules.indexer == Indexer::Compressed && !has_part(model, "nextn").contains(&true);
    // A draft of nothing else runs them as its ordinary blocks.
    if first > 0 && !is_miscounted {
        for block in &mut model.blocks[first..] {
            *block = Block { predicts: true, attention: Some(Span::Full), ..*block };
        }
    }
    Ok(())
}

/// For each block, whether it has a tensor named `blk.N.PART.*`.
fn has_part(model: &Model, part: &str) -> Vec<bool> {
    let mut found = vec![false; model.blocks.len()];
    for tensor in &model.tensors {
        if let TensorRole::Block(index) = tensor.role
            && index < found.len()
            && tensor.part() == part
        {
            found[index] = true;
        }
    }
    found
}

fn recurrence(keys: Keys, model: &mut Model) -> Result<()> {
    const INTERVAL: &str = "full_attention_interval";
    if model.rules.recurrent == Recurrent::None {
        return Ok(());
    }
    let listed = keys.per_block("attention.recurrent_layers", model.blocks.len())?;
    let lacks_kv_heads = model.blocks.iter().any(|block| block.kv_heads == 0);
    let rule = match model.rules.recurrent {
        Recurrent::Unknown if keys.is_set(INTERVAL) => Recurrent::BetweenAttention(0),
        Recurrent::Unknown if lacks_kv_heads || keys.list("attention.recurrent_layers").is_some() => {
            Recurrent::WithoutKvHeads
        }
        Recurrent::Unknown => Recurrent::AllWithAttention,
        rule => rule,
    };
    let Some(state) = state(keys, model, rule)? else { return Ok(()) };
    for (index, block) in model.blocks.iter_mut().enumerate().filter(|(_, block)| !block.predicts) {
        let only_feeds_forward =
            rule == Recurrent::WithoutKvHeadsOrFeedForward && block.feed_forward + block.expert_width > 0;
        let recurs = match (rule, &listed) {
            (Recurrent::All | Recurrent::AllWithAttention, _) => true,
            (_, Some(listed)) => listed[index] != 0,
            // Ollama's conversions mark recurrent blocks in the list of KV heads instead.
            (Recurrent::BetweenAttention(default), None) if !lacks_kv_heads => {
                !(index as u64 + 1).is_multiple_of(keys.size_or(INTERVAL, default)?)
            }
            _ => block.kv_heads == 0 && !only_feeds_forward,
        };
        block.recurrence = recurs.then_some(state);
        if only_feeds_forward || recurs && rule != Recurrent::AllWithAttention {
            block.attention = None;
        }
    }
    Ok(())
}

/// The last few inputs of a convolution, and the state proper. As in the engine, the header's keys tell the kind.
fn state(keys: Keys, model: &Model, rule: Recurrent) -> Result<Option<Recurrence>> {
    let most = |of: fn(&Block) -> u64| model.blocks.iter().map(of).max().unwrap_or(0);
    let (heads, kv_heads, head) = (most(|b| b.heads), most(|b| b.kv_heads), most(|b| b.key_size));
    let history = |kernel| keys.size(kernel).map(|length| length.saturating_sub(1));
    let is_between_attention = matches!(rule, Recurrent::BetweenAttention(_));
    let embedding = model.embedding;

    // The convolution keeps `inputs` of each of its `channels`; the state is `depth` for each of `width`.
    let (kind, channels, inputs, width, depth) = if keys.is_set("wkv.head_size") {
        (State::Rwkv, embedding, keys.size_or("token_shift_count", 2)?, embedding, keys.size("wkv.head_size")?)
    } else if keys.is_set("shortconv.l_cache") {
        // Beside attention it runs over the keys, the values and the outputs of both halves of the block (inkling2).
        let channels = if rule == Recurrent::AllWithAttention { 2 * (kv_heads * head + embedding) } else { embedding };
        (State::ShortConvolution, channels, history("shortconv.l_cache")?, embedding, 0)
    } else if keys.is_set("kda.head_dim") {
        let depth = keys.size("kda.head_dim")?;
        (State::KimiDelta, 3 * heads * depth, history("ssm.conv_kernel")?, heads * depth, depth)
    } else if keys.is_set("ssm.inner_size") {
        let (width, depth) = (keys.size("ssm.inner_size")?, keys.size("ssm.state_size")?);
        let kind = if is_between_attention { State::DeltaNet } else { State::Mamba };
        (kind, width + 2 * keys.size("ssm.group_count")? * depth, history("ssm.conv_kernel")?, width, depth)
    } else if keys.is_set("ssm.conv_kernel") {
        // Two convolutions over the queries and keys, and half of the last token's values (zaya1).
        let channels = 2 * (heads + kv_heads) * head;
        (State::ShortConvolution, channels, history("ssm.conv_kernel")?, kv_heads * head / 2, 1)
    } else if is_between_attention {
        // Linear attention: a square matrix for each head (minimax-01).
        (State::DeltaNet, 0, 0, heads * head, head)
    } else {
        return Ok(None);
    };
    let elements = channels.saturating_mul(inputs).saturating_add(width.saturating_mul(depth));
    Ok((elements > 0).then_some(Recurrence { kind, elements, width }))
}

fn windows(keys: Keys, model: &mut Model) -> Result<()> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let trunk = model.blocks.iter().filter(|block| !block.predicts).count() as u64;
    let Some(period) = model.rules.windows.filter(|period| period.only_with_blocks.is_none_or(|only| only == trunk))
    else {
        return Ok(());
    };
    let stated = keys.number("attention.sliding_window").map(|size| size.min(MAX_CONTEXT));
    model.window = match period.size {
        WindowSize::FileOr(default) => stated.unwrap_or(default),
        WindowSize::Fixed(size) if stated != Some(0) => size,
        WindowSize::FixedIfSet(size) if stated > Some(0) => size,
        _ => 0,
    };
    if model.window == 0 {
        return Ok(());
    }
    let (listed, length) = (keys.list(PATTERN), keys.number(PATTERN).unwrap_or(period.length));
    for (index, block) in model.blocks.iter_mut().enumerate().filter(|(_, block)| block.attention.is_some()) {
        let is_windowed = match listed {
            Some(listed) => listed.get(index).is_some_and(|&flag| flag != 0),
            None => {
                length == 0 || !block.predicts && !(index as u64 + u64::from(!period.full_first)).is_multiple_of(length)
            }
        };
        if is_windowed {
            block.attention = Some(Span::Window);
            block.key_size = keys.size_or("attention.key_length_swa", block.key_size)?;
            block.value_size = keys.size_or("attention.value_length_swa", block.value_size)?;
        }
    }
    Ok(())
}

/// A block may read the cache of an earlier one.
fn cache_owners(keys: Keys, model: &mut Model) -> Result<()> {
    let count = model.blocks.len() as u64;
    let leading = count.saturating_sub(keys.size("attention.shared_kv_layers")?).min(model.rules.caching_blocks);
    let sources = keys.list("attention.kv_source_map").unwrap_or_default();
    for (block, index) in model.blocks.iter_mut().zip(0..) {
        let is_own_source = sources.get(index as usize).is_none_or(|&source| u64::from(source) == index);
        block.caches = block.attention.is_some() && index < leading && is_own_source;
    }
    Ok(())
}

/// Sparse attention picks its tokens by the small keys of an indexer, which some blocks share with earlier ones.
fn indexers(keys: Keys, model: &mut Model, vectors: u64, has_values: bool) -> Result<()> {
    let size = keys.size("attention.indexer.key_length")?;
    if size == 0 {
        return Ok(());
    }
    let listed = keys.list("attention.indexer.types");
    let has_weights = has_part(model, "indexer");
    let lacks_all_weights = !has_weights.contains(&true);
    let is_hybrid = model.rules.recurrent != Recurrent::None;
    for (index, block) in model.blocks.iter_mut().enumerate() {
        let owns_one = match listed {
            // Only the prediction block of a hybrid model attends sparsely.
            _ if block.predicts => is_hybrid,
            Some(listed) => listed.get(index).is_some_and(|&flag| flag != 0),
            None => has_weights[index] || lacks_all_weights,
        };
        if owns_one && block.attention == Some(Span::Full) {
            let values = if has_values { block.value_size } else { 0 };
            block.side_cache = Some(SideCache { tokens_per_cell: 1, keys: vectors * size, values });
        }
    }
    Ok(())
}

/// Beside its window, a block keeps a row for each run of tokens, and a value and a score for the unfinished run.
fn compressors(keys: Keys, model: &mut Model) -> Result<()> {
    let ratios = keys.per_block("attention.compress_ratios", model.blocks.len())?.unwrap_or_default();
    let index_size = keys.size("attention.indexer.key_length")?;
    // In V4.1 only these blocks compress, each with an indexer, and the others read their rows.
    let sources = keys.list("attention.kv_source_layers");
    (model.latent, model.never_unified) = (true, true);
    for ((block, ratio), index) in model.blocks.iter_mut().zip(ratios).zip(0..) {
        let (head, indexed) = (block.key_size, block.key_size + index_size);
        let (keys, unfinished) = match sources {
            _ if ratio == 0 || block.predicts => continue,
            Some(sources) if !sources.contains(&index) => continue,
            Some(_) => (indexed, ratio * head),
            None if ratio == INDEXED_RATIO => (indexed, 2 * ratio * 2 * indexed),
            None => (head, ratio * head),
        };
        block.side_cache = Some(SideCache { tokens_per_cell: ratio, keys, values: 0 });
        block.side_state = 2 * unfinished;
    }
    Ok(())
}

/// A block that looks up n-grams convolves them over every residual stream (`ple_conv_state`).
fn ngram_history(keys: Keys, model: &mut Model) -> Result<()> {
    for &index in keys.list("ple.layers").unwrap_or_default() {
        let inputs = keys.size("ple.conv_kernel")?.saturating_sub(1) * keys.size("ple.ngram_size")?;
        let elements = inputs.saturating_mul(keys.size("hyper_connection.count")? * model.embedding);
        if let Some(block) = model.blocks.get_mut(index as usize) {
            block.side_state = block.side_state.saturating_add(elements);
        }
    }
    Ok(())
}

/// The engine makes a further layer, with a cache but no weights, of each pass through a looped block.
fn added_blocks(keys: Keys, model: &mut Model) -> Result<()> {
    let count = model.blocks.len();
    let passes = keys.size("num_loops")?.max(keys.size("loop.count")?);
    if passes > 1 {
        let end = (keys.size_or("loop.end", count as u64)? as usize).min(count);
        let looped = (keys.size("loop.start")? as usize).min(end)..end;
        let total = count as u64 + (passes - 1) * looped.len() as u64;
        ensure!(total <= MAX_BLOCKS, "{total} blocks, with their loops, are above the limit of {MAX_BLOCKS}");
        let again: Vec<_> = model.blocks[looped].iter().map(|block| Block { weight_bytes: 0, ..*block }).collect();
        model.blocks.extend(again.into_iter().cycle().take(total as usize - count));
    }
    if model.rules.has_router_block {
        model.blocks.push(Block { heads: 1, kv_heads: 1, weight_bytes: 0, ..model.blocks[0] });
    }
    Ok(())
}
