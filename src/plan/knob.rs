//! The settings that a plan can change.

use crate::request::{Request, Settings};

/// Each stands for the field of `Settings` with the like name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knob {
    Share,
    Split,
    Flash,
    LoadedModels,
    PromptCache,
    Checkpoints,
    Cache,
    DraftCache,
    ExpertCache,
    Experts,
    Batch,
    Context,
    Projector,
    Draft,
    Slots,
    Graphs,
    FeedForward,
    Layers,
    CacheToRam,
    Offload,
    Gpus,
}

impl Knob {
    /// Those that say where the weights go.
    pub const PLACEMENT: [Self; 4] = [Self::Split, Self::Experts, Self::FeedForward, Self::Layers];
    /// Those that have no bearing on VRAM.
    pub const PROMPT_CACHES: [Self; 2] = [Self::PromptCache, Self::Checkpoints];
    /// Cheapest first.
    const ALL: [Self; 21] = [
        Self::Share,
        Self::Split,
        Self::Flash,
        Self::LoadedModels,
        Self::PromptCache,
        Self::Checkpoints,
        Self::Cache,
        Self::DraftCache,
        Self::ExpertCache,
        Self::Experts,
        Self::Batch,
        Self::Context,
        Self::Projector,
        Self::Draft,
        Self::Slots,
        Self::Graphs,
        Self::FeedForward,
        Self::Layers,
        Self::CacheToRam,
        Self::Offload,
        Self::Gpus,
    ];

    /// Flash attention that comes with a smaller cache is part of that change.
    pub fn changed(request: &Request, settings: &Settings) -> Vec<Self> {
        let implied = |knob: &Self| *knob == Self::Flash && cache_relies_on_flash(request, settings);
        Self::ALL.into_iter().filter(|knob| knob.differs(&request.asked, settings) && !implied(knob)).collect()
    }

    pub fn differs(self, one: &Settings, other: &Settings) -> bool {
        self.taken_from(one, other) != *other
    }

    /// `settings`, with each of `knobs` as it is in `source`.
    pub fn all_taken_from(knobs: &[Self], source: &Settings, settings: &Settings) -> Settings {
        knobs.iter().fold(settings.clone(), |settings, knob| knob.taken_from(source, &settings))
    }

    /// `settings`, with this knob as it is in `source`.
    pub fn taken_from(self, source: &Settings, settings: &Settings) -> Settings {
        let mut result = settings.clone();
        match self {
            Self::Share => result.share = source.share,
            Self::Split => result.split.clone_from(&source.split),
            Self::Flash => result.flash = source.flash,
            Self::LoadedModels => result.loaded_models = source.loaded_models,
            Self::PromptCache => result.prompt_cache_mib = source.prompt_cache_mib,
            Self::Checkpoints => result.checkpoints = source.checkpoints,
            Self::DraftCache => result.small_draft_cache = source.small_draft_cache,
            Self::Draft => result.draft_on_gpu = source.draft_on_gpu,
            Self::FeedForward => result.cpu_feed_forward = source.cpu_feed_forward,
            Self::Gpus => result.unused_gpus = source.unused_gpus,
            Self::Cache => result.cache = source.cache,
            Self::ExpertCache => result.expert_cache_mib = source.expert_cache_mib,
            Self::Experts => result.cpu_experts = source.cpu_experts,
            Self::Batch => result.batch = source.batch,
            Self::Context => result.context = source.context,
            Self::Projector => result.projector_on_gpu = source.projector_on_gpu,
            Self::Graphs => result.graphs = source.graphs,
            Self::Slots => result.slots = source.slots,
            Self::Layers => result.gpu_layers = source.gpu_layers,
            Self::CacheToRam => result.cache_on_gpu = source.cache_on_gpu,
            Self::Offload => result.offloaded_gib = source.offloaded_gib,
        }
        result
    }

    /// The knob's value in `settings`, signed so that more is better for the user. 0 for a knob that costs nothing.
    pub fn amount(self, settings: &Settings) -> i64 {
        match self {
            Self::Share | Self::Split | Self::Flash => 0,
            Self::LoadedModels => settings.loaded_models.into(),
            Self::PromptCache => settings.prompt_cache_mib.into(),
            Self::Checkpoints => settings.checkpoints.into(),
            Self::Cache => (settings.cache.key.bytes_per_32 + settings.cache.value.bytes_per_32) as i64,
            Self::DraftCache => (!settings.small_draft_cache).into(),
            Self::ExpertCache => settings.expert_cache_mib.into(),
            Self::Experts => -i64::from(settings.cpu_experts),
            Self::Batch => settings.batch.into(),
            Self::Context => settings.context as i64,
            Self::Projector => settings.projector_on_gpu.into(),
            Self::Draft => settings.draft_on_gpu.into(),
            Self::Slots => settings.slots.into(),
            Self::Graphs => settings.graphs.into(),
            Self::FeedForward => -i64::from(settings.cpu_feed_forward),
            Self::Layers => settings.gpu_layers.into(),
            Self::CacheToRam => settings.cache_on_gpu.into(),
            Self::Offload => -i64::from(settings.offloaded_gib),
            Self::Gpus => -i64::from(settings.unused_gpus.count()),
        }
    }

    /// It frees VRAM by putting weights in RAM.
    pub fn moves_weights(self) -> bool {
        matches!(self, Self::Experts | Self::FeedForward | Self::Layers | Self::Offload)
    }
}

pub(super) fn cache_relies_on_flash(request: &Request, settings: &Settings) -> bool {
    request.allowed.caches_need_flash && settings.cache != request.asked.cache
}
