//! What an image or audio encoder takes.

use super::{Load, Prepared};
use crate::model::Encoder;
use crate::request::{Flash, GpuUse, Settings, Usage};

/// Builds without flash attention in the encoder scale an image down to 1024 pixels, or 74 patches, a side.
const OLD_LIMIT_POSITIONS: u64 = 74 * 74;

impl Prepared {
    /// It goes whole to one GPU, wherever the layers are.
    pub(super) fn add_projector(&self, usage: &mut Usage, settings: &Settings) {
        let load = &self.load;
        let separate = load.projector.as_deref();
        let Some(encoder) = &separate.unwrap_or(&load.model).encoder else { return };
        let has_kernel = super::flash::takes_even_head(load.engine, encoder.embedding / encoder.heads.max(1));
        let follows_flash = load.projector_flashes && has_kernel || !settings.projector_on_gpu;
        let flash = load.engine.encoder_flash && settings.flash != Flash::Off && follows_flash;

        let positions = largest_input(encoder, load, settings);
        let weights = super::whole(self.projector_bytes + self.weights.encoder);
        let compute = super::whole(buffer(encoder, load, positions, flash) + scratch(encoder, positions));
        let Some(gpu) = usage.gpus.get_mut(load.projector_gpu).filter(|_| settings.projector_on_gpu) else {
            return usage.ram.resident += weights + compute;
        };
        let reserved = encoder.any_size.map_or(positions, |size| size.reserved_tokens * size.patches_per_token);
        let seen = match load.engine.fit_counts_side_models {
            true => weights + super::whole(buffer(encoder, load, reserved.min(positions), flash)),
            false => 0,
        };
        let (file, unseen_by_fitter) = (separate.map_or(0, |file| file.file_bytes), weights + compute - seen);
        super::add(gpu, GpuUse { weights, compute, file, unseen_by_fitter, late: compute, ..GpuUse::default() });
    }
}

/// In patches or audio frames.
fn largest_input(encoder: &Encoder, load: &Load, settings: &Settings) -> u64 {
    let Some(size) = encoder.any_size else { return encoder.positions };
    let positions = load.image_tokens.map_or(encoder.positions, |tokens| tokens.saturating_mul(size.patches_per_token));
    positions.min(if !load.engine.encoder_flash {
        OLD_LIMIT_POSITIONS
    } else if size.fits_one_batch && load.engine.fits_image_to_batch {
        u64::from(settings.batch) * size.patches_per_token
    } else {
        u64::MAX
    })
}

fn buffer(encoder: &Encoder, load: &Load, positions: u64, flash: bool) -> f64 {
    let [positions, embedding, feed_forward] = [positions, encoder.embedding, encoder.feed_forward].map(|n| n as f64);
    // A gate makes three activations of one. Attention holds the stream, its queries, keys and values, and copies.
    let block = match encoder.gated {
        true => 3.0 * (feed_forward + embedding),
        false if load.engine.lean_graph => (feed_forward + 3.0 * embedding).max(7.0 * embedding),
        false => feed_forward + 5.0 * embedding,
    };
    let pixels = 3.0 * encoder.patch_area as f64;
    let scores = if flash { 0.0 } else { 4.0 * encoder.heads as f64 };
    // Older builds keep the mask in f32 beside its f16 copy.
    let mask = match (encoder.windowed, flash && load.engine.lean_graph) {
        (false, _) => 0.0,
        (true, true) => 2.0,
        (true, false) => 6.0,
    };
    4.0 * positions * (block + pixels) + (scores + mask) * positions * positions
}

/// The feed-forward network is multiplied through f16 copies of its input and output.
fn scratch(encoder: &Encoder, positions: u64) -> f64 {
    2.0 * positions as f64 * (encoder.feed_forward + encoder.embedding) as f64
}
