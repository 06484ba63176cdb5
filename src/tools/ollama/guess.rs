//! What Ollama believes that a model needs. It places layers by this belief, so a plan that fits the card but not
//! the belief still spills. The formulas follow its source at 0.17 to 0.33, but for `measured_graph`.

use crate::model::gguf::Tensor;
use crate::model::{Block, Model, Role};
use crate::request::{Flash, Settings};
use crate::size::{MIB, TIB};

/// The dimensions that the formulas use. As floats, their products cannot overflow.
#[derive(Clone, Debug)]
pub struct Shape {
    architecture: String,
    width: f64,
    feed_forward: f64,
    vocabulary: f64,
    heads: f64,
    key: f64,
    value: f64,
    window: f64,
    /// For each block; 0 where it has no attention.
    kv_heads: Vec<f64>,
    /// The bytes of each block, then of the output layer.
    weights: Vec<u64>,
    file: f64,
}

/// Capped so that no sum over a model's layers overflows.
fn bytes(amount: f64) -> u64 {
    (amount as u64).min(64 * TIB)
}

impl Shape {
    pub fn of(model: &Model) -> Self {
        let largest = |of: &dyn Fn(&Block) -> u64| model.blocks.iter().map(of).max().unwrap_or(0) as f64;
        let is_output = |tensor: &&Tensor| matches!(Role::of(tensor), Role::Output | Role::BlockInputs);
        let tied = model.tensor("token_embd.weight").filter(|_| model.tensor("output.weight").is_none());
        let output = model.tensors.iter().filter(is_output).chain(tied).map(|tensor| tensor.bytes).sum();
        Self {
            architecture: model.architecture.clone(),
            width: model.embedding as f64,
            feed_forward: largest(&|block| block.feed_forward + block.expert_width * model.experts_used / 2),
            vocabulary: model.vocabulary as f64,
            heads: largest(&|block| block.heads).max(1.0),
            key: largest(&|block| block.key_size),
            value: largest(&|block| block.value_size),
            window: model.window as f64,
            kv_heads: model.blocks.iter().map(|block| block.kv_heads as f64).collect(),
            weights: model.blocks.iter().map(|block| block.weight_bytes).chain([output]).collect(),
            file: model.file_bytes as f64,
        }
    }

    /// Before 0.30, whether Ollama lets it use flash attention.
    pub fn allows_flash(&self) -> bool {
        self.key == self.value && !["gemma2", "grok"].contains(&self.architecture.as_str())
    }

    /// The size of each layer, if the blocks share `cache` alike.
    pub fn layers_sharing(&self, cache: u64) -> Vec<u64> {
        let blocks = self.kv_heads.len();
        let share = |layer| if layer < blocks { cache / blocks as u64 } else { 0 };
        self.weights.iter().enumerate().map(|(layer, weights)| weights + share(layer)).collect()
    }

    /// The size of each layer for the llama.cpp runner.
    pub fn guessed_layers(&self, run: &Settings) -> Vec<u64> {
        self.weights.iter().enumerate().map(|(layer, weights)| weights + bytes(self.cache(layer, run))).collect()
    }

    /// Ollama forgets the scales of a quantised cache, and knows the sliding window of Gemma 3 alone.
    fn cache(&self, layer: usize, run: &Settings) -> f64 {
        let windowed = self.architecture == "gemma3" && layer % 6 != 5;
        let cells =
            if windowed { f64::from(run.slots) * self.window + f64::from(run.batch) } else { run.context as f64 };
        let element = (run.cache.key.bytes_per_32 / 16) as f64 / 2.0;
        self.kv_heads.get(layer).map_or(0.0, |heads| cells * (self.key + self.value) * heads * element)
    }

    /// The compute buffer for the llama.cpp runner, charged as if flash attention were off.
    pub fn guessed_graph(&self, run: &Settings) -> u64 {
        let Self { width, heads, key, vocabulary, .. } = *self;
        let (cells, per_batch) = (run.context as f64, 4.0 * f64::from(run.batch));
        let kv_heads = self.kv_heads.iter().copied().fold(1.0, f64::max);
        let scores = |heads: f64| per_batch * cells * (heads + 1.0);
        let logits = |widths: f64| per_batch * (widths * width + vocabulary) + width * vocabulary * 105.0 / 128.0;
        // A Q4_K matrix, copied to the GPU for one step.
        let matrix = |rows: f64| width * rows * 9.0 / 16.0;
        let wide_heads = |heads: f64| scores(heads) + per_batch * 2.0 * (width + key * heads) + matrix(key * heads);
        let candidates = match self.architecture.as_str() {
            "llama" | "llama4" | "mllama" => [
                scores(heads) + per_batch * 2.0 * width + matrix(width) + 4.0 * cells * width / heads * kv_heads,
                logits(2.0).max(scores(heads) + per_batch * 4.0 * width),
            ],
            "qwen2" | "command-r" | "phi2" | "stablelm" | "chatglm" => {
                [scores(heads) + per_batch * 4.0 * width + 4.0 * width * cells, logits(1.0)]
            }
            "gemma" | "gemma2" | "gemma3" | "gemma3n" => [wide_heads(heads) + 32.0 * key * cells, logits(1.0)],
            "deepseek2" => [wide_heads(kv_heads) + 4.0 * key * cells * kv_heads, logits(3.0)],
            _ => {
                let cache: f64 = (0..self.kv_heads.len()).map(|layer| self.cache(layer, run)).sum();
                [(heads / self.fewest_kv_heads()).floor() * cache / 6.0, 0.0]
            }
        };
        bytes(f64::max(candidates[0], candidates[1]))
    }

    /// The compute buffer of Ollama's own engine, which it measures. This bound is fitted to 0.17.0 in the lab.
    pub fn measured_graph(&self, run: &Settings) -> u64 {
        let (cells, batch) = (run.context as f64, f64::from(run.batch));
        let activations = batch * (16.0 * self.feed_forward + (MIB / 4) as f64);
        // The mask is held as f32 and as f16. Without flash attention, the scores of every head take as much.
        let attention = 6.0 * batch * cells * if run.flash == Flash::Off { self.heads } else { 1.0 };
        let kv_heads = self.kv_heads.iter().copied().fold(0.0, f64::max);
        let unpacked =
            if run.cache.key.is_quantised() { 2.0 * cells * (self.key + self.value) * kv_heads } else { 0.0 };
        bytes(activations + attention + unpacked)
    }

    /// From 0.30, the file and an f16 cache. This chooses the GPUs and the batch, and what is unloaded.
    pub fn predicted(&self, cells: u64) -> u64 {
        let per_cell = 4.0 * self.kv_heads.len() as f64 * self.fewest_kv_heads() * (self.width / self.heads).floor();
        bytes(self.file + per_cell * cells as f64)
    }

    fn fewest_kv_heads(&self) -> f64 {
        self.kv_heads.iter().copied().reduce(f64::min).unwrap_or(1.0).max(1.0)
    }
}
