//! The memory of llama.cpp and the engines built on it. `docs/estimate.md` explains each formula.
//!
//! Sizes are `f64` until the end: exact for any real machine, and no header or setting can make them overflow.

mod answers;
mod cache;
mod devices;
mod draft;
mod engine;
mod flash;
mod graph;
mod placement;
mod prepared;
mod projector;
mod reads;
mod scratch;
mod tensor_split;
mod weights;
mod widths;

use std::collections::HashSet;
use std::rc::Rc;

pub use self::answers::{Answer, Answers, Buffers, Question, Store};
pub use self::draft::Draft;
pub use self::engine::{Engine, NEWEST_MEASURED_BUILD};
pub use self::prepared::Prepared;
use crate::machine::{Backend, Gpu};
use crate::model::gguf::Tensor;
use crate::model::{Model, TensorRole};
use crate::request::{CacheType, CacheTypes, GpuUse};
use crate::size::{GIB, LARGEST};

/// Left to itself, the engine reads a table lazily if it is larger than this (src/llama-model-loader.cpp).
const LAZY_TABLE_BYTES: u64 = 4 * GIB;

/// What the ladder cannot change about a load.
#[derive(Clone)]
pub struct Load {
    pub engine: Engine,
    pub model: Rc<Model>,
    pub gpus: Vec<Gpu>,
    pub spread: Spread,
    /// Each GPU's part of the rows, where that is not its part of the layers.
    pub row_split: Option<Vec<f32>>,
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
    /// Several GPUs work on successive batches at once, where the placement allows.
    pub pipelines: bool,
    /// Large batches run on the first GPU even where the weights are in RAM.
    pub op_offload: bool,
    /// Weights in RAM are neither locked nor copied.
    pub mapped: bool,
    /// A table of per-block inputs that is larger than this stays on disk, in builds that can leave it there.
    pub lazy_above: u64,
    pub embeddings: bool,
    pub projector: Option<Rc<Model>>,
    /// On a GPU, the projector follows the flash attention setting. Otherwise it goes without there.
    pub projector_flashes: bool,
    /// An index into `gpus`.
    pub projector_gpu: usize,
    /// The most tokens that an image may become, where the model's own limit is replaced.
    pub image_tokens: Option<u64>,
    pub adapters: Vec<Rc<Model>>,
    pub draft: Option<Box<Draft>>,
    /// Tokens drafted at a time by the model's own prediction layers.
    pub self_draft_tokens: Option<u32>,
    pub self_draft_cache: CacheTypes,
    /// Tokens guessed at a time by `draft`, and by looking up n-grams.
    pub drafted_tokens: u32,
    pub ngram_tokens: u32,
    /// The batch of the draft's context, where it is not the main one's.
    pub draft_batch: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    Layers,
    /// Each matrix is divided by rows.
    Rows,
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

impl Load {
    /// A plain load on the llama.cpp `build` that the tool behaves like: one unified cache, mapped weights, no side models.
    pub fn new(build: u32, model: Rc<Model>, gpus: Vec<Gpu>) -> Self {
        Self {
            engine: Engine::of(build),
            model,
            gpus,
            spread: Spread::Layers,
            row_split: None,
            overrides: Vec::new(),
            unified: true,
            full_windows: false,
            extra_cells: 0,
            extra_window_cells: 0,
            contexts: 1,
            pipelines: true,
            op_offload: true,
            mapped: true,
            lazy_above: LAZY_TABLE_BYTES,
            embeddings: false,
            projector: None,
            projector_flashes: true,
            projector_gpu: 0,
            image_tokens: None,
            adapters: Vec::new(),
            draft: None,
            self_draft_tokens: None,
            self_draft_cache: CacheTypes::both(CacheType::F16),
            drafted_tokens: 0,
            ngram_tokens: 0,
            draft_batch: None,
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
        // Such a pool keeps more f16 copies of the cache than quantising it saves.
        let hoards = !self.engine.flushes_pool && self.gpus.iter().any(|gpu| gpu.backend() == Backend::Rocm);
        if works && !hoards { vec![CacheType::Q8_0, CacheType::Q4_0] } else { Vec::new() }
    }

    /// Why the estimate is rough, if it is.
    pub fn rough(&self) -> Option<String> {
        let unmeasured = self.spread == Spread::Tensors && self.gpus.len() > 1 && self.model.latent;
        let spread = || unmeasured.then(|| "latent attention was never measured with a split by tensors".into());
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

/// Adds what a projector or a draft takes of a GPU.
fn add(used: &mut GpuUse, side: GpuUse) {
    used.weights += side.weights;
    used.cache += side.cache;
    used.compute += side.compute;
    used.file += side.file;
    used.late += side.late;
    used.per_token.weights += side.per_token.weights;
    used.unseen_by_fitter += side.unseen_by_fitter;
}

fn whole(bytes: f64) -> u64 {
    (bytes.ceil() as u64).min(LARGEST)
}
