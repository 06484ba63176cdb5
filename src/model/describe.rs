//! A header's keys and tensors in, a [`Model`] out, read as llama.cpp reads them.

use anyhow::{Context, Result, ensure};

use super::architecture::Architecture;
use super::description::{Block, Model, TensorRole};
use super::gguf::{Contents, MAX_BLOCKS, Metadata};
use super::keys::Keys;
use super::{encoder, memory};
use crate::request::MAX_CONTEXT;

pub(super) fn model(metadata: &Metadata, contents: Contents) -> Result<Model> {
    let architecture = metadata.text("general.architecture").context("the header names no architecture")?;
    let keys = Keys { metadata, architecture };
    let Contents { tensors, file_bytes, incomplete, .. } = contents;
    ensure!(!tensors.is_empty(), "the header lists no tensors");
    let mut model = Model { architecture: architecture.into(), file_bytes, incomplete, tensors, ..Model::default() };
    if architecture == "clip" || model.tensors.iter().any(|tensor| tensor.role == TensorRole::Encoder) {
        model.encoder = Some(encoder::describe(keys, &model.tensors)?);
    }
    if architecture != "clip" && !matches!(metadata.text("general.type"), Some("adapter" | "mmproj" | "projector")) {
        language_model(keys, &mut model)?;
    }
    Ok(model)
}

fn language_model(keys: Keys, model: &mut Model) -> Result<()> {
    let required = |key| {
        let number = keys.number(key).filter(|&number| number > 0);
        number.with_context(|| format!("the header has no {}", keys.full(key)))
    };
    let count = required("block_count")?;
    ensure!(count <= MAX_BLOCKS, "{count} blocks are above the limit of {MAX_BLOCKS}");
    // A draft for DeepSeek V4 or Mistral Large 4 has latent, windowed blocks (src/models/dflash.cpp).
    let is_latent = keys.is_set("hyper_connection.count") || keys.is_set("attention.kv_lora_rank");
    let row = if keys.architecture == "dflash" && is_latent { "deepseek4" } else { keys.architecture };
    let known = Architecture::named(row);
    model.rules = known.unwrap_or_default();
    model.doubt = doubt(keys, known);
    model.trained_context = required("context_length")?.min(MAX_CONTEXT);
    model.embedding = keys.bounded("embedding_length", required("embedding_length")?)?;
    model.residual_streams = keys.size("hyper_connection.count").unwrap_or(1).max(1);
    let rows = model.tensor("token_embd.weight").map(|table| table.shape[1]);
    model.vocabulary = keys.bounded("vocab_size", rows.or(keys.number("vocab_size")).unwrap_or(0))?;
    let experts_used = keys.per_block("expert_used_count", count as usize)?;
    model.experts_used = experts_used.into_iter().flatten().max().unwrap_or(0);
    model.is_embedding = keys.is_set("pooling_type");
    model.blocks = vec![Block::default(); count as usize];
    weigh_blocks(model);
    memory::describe(keys, model)?;
    model.layers = model.blocks.len() as u32 + 1;
    Ok(())
}

/// Sparse attention and several residual streams both take compute that the formulas leave out.
fn doubt(keys: Keys, known: Option<Architecture>) -> Option<String> {
    let name = keys.architecture;
    let Some(rules) = known else { return Some(format!("the architecture {name} is new to vramguard")) };
    let is_rough = rules.rough || keys.is_set("attention.indexer.head_count") || keys.is_set("hyper_connection.count");
    is_rough.then(|| format!("vramguard does not model all of the compute buffer of {name}"))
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
