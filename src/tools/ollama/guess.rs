//! Ollama's own estimate of what a model needs. It places layers by it, so a model that fits the card but not this
//! estimate still spills. The formulas give the figures of its releases 0.17 to 0.33.

use crate::model::gguf::Tensor;
use crate::model::{Block, Model, Span, TensorRole};
use crate::request::Settings;
use crate::size::TIB;

/// The dimensions that the formulas use. As floats, their products cannot overflow.
#[derive(Clone, Debug)]
pub struct Dimensions {
    architecture: String,
    width: f64,
    vocabulary: f64,
    heads: f64,
    key: f64,
    value: f64,
    window: f64,
    /// The bytes of one block's gates for all experts, and the width of each; 0 for a dense model.
    expert_gates: f64,
    expert_width: f64,
    /// The elements of one block's recurrent state.
    state: f64,
    blocks: Vec<Block>,
    output: u64,
    file: f64,
}

/// Capped so that no sum over a model's layers overflows.
fn bytes(amount: f64) -> u64 {
    (amount as u64).min(64 * TIB)
}

impl Dimensions {
    pub fn of(model: &Model) -> Self {
        let largest = |of: fn(&Block) -> u64| model.blocks.iter().map(of).max().unwrap_or(0) as f64;
        let is_output = |tensor: &&Tensor| tensor.role == TensorRole::Output;
        let tied = model.tensor("token_embd.weight").filter(|_| model.tensor("output.weight").is_none());
        Self {
            architecture: model.architecture.clone(),
            width: model.embedding as f64,
            vocabulary: model.vocabulary as f64,
            heads: largest(|block| block.heads).max(1.0),
            key: largest(|block| block.key_size),
            value: largest(|block| block.value_size),
            window: model.window as f64,
            expert_gates: model.tensor("blk.0.ffn_gate_exps.weight").map_or(0.0, |gates| gates.bytes as f64),
            expert_width: largest(|block| block.expert_width),
            state: largest(|block| block.recurrence.map_or(0, |state| state.elements)),
            blocks: model.blocks.clone(),
            output: model.tensors.iter().filter(is_output).chain(tied).map(|tensor| tensor.bytes).sum(),
            file: model.file_bytes as f64,
        }
    }

    /// The blocks and the output layer.
    pub fn layers(&self) -> usize {
        self.blocks.len() + 1
    }

    /// Before 0.30, whether Ollama lets it use flash attention.
    pub fn allows_flash(&self) -> bool {
        self.key > 0.0 && self.key == self.value && !["gemma2", "grok"].contains(&self.architecture.as_str())
    }

    /// The size of each layer, if the blocks' caches come to `cache`.
    pub fn layers_sharing(&self, cache: u64, run: &Settings) -> Vec<u64> {
        let share = |block: &Block| self.cache(block, block.attention == Some(Span::Window), run);
        let scale = cache as f64 / self.blocks.iter().map(share).sum::<f64>().max(1.0);
        self.blocks.iter().map(|block| block.weight_bytes + bytes(scale * share(block))).chain([self.output]).collect()
    }

    /// The size of a layer for the llama.cpp runner.
    pub fn guessed_layer(&self, layer: usize, run: &Settings) -> u64 {
        self.blocks.get(layer).map_or(self.output, |block| block.weight_bytes + bytes(self.guessed_cache(block, run)))
    }

    /// Ollama allows for a sliding window only in Gemma 3.
    fn guessed_cache(&self, block: &Block, run: &Settings) -> f64 {
        self.cache(block, self.architecture == "gemma3" && block.attention == Some(Span::Window), run)
    }

    /// Ollama leaves out the scales of a quantised cache, and charges a recurrent state to blocks without attention.
    fn cache(&self, block: &Block, windowed: bool, run: &Settings) -> f64 {
        if block.kv_heads == 0 {
            return 4.0 * self.state;
        }
        let window = f64::from(run.slots) * self.window + f64::from(run.batch);
        let element = (run.cache.key.bytes_per_32 / 16) as f64 / 2.0;
        (if windowed { window } else { run.context as f64 }) * (self.key + self.value) * block.kv_heads as f64 * element
    }

    /// The compute buffer for the llama.cpp runner, charged as if flash attention were off.
    pub fn guessed_graph(&self, run: &Settings) -> u64 {
        let Self { width, heads, key, vocabulary, .. } = *self;
        let cells = run.context as f64;
        let kv_heads = self.kv_heads().fold(1.0, f64::max);
        let floats = |width: f64| 4.0 * f64::from(run.batch) * width;
        let scores = |heads: f64| floats(cells * (heads + 1.0));
        let keys = 4.0 * cells * (width / heads).floor() * kv_heads;
        // The output matrix in Q6_K and a block's in Q4_K, copied to the GPU for one step.
        let logits = |widths: f64| floats(widths * width + vocabulary) + width * vocabulary * 105.0 / 128.0;
        let matrix = |rows: f64| width * rows * 9.0 / 16.0;
        let wide_heads = |heads: f64| scores(heads) + floats(2.0 * (width + key * heads)) + matrix(key * heads);
        let (in_block, elsewhere) = match self.architecture.as_str() {
            "llama" | "llama4" if self.expert_gates > 0.0 => (
                scores(heads) + floats(4.0 * width).max(keys + floats(2048.0 - cells)),
                3.0 * self.expert_gates + floats(2.0 * self.expert_width + width + cells + 1024.0),
            ),
            "llama" | "llama4" | "mllama" => {
                (scores(heads) + floats(2.0 * width) + (matrix(width) + keys).max(floats(2.0 * width)), logits(2.0))
            }
            "qwen2" | "chatglm" => (scores(heads) + floats(2.0 * width) + 4.0 * width * cells, logits(1.0)),
            "command-r" => (scores(heads) + floats(2.0 * width) + 4.0 * width * cells + matrix(width), logits(1.0)),
            "phi2" | "stablelm" => (scores(heads) + floats(4.0 * width), logits(2.0)),
            "gemma" | "gemma2" | "gemma3" | "gemma3n" => (wide_heads(heads) + 32.0 * key * cells, logits(1.0)),
            "deepseek2" => (wide_heads(kv_heads) + 4.0 * key * cells * kv_heads, logits(3.0)),
            _ => {
                let cache: f64 = self.blocks.iter().map(|block| self.guessed_cache(block, run)).sum();
                ((heads / self.fewest_kv_heads()).floor() * cache / 6.0, 0.0)
            }
        };
        bytes(in_block.max(elsewhere))
    }

    /// From 0.30, the file and an f16 cache. This chooses the GPUs and the batch, and what is unloaded.
    pub fn predicted(&self, cells: u64) -> u64 {
        let per_cell = 4.0 * self.blocks.len() as f64 * self.fewest_kv_heads() * (self.width / self.heads).floor();
        bytes(self.file + per_cell * cells as f64)
    }

    fn kv_heads(&self) -> impl Iterator<Item = f64> {
        self.blocks.iter().map(|block| block.kv_heads as f64)
    }

    fn fewest_kv_heads(&self) -> f64 {
        self.kv_heads().reduce(f64::min).unwrap_or(1.0).max(1.0)
    }
}
