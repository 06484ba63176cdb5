//! Ollama's own engine, before 0.30. It is built on ggml too, so llama.cpp's estimate serves with a few differences.

use crate::estimate::ggml::{Override, Tensors};
use crate::model::Model;
use crate::request::{Flash, Usage};
use crate::size::TIB;

/// Several GPUs never form a pipeline. An override, even one that moves nothing, tells the estimate so.
pub const NO_PIPELINE: Override = Override { tensors: Tensors::Experts(0), gpu: None };

/// These keep `WINDOW_MEMORY` tokens for each slot, however short their window (`NewSWAMemCache` in Ollama).
const LONG_WINDOW_ARCHITECTURES: [&str; 3] = ["gptoss", "gpt-oss", "gemma4"];
const WINDOW_MEMORY: u64 = 4096;

/// The patches of the largest image, where Ollama scales it down further than llama.cpp does
/// (model/models/qwen25vl/process_image.go and mistral3/imageproc.go).
const MOST_PATCHES: [(&str, u64); 2] = [("qwen25vl", 5120), ("mistral3", 110 * 110)];

/// An image encoder inside the model's file.
pub struct Encoder {
    weights: u64,
    activations: u64,
    /// Every head's score for every pair of patches.
    scores: u64,
    can_flash: bool,
}

/// Makes `model` describe what this engine allocates, and takes out its encoder, which has `encoder_bytes` of weights.
pub fn adapt(model: &mut Model, encoder_bytes: u64) -> Option<Encoder> {
    let architecture = model.architecture.as_str();
    // It reserves logits for the last token of each slot, not for a whole batch.
    model.vocabulary = 0;
    if LONG_WINDOW_ARCHITECTURES.contains(&architecture) {
        model.window = model.window.max(WINDOW_MEMORY);
    }
    let encoder = model.encoder.take()?;
    let limit = MOST_PATCHES.iter().find(|(name, _)| *name == architecture);
    let patches = limit.map_or(encoder.positions, |(_, patches)| *patches) as f64;
    let floats = |width: f64| ((4.0 * patches * width) as u64).min(TIB);
    Some(Encoder {
        weights: encoder_bytes,
        activations: floats((encoder.feed_forward + 5 * encoder.embedding) as f64),
        scores: floats(patches * encoder.heads as f64),
        can_flash: architecture != "qwen25vl",
    })
}

impl Encoder {
    /// Its weights go with the output layer. It computes in the model's buffer; from RAM, in that of the first GPU.
    pub fn add_to(&self, usage: &mut Usage, flash: Flash, output_on_gpu: bool) {
        let buffer = self.activations + if self.can_flash && flash == Flash::On { 0 } else { self.scores };
        match usage.gpus.last_mut().filter(|_| output_on_gpu) {
            Some(last) => last.weights += self.weights,
            None => usage.ram.resident += self.weights,
        }
        match if output_on_gpu { usage.gpus.last_mut() } else { usage.gpus.first_mut() } {
            Some(used) => used.compute = used.compute.max(buffer + used.unseen_by_fitter),
            None => usage.ram.resident += buffer,
        }
    }
}
