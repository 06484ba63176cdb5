//! `-sm tensor`: which part of each layer a GPU gets (`llama_meta_device_get_split_state` in src/llama-model.cpp).
//!
//! Attention is cut between KV heads, and a feed-forward network between quantised blocks. Each GPU has a whole copy
//! of everything else.

use crate::model::gguf::Tensor;
use crate::model::{Block, Model, State, TensorRole};

/// A cut leaves at least this many elements together, for the sake of the kernels (`blck_size_perf` there).
const LEAST_STEP: u64 = 128;
/// Qwen's delta net is cut between its key heads. The engine reads their count from `ssm_n_group`; this one is assumed.
const DELTA_NET_KEY_HEADS: u64 = 16;

/// Weights that are cut at the same places.
#[derive(Clone, Copy, Default)]
pub(super) struct Cut {
    pub bytes: f64,
    /// The length that is cut, and the step that each cut is rounded down to.
    length: u64,
    step: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct LayerCuts {
    /// Attention or the recurrent mixer. The layer's cache is cut with it.
    pub attention: Cut,
    pub dense: Cut,
    pub experts: Cut,
    /// The GPU that gets the first part. It rotates among like blocks, so that the rounding evens out.
    first_gpu: usize,
}

impl LayerCuts {
    /// One for each block, with no weights yet.
    pub fn of(model: &Model, gpus: usize) -> Vec<Self> {
        let kind = |block: &Block| (block.recurrence.is_some(), block.attention);
        let earlier = |index| model.blocks[..index].iter().filter(|b| kind(b) == kind(&model.blocks[index])).count();
        let mut layers: Vec<_> = (0..model.blocks.len())
            .map(|index| Self { first_gpu: earlier(index) % gpus.max(1), ..Self::default() })
            .collect();
        for tensor in model.tensors.iter().filter(|tensor| tensor.name.ends_with(".weight")) {
            let TensorRole::Block(index) = tensor.role else { continue };
            let (Some(layer), Some(block)) = (layers.get_mut(index), model.blocks.get(index)) else { continue };
            let cut = |step| Cut { bytes: 0.0, length: tensor.shape[0], step };
            let quantised = tensor.block_length().max(LEAST_STEP);
            match tensor.part() {
                "attn_output" if !model.latent => {
                    let group = tensor.shape[0] / block.kv_heads.max(1);
                    let mut steps = (1..=quantised).map(|groups| groups * group);
                    layer.attention = cut(steps.find(|step| step % quantised == 0).unwrap_or(group));
                }
                "ssm_out" if block.recurrence.is_some_and(|state| state.kind == State::DeltaNet) => {
                    layer.attention = Cut { bytes: 0.0, length: DELTA_NET_KEY_HEADS * LEAST_STEP, step: quantised };
                }
                "ffn_down" => layer.dense = cut(quantised),
                "ffn_down_exps" => layer.experts = cut(quantised),
                _ => {}
            }
        }
        // Beside a dense network, experts are rounded by its type, not their own.
        for layer in layers.iter_mut().filter(|layer| layer.dense.length > 0) {
            layer.experts.step = layer.dense.step;
        }
        layers
    }

    /// The cut that a block's tensor follows, unless each GPU has all of it.
    pub fn holding(&mut self, tensor: &Tensor) -> Option<&mut Cut> {
        let is_down_bias = tensor.name.ends_with(".bias") && tensor.part().starts_with("ffn_down");
        let cut = match tensor.part() {
            _ if is_down_bias => return None,
            _ if tensor.is_expert() => &mut self.experts,
            _ if tensor.is_dense_feed_forward() => &mut self.dense,
            "attn_q" | "attn_k" | "attn_v" | "attn_qkv" | "attn_gate" | "attn_output" => &mut self.attention,
            "ssm_out" | "ssm_conv1d" | "ssm_alpha" | "ssm_beta" | "ssm_ba" => &mut self.attention,
            _ => return None,
        };
        Some(cut).filter(|cut| cut.length > 0)
    }

    /// Calls `give` with each GPU and its fraction of `cut`.
    pub fn divide(&self, cut: Cut, shares: &[f64], mut give: impl FnMut(usize, f64)) {
        let (mut running, mut start) = (0.0, 0);
        for turn in 0..shares.len() {
            let gpu = (self.first_gpu + turn) % shares.len();
            running += shares[gpu];
            // The shares are f32 values, whose sum can fall just short of a whole step.
            let reach = (running * cut.length as f64 + 0.01) as u64;
            let end = if turn + 1 == shares.len() { cut.length } else { reach - reach % cut.step.max(1) };
            give(gpu, if cut.length == 0 { 1.0 } else { end.saturating_sub(start) as f64 / cut.length as f64 });
            start = end;
        }
    }
}
