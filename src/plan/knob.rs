//! The settings that a plan can change.

use crate::request::{Request, Settings};

/// Each stands for the field of `Settings` with the like name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Knob {
    Share,
    Split,
    Flash,
    LoadedModels,
    Cache,
    ExpertCache,
    Experts,
    Batch,
    Context,
    Projector,
    Slots,
    Graphs,
    Layers,
    CacheToRam,
    Offload,
}

impl Knob {
    /// Those that say where the weights go.
    pub const PLACEMENT: [Self; 3] = [Self::Split, Self::Experts, Self::Layers];
    /// Cheapest first.
    const ALL: [Self; 15] = [
        Self::Share,
        Self::Split,
        Self::Flash,
        Self::LoadedModels,
        Self::Cache,
        Self::ExpertCache,
        Self::Experts,
        Self::Batch,
        Self::Context,
        Self::Projector,
        Self::Slots,
        Self::Graphs,
        Self::Layers,
        Self::CacheToRam,
        Self::Offload,
    ];

    /// Flash attention that comes with a smaller cache is part of that change.
    pub fn changed(request: &Request, settings: &Settings) -> Vec<Self> {
        let differs = |knob: &Self| knob.taken_from(&request.asked, settings) != *settings;
        let implied = |knob: &Self| *knob == Self::Flash && cache_relies_on_flash(request, settings);
        Self::ALL.into_iter().filter(|knob| differs(knob) && !implied(knob)).collect()
    }

    /// `settings`, with this knob as it is in `source`.
    pub fn taken_from(self, source: &Settings, settings: &Settings) -> Settings {
        let mut result = settings.clone();
        match self {
            Self::Share => result.share = source.share,
            Self::Split => result.split.clone_from(&source.split),
            Self::Flash => result.flash = source.flash,
            Self::LoadedModels => result.loaded_models = source.loaded_models,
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

    /// It frees VRAM by putting weights in RAM.
    pub fn moves_weights(self) -> bool {
        matches!(self, Self::Experts | Self::Layers | Self::Offload)
    }
}

pub(super) fn cache_relies_on_flash(request: &Request, settings: &Settings) -> bool {
    request.allowed.caches_need_flash && settings.cache != request.asked.cache
}
