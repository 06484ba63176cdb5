//! The memory of llama.cpp and the engines built on it. `docs/estimate.md` explains each formula.
//!
//! Sizes are `f64` until the end: exact for any real machine, and no header or setting can make them overflow.

mod cache;
mod devices;
mod engine;
mod flash;
mod graph;
mod placement;
mod prepared;
mod projector;
mod scratch;
mod weights;
mod widths;

use std::collections::HashSet;
use std::rc::Rc;

pub use self::engine::{Engine, NEWEST_MEASURED_BUILD};
pub use self::prepared::Prepared;
use crate::machine::Gpu;
use crate::model::gguf::Tensor;
use crate::model::{Model, TensorRole};
use crate::request::{CacheType, CacheTypes};

/// What the ladder cannot change about a load.
#[derive(Clone)]
pub struct Load {
    pub engine: Engine,
    pub model: Rc<Model>,
    pub gpus: Vec<Gpu>,
    pub spread: Spread,
    /// In order of precedence. `Settings::cpu_experts` comes after them.
    pub overrides: Vec<Override>,
    /// All slots share one cache of `Settings::context` cells. Otherwise it is divided among them.
    pub unified: bool,
    /// Sliding-window layers get a full-size cache.
    pub full_windows: bool,
    /// Cells beyond the context, and beyond a window, before rounding up.
    pub extra_cells: u64,
    pub extra_window_cells: u64,
    /// Whole contexts made over the one set of weights.
    pub contexts: u32,
    /// Large batches run on the first GPU even where the weights are in RAM.
    pub op_offload: bool,
    /// Weights in RAM are neither locked nor copied.
    pub mapped: bool,
    pub embeddings: bool,
    pub prompt_cache: u64,
    /// Checkpoints kept for each slot of a sliding-window or recurrent model.
    pub checkpoints: u32,
    pub projector: Option<Rc<Model>>,
    /// On a GPU, the projector follows the flash attention setting. Otherwise it goes without there.
    pub projector_flashes: bool,
    pub adapters: Vec<Rc<Model>>,
    pub draft: Option<Box<Draft>>,
    /// Tokens drafted at a time by the model's own prediction layers.
    pub self_draft_tokens: Option<u32>,
    /// Further bytes on the first GPU, such as an image or speech model.
    pub extra_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    Layers,
    /// Everything goes to this GPU.
    Single(usize),
    /// Each matrix is divided by rows.
    Rows {
        main: usize,
    },
    /// Weights and cache are both divided.
    Tensors,
}

#[derive(Clone, Debug)]
pub struct Override {
    pub tensors: Tensors,
    /// An index into `Load::gpus`, or `None` for RAM.
    pub gpu: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Tensors {
    Named(Rc<HashSet<String>>),
    /// The experts, or the dense feed-forward weights, of this many leading blocks.
    Experts(u32),
    FeedForward(u32),
}

/// A second, smaller model. It follows the main model's slots, batch, split and flash attention.
#[derive(Clone)]
pub struct Draft {
    pub load: Load,
    pub gpu_layers: u32,
    /// For each of its GPUs, the index in the main load's.
    pub gpu_indices: Vec<usize>,
    /// `None` follows the main model.
    pub cache: Option<CacheTypes>,
    pub context: Option<u64>,
}

impl Load {
    /// A plain load on the llama.cpp `build` that the tool behaves like: one unified cache, mapped weights, no side models.
    pub fn new(build: u32, model: Rc<Model>, gpus: Vec<Gpu>) -> Self {
        Self {
            engine: Engine::of(build),
            model,
            gpus,
            spread: Spread::Layers,
            overrides: Vec::new(),
            unified: true,
            full_windows: false,
            extra_cells: 0,
            extra_window_cells: 0,
            contexts: 1,
            op_offload: true,
            mapped: true,
            embeddings: false,
            prompt_cache: 0,
            checkpoints: 0,
            projector: None,
            projector_flashes: true,
            adapters: Vec::new(),
            draft: None,
            self_draft_tokens: None,
            extra_bytes: 0,
        }
    }

    /// Whether this build can run flash attention for this model on these GPUs.
    pub fn supports_flash(&self) -> bool {
        flash::has_kernels(self)
    }

    /// The quantised cache types that work with flash attention here, largest first.
    pub fn smaller_caches(&self) -> Vec<CacheType> {
        let follower = self.draft.as_ref().filter(|draft| draft.cache.is_none());
        let works = flash::can_quantise(self) && follower.is_none_or(|draft| flash::can_quantise(&draft.load));
        if works { vec![CacheType::Q8_0, CacheType::Q4_0] } else { Vec::new() }
    }

    /// Why the estimate is rough, if it is.
    pub fn rough(&self) -> Option<String> {
        let unmeasured = self.spread == Spread::Tensors && self.gpus.len() > 1;
        let spread = || unmeasured.then(|| "a split by tensors is experimental in the engine".into());
        self.model.doubt.clone().or_else(spread).or_else(|| self.draft.as_ref()?.load.rough())
    }

    /// Does the work that no setting changes, such as matching overrides to tensors.
    pub fn prepare(self) -> Prepared {
        Prepared::new(self)
    }
}

impl Tensors {
    fn contain(&self, tensor: &Tensor) -> bool {
        let leads = |count: &u32| matches!(tensor.role, TensorRole::Block(index) if index < *count as usize);
        match self {
            Self::Named(names) => names.contains(&tensor.name),
            Self::Experts(count) => leads(count) && tensor.is_expert(),
            Self::FeedForward(count) => leads(count) && tensor.is_dense_feed_forward(),
        }
    }
}
