//! The memory that an image or audio encoder computes in.

use super::engine::Engine;
use crate::model::Encoder;

/// Engines without flash attention in the encoder scale an image down to 1024 pixels, or 74 patches, a side.
const OLD_LIMIT_POSITIONS: u64 = 74 * 74;
/// With it turned off, newer ones reserve for 92 patches a side. A larger image would need tens of GiB.
const UNFLASHED_LIMIT_POSITIONS: u64 = 92 * 92;

/// The compute buffer and scratch for the largest input.
pub(super) fn compute(encoder: &Encoder, engine: Engine, flash: bool) -> f64 {
    let limit = match (engine.encoder_flash, flash) {
        (true, true) => None,
        (true, false) => Some(UNFLASHED_LIMIT_POSITIONS),
        (false, _) => Some(OLD_LIMIT_POSITIONS),
    };
    let positions = encoder.positions.min(limit.unwrap_or(u64::MAX)) as f64;
    let (embedding, feed_forward) = (encoder.embedding as f64, encoder.feed_forward as f64);
    let activations = 4.0 * positions * (feed_forward + 5.0 * embedding);
    let scores = limit.map_or(0.0, |_| 4.0 * positions * positions * encoder.heads as f64);
    // The feed-forward network is multiplied through f16 copies in the pool.
    activations + scores + 2.0 * positions * (feed_forward + embedding)
}
