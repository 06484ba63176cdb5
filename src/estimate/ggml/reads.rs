//! What each device reads to generate one token.

use super::cache::Caches;
use super::devices::{Device, DeviceLoads};
use super::placement::LayerRanges;
use super::{Prepared, Spread, whole};
use crate::model::Span;
use crate::request::{Reads, Settings, Usage};

/// Speed is predicted with a quarter of a request's context filled, or this many tokens if that is less.
const MOST_FILLED_TOKENS: f64 = 8192.0;

impl Prepared {
    pub(super) fn add_reads(
        &self,
        usage: &mut Usage,
        devices: &DeviceLoads,
        placement: &LayerRanges,
        caches: &Caches,
        settings: &Settings,
    ) {
        let (load, in_ram) = (&self.load, &mut usage.ram.per_token);
        let weights = |device: &Device| device.weights.bytes - device.weights.unread;
        // A tied output matrix is the table of embeddings, which is otherwise only looked up.
        let head = self.weights.head;
        let table_as_head = if head.tied && self.head_device(placement).is_none() { head.bytes } else { 0.0 };
        in_ram.weights = whole(weights(&devices.cpu) - self.weights.inputs + table_as_head);
        in_ram.tells_speed = !load.embeddings
            && !load.model.is_embedding
            && (load.spread == Spread::Layers || load.gpus.len() < 2)
            && settings.expert_cache_mib == 0
            && self.weights.sent_to_gpu.iter().all(|&bytes| bytes == 0.0);
        for (used, device) in usage.gpus.iter_mut().zip(&devices.gpus) {
            used.per_token.weights = whole(weights(device));
        }

        let depth = (caches.cells(Span::Full) / 4.0).min(MOST_FILLED_TOKENS);
        let [key, value] = [settings.cache.key, settings.cache.value].map(|kind| kind.bytes_per_32 as f64 / 32.0);
        let value = if load.model.latent { 0.0 } else { value };
        for (index, (block, kept)) in load.model.blocks.iter().zip(&self.kept).enumerate() {
            let cells = match kept.span {
                Some(Span::Full) => depth,
                Some(Span::Window) => depth.min(load.model.window as f64),
                None => 0.0,
            };
            let (cache, state) = (cells * (kept.keys * key + kept.values * value), 4.0 * kept.state);
            let gpu = placement.gpu_of(index);
            match gpu.filter(|_| settings.cache_on_gpu) {
                Some(gpu) => usage.gpus[gpu].per_token.add_cache(cache + state),
                // The CPU reads the cache once for each query head, not for each group of them (ggml-cpu/ops.cpp).
                None => in_ram.add_cache(cache * (block.heads / block.kv_heads.max(1)).max(1) as f64 + state),
            }
            if let Some(Reads { dense_layers, expert_layers, .. }) = gpu.map(|gpu| &mut usage.gpus[gpu].per_token) {
                *(if block.expert_width > 0 { expert_layers } else { dense_layers }) += 1;
            }
        }
    }
}

impl Reads {
    fn add_cache(&mut self, bytes: f64) {
        self.cache = self.cache.saturating_add(bytes as u64);
    }
}
