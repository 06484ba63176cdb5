//! How much room the user wants, and what they will give up for it.

use crate::request::CacheType;

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub margin: Margin,
    /// Bytes left alone on each GPU.
    pub reserve: u64,
    /// The share of a GPU's total memory, 0 to 1, that a plan stays below so as to raise no alarm.
    pub ceiling: Option<f64>,
    pub keep: Vec<Keep>,
    /// For each slot.
    pub min_context: u64,
    /// Requests served at once.
    pub min_concurrency: u32,
    /// The smallest cache type allowed. Any 8-bit type passes for `q8_0`.
    pub min_cache: CacheType,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            margin: Margin::Factor(1.15),
            reserve: 0,
            ceiling: None,
            keep: Vec::new(),
            min_context: 8192,
            min_concurrency: 1,
            min_cache: CacheType::Q8_0,
        }
    }
}

impl Policy {
    /// The one that breaks none of `policies`. It has the least `min_context`, since each model has its own floor.
    pub fn strictest(policies: &[Self]) -> Self {
        let stricter = |one: Self, other: Self| Self {
            margin: match (one.margin, other.margin) {
                (Margin::Factor(one), Margin::Factor(other)) => Margin::Factor(one.max(other)),
                (Margin::Exact, margin) | (margin, Margin::Exact) => margin,
            },
            reserve: one.reserve.max(other.reserve),
            ceiling: one.ceiling.into_iter().chain(other.ceiling).reduce(f64::min),
            min_context: one.min_context.min(other.min_context),
            min_concurrency: one.min_concurrency.max(other.min_concurrency),
            min_cache: std::cmp::max_by_key(one.min_cache, other.min_cache, |kind| kind.bytes_per_32),
            keep: one.keep.iter().chain(other.keep.iter().filter(|kept| !one.keeps(**kept))).copied().collect(),
        };
        policies.iter().cloned().reduce(stricter).unwrap_or_default()
    }

    pub fn keeps(&self, setting: Keep) -> bool {
        self.keep.contains(&setting) || self.keep.contains(&Keep::All)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Margin {
    /// A GPU needs at least file size × this + KV cache.
    Factor(f64),
    /// Only the itemised estimate counts.
    Exact,
}

/// The names that `--keep` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Keep {
    Split,
    Flash,
    Ctx,
    Slots,
    Kv,
    Experts,
    Batch,
    Projector,
    /// A draft model's place on the GPU
    Draft,
    Graphs,
    Layers,
    /// No GPU is left out
    Gpus,
    /// The RAM that prompt caches and checkpoints may take
    PromptCache,
    Share,
    /// How many models Ollama or a router keeps loaded
    Models,
    All,
}
