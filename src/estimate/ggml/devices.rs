//! What each device holds under a placement, and what it does.

use super::cache::Caches;
use super::graph::{Step, Work};
use super::placement::LayerRanges;
use super::weights::Group;
use super::{Prepared, Spread};
use crate::model::Span;
use crate::request::Settings;

/// Smaller batches run where their weights are.
const LEAST_OFFLOADED_BATCH: f64 = 32.0;

/// What lies on one device, and what it does.
#[derive(Clone, Copy, Default)]
pub(super) struct Device {
    pub weights: Group,
    pub cache: f64,
    /// Slices of matrices that are divided by rows, each an allocation of its own.
    pub slices: f64,
    pub work: Work,
}

pub(super) struct DeviceLoads {
    pub gpus: Vec<Device>,
    pub cpu: Device,
}

impl DeviceLoads {
    fn at(&mut self, gpu: Option<usize>) -> &mut Device {
        gpu.map_or(&mut self.cpu, |index| &mut self.gpus[index])
    }
}

impl Prepared {
    pub(super) fn devices(&self, placement: &LayerRanges, settings: &Settings, step: &Step) -> DeviceLoads {
        let mut devices = self.fill(placement, settings, step.caches);
        self.assign_work(&mut devices, placement, settings, step);
        devices
    }

    /// Puts the weights and caches on their devices.
    fn fill(&self, placement: &LayerRanges, settings: &Settings, caches: &Caches) -> DeviceLoads {
        let mut devices = DeviceLoads { gpus: vec![Device::default(); self.load.gpus.len()], cpu: Device::default() };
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

    fn head_device(&self, placement: &LayerRanges) -> Option<usize> {
        self.weights.head.sent_to.unwrap_or_else(|| placement.gpu_of(self.kept.len() - 1))
    }

    /// Shares out what is divided within a layer, and not by whole layers.
    fn divide(&self, gpus: &mut [Device], placement: &LayerRanges, matrices: f64, count: f64) {
        let (weights, cache) = gpus.iter().fold((0.0, 0.0), |sum, gpu| (sum.0 + gpu.weights.bytes, sum.1 + gpu.cache));
        for (device, &share) in gpus.iter_mut().zip(&placement.shares) {
            if self.load.spread == Spread::Tensors {
                (device.weights.bytes, device.cache) = (share * weights, share * cache);
                device.work.blocks = device.weights.bytes > 0.0;
            } else if share * matrices > 0.0 {
                device.weights.bytes += share * matrices;
                device.slices = count;
                device.work.shares_rows = true;
                device.work.blocks = true;
            }
        }
    }

    /// Each device computes with its own weights, and in large batches the first GPU also with those in RAM.
    fn assign_work(&self, devices: &mut DeviceLoads, placement: &LayerRanges, settings: &Settings, step: &Step) {
        let head = self.head_device(placement);
        devices.at(head).work.logits = true;
        // Without flash attention, a cache that is kept off the GPUs is read by the CPU.
        let attends = settings.cache_on_gpu || step.flash;
        let first_readers =
            [Span::Full, Span::Window].map(|span| self.kept.iter().position(|kept| kept.span == Some(span)));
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
            let reads_first = first_readers.iter().flatten().any(|block| placement.ranges[index].contains(block));
            work.inherits_masks = follows && !reads_first && self.load.spread != Spread::Tensors;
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
            // Experts can follow each other with no attention between them to clear the gaps.
            let serves_others = placement.ranges.iter().skip(first + 1).any(|range| !range.is_empty());
            let in_a_row = serves_others || self.widths.state > 0.0;
            work.stranded_weight = if in_a_row { self.weights.expert_inlet.min(cpu.weights.largest) } else { 0.0 };
            if cpu.work.logits {
                (work.logits, work.borrowed_head) = (true, self.weights.head.bytes);
            }
            cpu.work = Work::default();
        }
        cpu.work.blocks |= !attends;
        cpu.work.attention = cpu.work.blocks;
    }
}
