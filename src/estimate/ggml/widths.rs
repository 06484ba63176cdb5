//! How wide a model's activations are, in elements for each token. Each figure is that of the widest block.

use super::Load;
use crate::model::gguf::Tensor;
use crate::model::{Block, Model, Span, State, TensorRole};

#[derive(Clone, Default)]
pub(super) struct Widths {
    pub embedding: f64,
    /// All residual streams together.
    pub streams: f64,
    /// The experts that a token visits.
    pub experts: f64,
    /// 0 for a model that only gives embeddings.
    pub logits: f64,
    pub full: Attention,
    pub window: Attention,
    /// Attention reads a cache. Otherwise it sees only the batch.
    pub cached: bool,
    /// Attention's softmax reads a weight.
    pub sinks: bool,
    /// Attention and the feed-forward network both read the block's one normalised input.
    pub parallel_blocks: bool,
    /// There is one mask, and the first block uses it.
    pub masks_at_once: bool,
    /// All that a block's feed-forward network, or its recurrent mixer, holds at once.
    pub feed_forward: f64,
    pub mixer: f64,
    /// The same mixer in builds that compute it in one operation.
    pub fused_mixer: f64,
    /// The channels of a Mamba mixer.
    pub mamba: f64,
    /// The dense or shared network, and the experts that a token visits.
    pub dense: FeedForward,
    pub routed: FeedForward,
    /// The width of a dense network in a block that also has experts.
    pub shared: f64,
    /// The inputs of blocks that are kept for a draft to read.
    pub tapped: f64,
    /// What a draft takes from its target for each token.
    pub entry: f64,
    /// It is an EAGLE or DFlash draft.
    pub reads_target: bool,
    /// The widest single activation in either.
    pub widest: f64,
    /// There are experts in every block but for some leading ones.
    pub ends_in_experts: bool,
    /// The experts' results, if they fit in the room that the gate, the up projection and their input leave.
    pub sunken_results: f64,
    /// Where they do not fit, the activations that they go above.
    pub under_results: f64,
    /// The inputs of all blocks, which Gemma 3n and 4 compute before the first.
    pub block_inputs: f64,
    /// One block's recurrent state, for each sequence.
    pub state: f64,
    pub matrices: Matrices,
    /// The output matrix, where a whole batch goes through it. A token or so for each slot takes no scratch.
    pub head: Matrices,
}

#[derive(Clone, Copy, Default)]
pub(super) struct FeedForward {
    pub width: f64,
    /// The experts' results, before they are summed.
    pub results: f64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Attention {
    pub heads: f64,
    pub value_size: f64,
    /// Over all heads.
    pub queries: f64,
    pub keys: f64,
    pub values: f64,
    /// What a gate on attention's result adds: a projection of twice the queries' width, and a copy of half of it.
    pub gates: f64,
    /// Latent attention's queries, before they are multiplied into the latent's width.
    pub unabsorbed: f64,
}

/// What multiplying by the model's matrices takes.
#[derive(Clone, Default)]
pub(super) struct Matrices {
    /// The inputs of a quantised one.
    pub quantised_inputs: f64,
    /// The inputs and outputs of one that is multiplied as floats, and of any.
    pub float_sides: f64,
    pub sides: f64,
    /// The inputs and outputs of experts, which are sorted into f32 copies unless an integer kernel takes them.
    pub expert_sides: f64,
    /// Elements in the largest matrix, and in the largest quantised one without an integer kernel.
    pub elements: f64,
    pub unpacked_elements: f64,
}

impl Widths {
    pub fn of(load: &Load) -> Self {
        let model = &load.model;
        let experts = model.experts_used as f64;
        let mut widths = Self {
            embedding: model.embedding as f64,
            streams: (model.residual_streams * model.embedding) as f64,
            experts,
            ..Self::default()
        };
        model.blocks.iter().for_each(|block| widths.add(block, experts));
        widths.tapped = load.tapped_width() as f64;
        for tensor in &model.tensors {
            widths.add_projection(tensor, model);
            if tensor.name == "fc.weight" || tensor.name.contains("nextn.pre_projection") {
                raise(&mut widths.entry, tensor.shape[0] as f64);
            }
            match tensor.role {
                TensorRole::Block(_) if tensor.shape[1] > 1 => widths.matrices.add(tensor, experts),
                TensorRole::BlockInputs => widths.block_inputs = tensor.shape[0] as f64,
                _ => {}
            }
        }
        let generates = widths.cached || widths.state > 0.0 || !model.is_embedding;
        widths.logits = if model.rules.has_head && generates { model.vocabulary as f64 } else { 0.0 };
        if let Some(head) = model.head().filter(|_| load.embeddings && !load.engine.lean_graph && widths.logits > 0.0) {
            widths.head.add(head, experts);
        }
        let has = |name| model.tensor(&format!("blk.0.{name}.weight")).is_some();
        let does_both =
            model.blocks.first().is_some_and(|b| b.attention.is_some() && b.feed_forward + b.expert_width > 0);
        widths.parallel_blocks = does_both && has("attn_norm") && !has("ffn_norm") && !has("post_attention_norm");
        let starts_full = model.blocks.first().is_some_and(|block| block.attention == Some(Span::Full));
        widths.masks_at_once = starts_full && widths.window.keys == 0.0;
        let routed = || model.blocks.iter().map(|block| block.expert_width > 0);
        widths.ends_in_experts = routed().is_sorted() && routed().any(|has_experts| has_experts);
        widths
    }

    /// Makes these the widths of a draft for `target`, whose vocabulary and cache it may use in place of its own.
    pub fn serve(&mut self, target: &Model, draft: &Model) {
        self.logits = self.logits.max(target.vocabulary as f64);
        self.cached = true;
        self.reads_target = draft.target_width() > 0;
    }

    /// Whether some block after the first is the first to read a mask.
    pub fn has_late_mask(&self) -> bool {
        !self.masks_at_once && self.spans().next().is_some()
    }

    pub fn widest_values(&self) -> f64 {
        self.full.values.max(self.window.values)
    }

    fn add_projection(&mut self, tensor: &Tensor, model: &Model) {
        let TensorRole::Block(index) = tensor.role else { return };
        let shape = match model.blocks.get(index).and_then(|block| block.attention) {
            Some(Span::Full) => &mut self.full,
            Some(Span::Window) => &mut self.window,
            None => return,
        };
        let outputs = tensor.shape[1] as f64;
        match tensor.part() {
            "attn_q" if outputs >= 2.0 * shape.queries => raise(&mut shape.gates, 1.5 * outputs),
            "attn_k_b" => {
                let rotated = shape.queries - shape.heads * outputs;
                raise(&mut shape.unabsorbed, shape.heads * tensor.shape[0] as f64 + rotated);
            }
            "attn_gate" => raise(&mut shape.gates, 2.0 * outputs),
            _ => {}
        }
    }

    pub fn spans(&self) -> impl Iterator<Item = (Span, Attention)> {
        [(Span::Full, self.full), (Span::Window, self.window)].into_iter().filter(|(_, shape)| shape.keys > 0.0)
    }

    fn add(&mut self, block: &Block, experts: f64) {
        match block.attention {
            Some(Span::Full) => self.full.add(block),
            Some(Span::Window) => self.window.add(block),
            None => {}
        }
        self.cached |= block.caches;
        self.sinks |= block.sinks;

        // The gate, the up projection and their product; then each expert's result.
        let (dense, routed) = (block.feed_forward as f64, experts * block.expert_width as f64);
        let results = if routed > 0.0 { experts * self.embedding } else { 0.0 };
        raise(&mut self.dense.width, dense);
        raise(&mut self.shared, if routed > 0.0 { dense } else { 0.0 });
        raise(&mut self.routed.width, routed);
        raise(&mut self.routed.results, results);
        raise(&mut self.feed_forward, 3.0 * (dense + routed) + results);
        raise(&mut self.widest, dense.max(routed).max(results));
        if results <= 2.0 * routed + self.embedding {
            raise(&mut self.sunken_results, results);
        } else {
            raise(&mut self.under_results, 3.0 * routed);
        }

        if let Some(recurrence) = block.recurrence {
            // How many activations of the mixer's width are alive at once in the lab, unfused and fused.
            let (live, fused) = match recurrence.kind {
                State::ShortConvolution => (8.0, 6.0),
                State::Mamba => (10.0, 7.0),
                State::DeltaNet => (20.0, 6.0),
                State::KimiDelta => (20.0, 12.0),
                State::Rwkv => (20.0, 20.0),
            };
            raise(&mut self.mamba, if recurrence.kind == State::Mamba { recurrence.width as f64 } else { 0.0 });
            raise(&mut self.fused_mixer, fused * recurrence.width as f64);
            raise(&mut self.mixer, live * recurrence.width as f64);
            raise(&mut self.widest, live / 2.0 * recurrence.width as f64);
            raise(&mut self.state, recurrence.elements as f64);
        }
    }
}

impl Attention {
    fn add(&mut self, block: &Block) {
        let [heads, kv_heads, key, value] =
            [block.heads, block.kv_heads, block.key_size, block.value_size].map(|n| n as f64);
        raise(&mut self.heads, heads);
        raise(&mut self.value_size, value);
        raise(&mut self.queries, heads * key);
        raise(&mut self.keys, kv_heads * key);
        raise(&mut self.values, kv_heads * value);
    }
}

impl Matrices {
    fn add(&mut self, tensor: &Tensor, experts: f64) {
        let [inputs, outputs, stacked, _] = tensor.shape.map(|length| length as f64);
        let is_expert = tensor.is_expert();
        let uses = if is_expert { experts } else { stacked };
        raise(&mut self.sides, uses * (inputs + outputs));
        raise(&mut self.expert_sides, if is_expert { uses * (inputs + outputs) } else { 0.0 });
        raise(&mut self.elements, inputs * outputs);
        if tensor.has_integer_kernel() {
            raise(&mut self.quantised_inputs, uses * inputs);
        } else if tensor.name.ends_with(".weight") {
            raise(&mut self.float_sides, uses * (inputs + outputs) * if is_expert { 3.0 } else { 1.0 });
            raise(&mut self.unpacked_elements, if tensor.is_quantised() { inputs * outputs } else { 0.0 });
        }
    }
}

fn raise(most: &mut f64, value: f64) {
    *most = most.max(value);
}
