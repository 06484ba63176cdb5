//! Adds the parts up, for each device.

use super::cache::{Caches, Kept};
use super::graph::{Step, Work};
use super::placement::Placement;
use super::quirks::Quirks;
use super::weights::{Group, Weights, allocated};
use super::widths::Widths;
use super::{Load, Spread, flash, projector, scratch};
use crate::estimate::{GpuUse, RamUse, Usage, Workload, runtime};
use crate::model::Span;
use crate::request::{CacheType, Flash, Settings};
use crate::size::{LARGEST, MIB};

/// Smaller batches run where their weights are.
const LEAST_OFFLOADED_BATCH: f64 = 32.0;
/// The engine's code, tokenizer and graph descriptions.
const PROCESS_BYTES: f64 = 192.0 * MIB as f64;

/// A load with the work done that no setting changes.
pub struct Prepared {
    load: Load,
    quirks: Quirks,
    weights: Weights,
    widths: Widths,
    /// For each layer.
    kept: Vec<Kept>,
    has_flash_kernels: bool,
    projector_bytes: f64,
    draft: Option<Box<Prepared>>,
}

/// What lies on one device, and what it does.
#[derive(Clone, Copy, Default)]
struct Device {
    weights: Group,
    cache: f64,
    /// Slices of matrices that are divided by rows, each an allocation of its own.
    slices: f64,
    work: Work,
}

struct Devices {
    gpus: Vec<Device>,
    cpu: Device,
}

impl Devices {
    fn at(&mut self, gpu: Option<usize>) -> &mut Device {
        gpu.map_or(&mut self.cpu, |index| &mut self.gpus[index])
    }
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
        }
        usage
    }
}

impl Prepared {
    pub(super) fn new(load: Load) -> Self {
        let quirks = Quirks::of(load.build);
        let kept = load.model.blocks.iter().map(|block| Kept::by(block, &load));
        Self {
            quirks,
            weights: Weights::new(&load, quirks),
            widths: Widths::of(&load.model),
            kept: kept.chain([Kept::default()]).collect(),
            has_flash_kernels: load.supports_flash(),
            projector_bytes: load.projector.iter().flat_map(|projector| &projector.tensors).map(allocated).sum(),
            draft: load.draft.as_ref().map(|draft| Box::new(draft.load.clone().prepare())),
            load,
        }
    }

    /// The weights, and this many contexts over them. Where the placement is in doubt, each GPU gets its worse case.
    fn contexts(&self, settings: &Settings, count: f64) -> Usage {
        let (likely, other) = Placement::candidates(&self.load, self.quirks, settings);
        let mut usage = self.placed(&likely, settings, count);
        if let Some(other) = other {
            for (used, other) in usage.gpus.iter_mut().zip(self.placed(&other, settings, count).gpus) {
                *used = std::cmp::max_by_key(*used, other, GpuUse::itemised);
            }
        }
        usage
    }

    fn placed(&self, placement: &Placement, settings: &Settings, contexts: f64) -> Usage {
        let caches = &Caches::new(&self.load, self.quirks, &self.widths, settings);
        let step = Step {
            quirks: self.quirks,
            widths: &self.widths,
            caches,
            flash: self.flashes(placement, settings),
            pipelined: self.is_pipelined(settings),
            converts_cache: settings.cache.key != CacheType::F16 || settings.cache.value != CacheType::F16,
        };
        let mut devices = self.fill(placement, settings, caches);
        self.assign_work(&mut devices, placement, settings, &step);

        let used = |(device, gpu): (&Device, _)| {
            let pool = if device.work.any() { scratch::pool(&step, &device.work, gpu) } else { 0.0 };
            let exchange = if device.slices > 0.0 { step.floats(self.widths.matrices.sides) } else { 0.0 };
            let unseen = contexts * (pool + exchange) + device.slices * scratch::GRANULE;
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
            }
        };
        let gpus = devices.gpus.iter().zip(&self.load.gpus).map(used).collect();
        Usage { gpus, ram: self.ram(&devices.cpu, &step, settings, contexts) }
    }

    /// Left to itself, the engine turns flash attention off unless each block's own device would run it.
    fn flashes(&self, placement: &Placement, settings: &Settings) -> bool {
        let model = &self.load.model;
        match settings.flash {
            Flash::Off => false,
            _ if !model.rules.allows_flash => false,
            Flash::On => true,
            Flash::Auto if self.load.gpus.is_empty() => true,
            Flash::Auto => {
                // Sinks are weights: from RAM they draw the operation to the first GPU, away from its cache.
                let strays = model.blocks.first().is_some_and(|block| block.sinks) && placement.gpu_of(0).is_none();
                self.has_flash_kernels && flash::takes_cache(self.quirks, settings.cache) && !strays
            }
        }
    }

    fn is_pipelined(&self, settings: &Settings) -> bool {
        let Load { gpus, spread, overrides, model, .. } = &self.load;
        let all_on_gpus = settings.gpu_layers >= model.layers && settings.cache_on_gpu;
        gpus.len() > 1 && *spread == Spread::Layers && all_on_gpus && overrides.is_empty() && settings.cpu_experts == 0
    }

    /// Puts the weights and caches on their devices.
    fn fill(&self, placement: &Placement, settings: &Settings, caches: &Caches) -> Devices {
        let mut devices = Devices { gpus: vec![Device::default(); self.load.gpus.len()], cpu: Device::default() };
        let (mut divided, mut divided_count) = (0.0, 0.0);
        for (index, (layer, kept)) in self.weights.layers.iter().zip(&self.kept).enumerate() {
            let gpu = placement.gpu_of(index);
            let device = devices.at(gpu);
            device.weights.add(layer.own);
            device.work.blocks |= index + 1 < self.kept.len();
            if gpu.is_some() {
                divided += layer.divided.bytes;
                divided_count += layer.divided_count;
            } else {
                device.weights.add(layer.divided);
            }
            devices.at(gpu.filter(|_| index >= settings.cpu_experts as usize)).weights.add(layer.experts);
            devices.at(gpu.filter(|_| settings.cache_on_gpu)).cache += caches.of(kept);
        }

        let head = self.weights.head;
        match self.head_device(placement) {
            Some(_) if head.sent_to.is_none() && matches!(self.load.spread, Spread::Rows { .. }) => {
                divided += head.bytes
            }
            gpu if head.tied && (gpu.is_none() || head.sent_to.is_some()) => {}
            gpu => devices.at(gpu).weights.bytes += head.bytes,
        }
        self.divide(&mut devices.gpus, placement, divided, divided_count);
        for (device, &sent) in devices.gpus.iter_mut().zip(&self.weights.sent_to_gpu) {
            device.weights.bytes += sent;
            device.work.blocks |= sent > 0.0;
        }
        devices.cpu.weights.add(self.weights.sent_to_ram);
        devices.cpu.weights.bytes += self.weights.inputs;
        devices
    }

    fn head_device(&self, placement: &Placement) -> Option<usize> {
        self.weights.head.sent_to.unwrap_or_else(|| placement.gpu_of(self.kept.len() - 1))
    }

    /// Shares out what is divided within a layer, and not by whole layers.
    fn divide(&self, gpus: &mut [Device], placement: &Placement, matrices: f64, count: f64) {
        let (weights, cache) = gpus.iter().fold((0.0, 0.0), |sum, gpu| (sum.0 + gpu.weights.bytes, sum.1 + gpu.cache));
        for (device, &share) in gpus.iter_mut().zip(&placement.shares) {
            if self.load.spread == Spread::Tensors {
                (device.weights.bytes, device.cache) = (share * weights, share * cache);
                device.work.blocks = device.weights.bytes > 0.0;
            } else if share * matrices > 0.0 {
                device.weights.bytes += share * matrices;
                device.slices = count;
                device.work.blocks = true;
            }
        }
    }

    /// Each device computes with its own weights, and in large batches the first GPU also with those in RAM.
    fn assign_work(&self, devices: &mut Devices, placement: &Placement, settings: &Settings, step: &Step) {
        let head = self.head_device(placement);
        devices.at(head).work.logits = true;
        // Without flash attention, a cache that is kept off the GPUs is read by the CPU.
        let attends = settings.cache_on_gpu || step.flash;
        let mut follows = false;
        for (index, Device { work, .. }) in devices.gpus.iter_mut().enumerate() {
            // Outside a pipeline, any block's experts may have run on the first GPU.
            let mut entries =
                self.kept[placement.ranges[index].clone()].iter().take(if step.pipelined { 1 } else { usize::MAX });
            work.sums_experts = index > 0 && entries.any(|kept| kept.state > 0.0);
            work.attention = work.blocks && attends;
            work.borrows_cache = work.attention && !settings.cache_on_gpu;
            work.logits |= head.is_some() && work.blocks && self.load.spread == Spread::Tensors;
            work.follows = follows;
            follows |= work.blocks;
        }

        let cpu = &mut devices.cpu;
        let first = if let Spread::Single(only) = self.load.spread { only } else { 0 };
        let helps = self.load.op_offload && step.caches.batch >= LEAST_OFFLOADED_BATCH;
        if let Some(Device { work, .. }) = devices.gpus.get_mut(first).filter(|_| helps) {
            work.blocks |= cpu.work.blocks || cpu.weights.largest > 0.0;
            work.attention |= cpu.work.blocks && attends;
            work.borrows_cache |= cpu.work.blocks && attends;
            work.borrowed_weight = cpu.weights.largest;
            if cpu.work.logits {
                (work.logits, work.borrowed_head) = (true, self.weights.head.bytes);
            }
            cpu.work = Work::default();
        }
        cpu.work.blocks |= !attends;
        cpu.work.attention = cpu.work.blocks;
    }

    fn ram(&self, cpu: &Device, step: &Step, settings: &Settings, contexts: f64) -> RamUse {
        let Load { mapped, embeddings, checkpoints, prompt_cache, full_windows, .. } = self.load;
        let (caches, slots) = (step.caches, f64::from(settings.slots));
        let outputs = 4.0 * self.widths.logits * if embeddings { caches.batch } else { slots };
        let buffers = cpu.cache + step.buffer(&cpu.work).max(step.host_buffer()) + outputs;
        let (mapped, copied) = if mapped { (cpu.weights.bytes, 0.0) } else { (0.0, cpu.weights.bytes) };

        // A checkpoint holds what cannot be rewound: a sequence's windows and recurrent state.
        let rewound =
            |kept: &Kept| Kept { span: kept.span.filter(|&span| span == Span::Window && !full_windows), ..*kept };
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
        let compute = whole(projector::compute(encoder, self.quirks, flash));
        let file = separate.map_or(0, |projector| projector.file_bytes);
        match usage.gpus.first_mut().filter(|_| settings.projector_on_gpu) {
            Some(first) => add_side(first, GpuUse { weights, compute, file, ..GpuUse::default() }),
            None => usage.ram.resident += weights + compute,
        }
    }

    fn add_draft(&self, usage: &mut Usage, main: &Settings) {
        let (Some(prepared), Some(draft)) = (&self.draft, &self.load.draft) else { return };
        let (slots, contexts) = if self.quirks.shared_draft_context { (main.slots, 1) } else { (1, main.slots.max(1)) };
        let context = if self.load.unified { main.context } else { main.context.div_ceil(contexts.into()) };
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
    used.unseen_by_fitter += side.itemised();
}

fn whole(bytes: f64) -> u64 {
    (bytes.ceil() as u64).min(LARGEST)
}
