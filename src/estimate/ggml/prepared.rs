//! Adds the parts up, for each device.

use super::cache::{Caches, Kept};
use super::devices::Device;
use super::engine::Engine;
use super::graph::Step;
use super::placement::LayerRanges;
use super::weights::{Weights, allocated};
use super::widths::Widths;
use super::{Load, Spread, flash, projector, scratch};
use crate::estimate::runtime;
use crate::model::Span;
use crate::request::{CacheType, Flash, GpuUse, RamUse, Settings, Usage, Workload};
use crate::size::{LARGEST, MIB};

/// The engine's code, tokenizer and graph descriptions.
const PROCESS_BYTES: f64 = 192.0 * MIB as f64;

/// A load with the work done that no setting changes.
pub struct Prepared {
    pub(super) load: Load,
    engine: Engine,
    pub(super) weights: Weights,
    pub(super) widths: Widths,
    /// For each layer.
    pub(super) kept: Vec<Kept>,
    has_flash_kernels: bool,
    draws_attention_away: bool,
    projector_bytes: f64,
    draft: Option<Box<Prepared>>,
}

impl Workload for Prepared {
    fn usage(&self, settings: &Settings) -> Usage {
        let mut usage = self.contexts(settings, self.load.contexts.max(1).into());
        self.add_projector(&mut usage, settings);
        self.add_draft(&mut usage, settings);
        if let Some(first) = usage.gpus.first_mut() {
            add_side(first, GpuUse { weights: self.load.extra_bytes, ..GpuUse::default() });
        }
        // The engine makes a context on each GPU that it lists, if only to ask what is free.
        for (used, gpu) in usage.gpus.iter_mut().zip(&self.load.gpus) {
            used.runtime = if used.itemised() > 0 { runtime::allowance(gpu) } else { runtime::context(gpu) };
            used.late += if used.late > 0 { runtime::outgrown_scratch(gpu) } else { 0 };
        }
        usage
    }
}

impl Prepared {
    pub(super) fn new(load: Load) -> Self {
        let engine = load.engine;
        let kept = load.model.blocks.iter().map(|block| Kept::by(block, &load));
        Self {
            engine,
            weights: Weights::new(&load, engine),
            widths: Widths::of(&load),
            kept: kept.chain([Kept::default()]).collect(),
            has_flash_kernels: load.supports_flash(),
            draws_attention_away: flash::strays_from_cpu(&load),
            projector_bytes: load.projector.iter().flat_map(|projector| &projector.tensors).map(allocated).sum(),
            draft: load.draft.as_ref().map(|draft| Box::new(draft.load.clone().prepare())),
            load,
        }
    }

    /// The weights, and this many contexts over them. Where the placement is in doubt, each GPU gets its worse case.
    fn contexts(&self, settings: &Settings, count: f64) -> Usage {
        let (likely, other) = LayerRanges::candidates(&self.load, self.engine, settings);
        let mut usage = self.placed(&likely, settings, count);
        if let Some(other) = other {
            for (used, other) in usage.gpus.iter_mut().zip(self.placed(&other, settings, count).gpus) {
                *used = std::cmp::max_by_key(*used, other, GpuUse::itemised);
            }
        }
        usage
    }

    fn placed(&self, placement: &LayerRanges, settings: &Settings, contexts: f64) -> Usage {
        let caches = &Caches::new(&self.load, self.engine, &self.widths, settings);
        let step = Step {
            engine: self.engine,
            widths: &self.widths,
            caches,
            flash: self.flashes(placement, settings),
            pipelined: self.is_pipelined(settings),
            converts_cache: settings.cache.key != CacheType::F16 || settings.cache.value != CacheType::F16,
        };
        let devices = self.devices(placement, settings, &step);

        let used = |(device, gpu): (&Device, _)| {
            let pool = if device.work.any() { scratch::pool(&step, &device.work, gpu) } else { 0.0 };
            let unseen = contexts * pool + device.slices * scratch::GRANULE;
            // A model that drafts for itself has a second context beside its output layer.
            let buffers =
                contexts * if device.work.logits && self.load.self_draft_tokens.is_some() { 2.0 } else { 1.0 };
            let buffer = step.buffer(&device.work);
            let share = (device.weights.bytes / self.weights.offloadable.max(1.0)).min(1.0);
            GpuUse {
                weights: whole(device.weights.bytes),
                cache: whole(contexts * device.cache),
                compute: whole(buffers * buffer + unseen),
                runtime: 0,
                file: whole(share * self.load.model.file_bytes as f64),
                unseen_by_fitter: whole(unseen + (buffers - 1.0) * buffer),
                late: whole(contexts * pool),
            }
        };
        let gpus = devices.gpus.iter().zip(&self.load.gpus).map(used).collect();
        Usage { gpus, ram: self.ram(&devices.cpu, &step, settings, contexts) }
    }

    /// Left to itself, the engine turns flash attention off unless each block's own device would run it.
    fn flashes(&self, placement: &LayerRanges, settings: &Settings) -> bool {
        let model = &self.load.model;
        match settings.flash {
            Flash::Off => false,
            _ if !model.rules.allows_flash => false,
            Flash::On => true,
            Flash::Auto if self.load.gpus.is_empty() => true,
            Flash::Auto => {
                let strays = self.draws_attention_away && placement.gpu_of(0).is_none();
                self.has_flash_kernels && flash::takes_cache(self.engine, settings.cache) && !strays
            }
        }
    }

    fn is_pipelined(&self, settings: &Settings) -> bool {
        let Load { gpus, spread, overrides, model, .. } = &self.load;
        let all_on_gpus = settings.gpu_layers >= model.layers && settings.cache_on_gpu;
        gpus.len() > 1 && *spread == Spread::Layers && all_on_gpus && overrides.is_empty() && settings.cpu_experts == 0
    }

    fn ram(&self, cpu: &Device, step: &Step, settings: &Settings, contexts: f64) -> RamUse {
        let Load { mapped, embeddings, checkpoints, prompt_cache, full_windows, .. } = self.load;
        let (caches, slots) = (step.caches, f64::from(settings.slots));
        let outputs = 4.0 * self.widths.logits * if embeddings { caches.batch } else { slots };
        let buffers = cpu.cache + step.buffer(&cpu.work).max(step.host_buffer()) + outputs;
        let (mapped, copied) = if mapped { (cpu.weights.bytes, 0.0) } else { (0.0, cpu.weights.bytes) };

        // A checkpoint holds what cannot be rewound: a sequence's windows and recurrent state.
        let rewound = |kept: &Kept| Kept {
            span: kept.span.filter(|&span| span == Span::Window && !full_windows),
            side: None,
            ..*kept
        };
        let is_plain = checkpoints == 0 || self.widths.state + self.widths.window.keys == 0.0;
        let snapshot: f64 = if is_plain { 0.0 } else { self.kept.iter().map(|kept| caches.of(&rewound(kept))).sum() };
        RamUse {
            resident: whole(PROCESS_BYTES + contexts * buffers + copied),
            mapped: whole(mapped),
            prompt_cache: whole(prompt_cache as f64 + f64::from(checkpoints) * snapshot),
        }
    }

    /// It goes whole to the first GPU, wherever the layers are.
    fn add_projector(&self, usage: &mut Usage, settings: &Settings) {
        let separate = self.load.projector.as_deref();
        let Some(encoder) = &separate.unwrap_or(&self.load.model).encoder else { return };
        let weights = whole(self.projector_bytes + self.weights.encoder);
        let flash = settings.flash != Flash::Off && (self.load.projector_flashes || !settings.projector_on_gpu);
        let compute = whole(projector::compute(encoder, self.engine, flash));
        let file = separate.map_or(0, |projector| projector.file_bytes);
        match usage.gpus.first_mut().filter(|_| settings.projector_on_gpu) {
            Some(first) => add_side(first, GpuUse { weights, compute, file, late: compute, ..GpuUse::default() }),
            None => usage.ram.resident += weights + compute,
        }
    }

    fn add_draft(&self, usage: &mut Usage, main: &Settings) {
        let (Some(prepared), Some(draft)) = (&self.draft, &self.load.draft) else { return };
        let (slots, contexts) = if self.engine.shared_draft_context { (main.slots, 1) } else { (1, main.slots.max(1)) };
        let is_shared = self.load.unified && self.engine.shares_unified_cache;
        let context = if is_shared { main.context } else { main.context.div_ceil(contexts.into()) };
        let settings = Settings {
            context: draft.context.unwrap_or(context),
            slots,
            cache: draft.cache.unwrap_or(main.cache),
            gpu_layers: draft.gpu_layers,
            cpu_experts: 0,
            ..main.clone()
        };
        let drafted = prepared.contexts(&settings, contexts.into());
        for (&index, side) in draft.gpu_indices.iter().zip(drafted.gpus) {
            usage.gpus.get_mut(index).into_iter().for_each(|used| add_side(used, side));
        }
        usage.ram.resident += drafted.ram.resident.saturating_sub(whole(PROCESS_BYTES));
        usage.ram.mapped += drafted.ram.mapped;
    }
}

/// Adds a second model, of which the engine's fitter knows nothing.
fn add_side(used: &mut GpuUse, side: GpuUse) {
    used.weights += side.weights;
    used.cache += side.cache;
    used.compute += side.compute;
    used.file += side.file;
    used.late += side.late;
    used.unseen_by_fitter += side.itemised();
}

fn whole(bytes: f64) -> u64 {
    (bytes.ceil() as u64).min(LARGEST)
}
