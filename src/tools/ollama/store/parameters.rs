//! What a Modelfile sets. It beats the server's environment.

use serde::Deserialize;

use crate::request::{MAX_BATCH, MAX_CONTEXT};

/// `DefaultOptions` in Ollama's api/types.go.
const USUAL_DRAFT_TOKENS: u32 = 4;

/// Go writes every number as a float.
#[derive(Deserialize)]
struct Stored {
    num_ctx: Option<f64>,
    num_gpu: Option<f64>,
    num_batch: Option<f64>,
    main_gpu: Option<f64>,
    use_mmap: Option<bool>,
    draft_num_predict: Option<f64>,
}

/// Those that bear on memory. `None` leaves the choice to Ollama.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Stored")]
pub struct Parameters {
    context: Option<u64>,
    gpu_layers: Option<u32>,
    batch: Option<u32>,
    /// The only GPU to use, by its place among Ollama's.
    pub main_gpu: Option<usize>,
    pub use_mmap: Option<bool>,
    draft_tokens: Option<u32>,
}

impl From<Stored> for Parameters {
    fn from(stored: Stored) -> Self {
        let from = |least: f64, number: Option<f64>| number.filter(|number| *number >= least);
        Self {
            context: from(1.0, stored.num_ctx).map(|tokens| MAX_CONTEXT.min(tokens as u64)),
            gpu_layers: from(0.0, stored.num_gpu).map(|layers| layers as u32),
            batch: from(1.0, stored.num_batch).map(|tokens| MAX_BATCH.min(tokens as u32)),
            main_gpu: from(0.0, stored.main_gpu).map(|index| index as usize),
            use_mmap: stored.use_mmap,
            draft_tokens: stored.draft_num_predict.map(|tokens| MAX_BATCH.min(tokens as u32)),
        }
    }
}

impl Parameters {
    /// From lines of `name value`, as the server shows them.
    pub fn from_lines(text: &str) -> Self {
        let pairs = || text.lines().filter_map(|line| line.split_once(' '));
        let value = |name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.trim());
        let number = |name| value(name)?.parse().ok();
        Self::from(Stored {
            num_ctx: number("num_ctx"),
            num_gpu: number("num_gpu"),
            num_batch: number("num_batch"),
            main_gpu: number("main_gpu"),
            use_mmap: value("use_mmap").and_then(|text| text.parse().ok()),
            draft_num_predict: number("draft_num_predict"),
        })
    }

    pub fn context(&self) -> Option<u64> {
        self.context
    }

    pub fn take_context(&mut self) -> Option<u64> {
        self.context.take()
    }

    pub fn batch(&self) -> Option<u32> {
        self.batch
    }

    pub fn gpu_layers(&self) -> Option<u32> {
        self.gpu_layers
    }

    /// The tokens drafted at a time; 0 is no speculation. A model's own MTP heads are used only when asked for
    /// (`modelOptions` in server/routes.go).
    pub fn draft_tokens(&self, has_draft_layer: bool) -> u32 {
        self.draft_tokens.unwrap_or(if has_draft_layer { USUAL_DRAFT_TOKENS } else { 0 })
    }
}
