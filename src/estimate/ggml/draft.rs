//! Speculation: a second context that guesses tokens for the main one to check.

use std::rc::Rc;

use super::prepared::PROCESS_BYTES;
use super::{Load, Prepared};
use crate::model::{Block, Model, TensorRole};
use crate::request::{CacheType, CacheTypes, GpuSet, GpuUse, Reads, Settings, Usage};

/// A second model. It follows the main model's slots, split and flash attention.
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
    /// Whether the draft is a model of its own, which borrows nothing that lies on the main model's GPUs.
    pub fn draft_can_move(&self) -> bool {
        let is_plain = |model: &Model| model.target_width() == 0 && model.blocks.iter().any(|block| block.caches);
        self.self_draft_tokens.is_none() && self.draft.as_ref().is_some_and(|draft| is_plain(&draft.load.model))
    }

    pub fn draft_cache_can_shrink(&self) -> bool {
        let (load, cache) = match &self.draft {
            Some(draft) => (&draft.load, draft.cache),
            None => (self, self.self_draft_tokens.map(|_| self.self_draft_cache)),
        };
        cache.is_some_and(|cache| !cache.key.is_quantised()) && !load.smaller_caches().is_empty()
    }

    /// How many drafted tokens the recurrent state can be rewound by. It is kept once more for each.
    pub(super) fn rewound_tokens(&self) -> u32 {
        self.self_draft_tokens.unwrap_or(if self.tapped_width() > 0 { self.drafted_tokens } else { 0 })
    }

    /// EAGLE and DFlash drafts read the inputs of some of this model's blocks. This is their width together.
    pub(super) fn tapped_width(&self) -> u64 {
        self.draft.as_ref().map_or(0, |draft| draft.load.model.target_width())
    }
}

impl Model {
    /// For a draft that reads the inputs of some of its target's blocks, their width together. Otherwise 0.
    pub(super) fn target_width(&self) -> u64 {
        self.tensor("fc.weight").map_or(0, |projection| projection.shape[0])
    }

    /// The model as multi-token prediction runs it: its prediction blocks, with the others emptied.
    fn prediction_blocks(&self) -> Self {
        let kept = |block: &Block| if block.predicts { Block { predicts: false, ..*block } } else { Block::default() };
        let in_trunk = |role| matches!(role, TensorRole::Block(at) if self.blocks.get(at).is_some_and(|b| !b.predicts));
        let mut model = Self { blocks: self.blocks.iter().map(kept).collect(), encoder: None, ..self.clone() };
        model.tensors.retain(|tensor| !in_trunk(tensor.role));
        model
    }
}

#[derive(Clone)]
pub(super) struct PreparedDraft {
    draft: Draft,
    prepared: Prepared,
    /// It is a second context over the main model's own weights.
    shares_weights: bool,
    /// The engine's fitter loads it without its target, which one that borrows from the target cannot do.
    can_load_alone: bool,
}

impl PreparedDraft {
    pub fn of(main: &Load) -> Option<Self> {
        let predicts = |load: &Load| main.self_draft_tokens.is_some() && load.model.blocks.iter().any(|b| b.predicts);
        let mut draft = match &main.draft {
            Some(draft) => Draft::clone(draft),
            None if predicts(main) => Draft {
                // Marked as mapped, its weights in RAM are kept apart from its buffers, and so can be left out.
                load: Load {
                    mapped: true,
                    self_draft_tokens: None,
                    projector: None,
                    adapters: Vec::new(),
                    ..main.clone()
                },
                gpu_layers: 0,
                gpu_indices: (0..main.gpus.len()).collect(),
                cache: Some(main.self_draft_cache),
                context: None,
            },
            None => return None,
        };
        if predicts(&draft.load) {
            draft.load.model = Rc::new(draft.load.model.prediction_blocks());
        }
        (draft.load.ngram_tokens, draft.load.embeddings) = (0, false);
        let model = &draft.load.model;
        let has_cache = model.blocks.iter().any(|block| block.caches || block.recurrence.is_some());
        let borrows_tables = model.target_width() > 0
            && ["token_embd.weight", "output.weight"].iter().any(|name| model.tensor(name).is_none());
        // One that reads its target's cache reads it in the target's types.
        draft.cache = draft.cache.filter(|_| has_cache);
        let mut prepared = draft.load.clone().prepare();
        prepared.widths.serve(&main.model, &draft.load.model);
        Some(Self {
            can_load_alone: has_cache && !borrows_tables,
            shares_weights: main.draft.is_none(),
            prepared,
            draft,
        })
    }

    pub fn add_to(&self, usage: &mut Usage, load: &Load, main: &Settings) {
        let engine = load.engine;
        let (slots, contexts) = if engine.shared_draft_context { (main.slots, 1) } else { (1, main.slots.max(1)) };
        let is_shared = load.unified && engine.shares_unified_cache;
        let context = if is_shared { main.context } else { main.context.div_ceil(contexts.into()) };
        let mut settings = Settings {
            context: self.draft.context.unwrap_or(context),
            slots,
            cache: self.draft.cache.unwrap_or(main.cache),
            batch: load.draft_batch.unwrap_or(main.batch),
            gpu_layers: if self.shares_weights { main.gpu_layers } else { self.draft.gpu_layers },
            cpu_experts: if self.shares_weights { main.cpu_experts } else { 0 },
            cpu_feed_forward: if self.shares_weights { main.cpu_feed_forward } else { 0 },
            expert_cache_mib: 0,
            unused_gpus: main.unused_gpus.among(self.draft.gpu_indices.iter().copied()),
            ..main.clone()
        };
        if main.small_draft_cache {
            settings.cache = CacheTypes::both(CacheType::Q8_0);
        }
        if !main.draft_on_gpu {
            (settings.gpu_layers, settings.unused_gpus) = (0, GpuSet::ALL);
        }
        let drafted = self.prepared.contexts(&settings, contexts.into());
        for (&index, mut side) in self.draft.gpu_indices.iter().zip(drafted.gpus) {
            if self.shares_weights {
                side = GpuUse { weights: 0, file: 0, per_token: Reads::default(), ..side };
            }
            if !(engine.fit_counts_side_models && self.can_load_alone) {
                side.unseen_by_fitter = side.itemised();
            }
            usage.gpus.get_mut(index).into_iter().for_each(|used| super::add(used, side));
        }
        usage.ram.resident += drafted.ram.resident.saturating_sub(PROCESS_BYTES);
        if !self.shares_weights {
            usage.ram.mapped += drafted.ram.mapped;
            // It runs at least once for each token. How many of its guesses are kept cannot be known.
            usage.ram.per_token.weights += drafted.ram.per_token.weights;
        }
        usage.ram.per_token.tells_speed = false;
    }
}
