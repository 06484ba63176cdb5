//! The towers that turn images and recordings into tokens.

use anyhow::Result;

use super::Config;

/// Qwen's processors, from which the other towers that take video descend, allow an input this many tokens.
const NATIVE_RESOLUTION_TOKENS: u64 = 16384;

#[derive(Clone, Copy, Debug, Default)]
pub struct Encoders {
    pub vision: Option<Vision>,
    pub audio: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Vision {
    pub hidden: u64,
    pub feed_forward: u64,
    pub patches_per_token: u64,
    /// In tokens; 0 where images are scaled down to less than a batch.
    pub largest_input: u64,
    pub takes_video: bool,
    /// Every GPU holds all of the tower's weights.
    pub replicated: bool,
}

impl Encoders {
    pub(super) fn of(config: &Config) -> Result<Self> {
        let vision = config.section("vision_config vision_encoder").map(|tower| vision(config, &tower));
        Ok(Self { vision: vision.transpose()?, audio: config.has("audio_config") })
    }

    pub fn any(self) -> bool {
        self.vision.is_some() || self.audio
    }
}

/// What a section leaves out is taken from SigLIP, the commonest tower, with its patches merged two by two.
fn vision(model: &Config, tower: &Config) -> Result<Vision> {
    let hidden = tower.count("embed_dim hidden_size")?.unwrap_or(1152);
    let across = tower.count("image_size")?.zip(tower.count("patch_size")?).map(|(image, patch)| image / patch);
    let pooled = across.zip(model.count("mm_tokens_per_image")?).map(|(across, tokens)| across * across / tokens);
    let merged = tower.count("spatial_merge_size pooling_kernel_size")?.unwrap_or(2);
    let native_resolution = tower.has("temporal_patch_size");
    Ok(Vision {
        hidden,
        feed_forward: tower.count("intermediate_size")?.unwrap_or(4 * hidden),
        patches_per_token: pooled.unwrap_or(merged * merged),
        largest_input: if native_resolution { NATIVE_RESOLUTION_TOKENS } else { 0 },
        takes_video: native_resolution || model.has("video_token_id video_token_index"),
        // In Mistral's own format, which vLLM prefers: Mistral Small 3.1 loads as 44.76 GiB, or as 2 × 22.8.
        replicated: tower.family() == "pixtral",
    })
}
