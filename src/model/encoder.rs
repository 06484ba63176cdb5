//! An image or audio encoder, and the largest input that llama.cpp gives it (`tools/mtmd/mtmd-model.cpp`).

use anyhow::Result;

use super::gguf::Tensor;
use super::keys::Keys;

/// Thirty seconds: the 3000 frames of a chunk (tools/mtmd/mtmd-audio.cpp), which Whisper's encoder halves.
const AUDIO_FRAMES: u64 = 1500;

/// The starts of the names of projectors that merge four patches into a token, for images of any size.
const MERGING_FOUR: &str = "qwen pixtral mistral glm kimi lighton ling3vl exaone4_5 dots paddleocr hunyuanvl mimovl \
    magevl youtuvl minimax_m3 muse-glimmer";
/// Gemma 4's E2B and E4B, told by the width of their text models, read an image causally.
const CAUSAL_GEMMA_WIDTHS: [u64; 2] = [1536, 2560];

#[derive(Clone, Copy, Debug, Default)]
pub struct Encoder {
    pub embedding: u64,
    pub feed_forward: u64,
    /// Its feed-forward network has a gate.
    pub gated: bool,
    pub heads: u64,
    /// Some blocks attend within windows, through a mask over all pairs of patches.
    pub windowed: bool,
    /// Patches or audio frames in the largest input.
    pub positions: u64,
    /// The pixels in a patch.
    pub patch_area: u64,
    /// `None` where every input is scaled to one size.
    pub any_size: Option<AnySize>,
}

#[derive(Clone, Copy, Debug)]
pub struct AnySize {
    pub patches_per_token: u64,
    /// The image that the engine reserves for at load, and that its fitter counts.
    pub reserved_tokens: u64,
    /// The text model reads an image's tokens all at once, so they must fit one batch.
    pub fits_one_batch: bool,
}

/// Of a vision and an audio encoder, the first is the larger.
pub(super) fn describe(keys: Keys, tensors: &[Tensor]) -> Result<Encoder> {
    let sees = keys.number("vision.embedding_length").is_some();
    let size = |key| keys.size(&format!("{}.{key}", if sees { "vision" } else { "audio" }));
    let kind = ["projector_type", "vision.projector_type"].iter().find_map(|key| keys.metadata.text(&keys.full(key)));
    let kind = kind.unwrap_or(keys.architecture);
    let (embedding, patch) = (size("embedding_length")?, size("patch_size")?);

    let (positions, any_size) = match size("image_size")?.checked_div(patch) {
        _ if !sees => (AUDIO_FRAMES, None),
        _ if kind.starts_with("gemma4") => {
            // The unified variant has no pooling, and patches of nine times the area.
            let patches_per_token = if kind == "gemma4uv" { 1 } else { 9 };
            let fits_one_batch = !CAUSAL_GEMMA_WIDTHS.contains(&size("projection_dim")?);
            (1120 * patches_per_token, Some(AnySize { patches_per_token, reserved_tokens: 256, fits_one_batch }))
        }
        Some(side @ 1..) if !MERGING_FOUR.split(' ').any(|start| kind.starts_with(start)) => (side * side, None),
        _ => {
            let stated = keys.number("vision.image_max_pixels").and_then(|pixels| pixels.checked_div(patch * patch));
            let reserved_tokens = if kind.starts_with("qwen") { 46 * 46 } else { 256 };
            (stated.unwrap_or(4 * 4096), Some(AnySize { patches_per_token: 4, reserved_tokens, fits_one_batch: false }))
        }
    };
    Ok(Encoder {
        embedding,
        feed_forward: size("feed_forward_length")?.max(3 * embedding),
        gated: tensors.iter().any(|tensor| tensor.name == "v.blk.0.ffn_gate.weight"),
        heads: size("attention.head_count")?,
        windowed: size("n_wa_pattern")? > 0,
        positions,
        patch_area: patch * patch,
        any_size,
    })
}
