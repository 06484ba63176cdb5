//! The compute buffer of builds with `Engine::lean_graph`. The layouts are those of build 11669 in the lab.
//!
//! From the bottom up it holds the inputs, the masks, and the tensors of whichever step is running.

use super::{PIPELINE_COPIES, Step, Work};
use crate::estimate::ggml::widths::{Attention, FeedForward};
use crate::model::Span;

/// The graph takes embeddings as tokens, as floats and as a mix of both. The residual stream reuses their room.
const EMBEDDING_INPUTS: f64 = 3.0;
/// A Mamba block at the border of two GPUs is divided between them. The later one gets its input projection, of up to
/// this many widths of the mixer, and the earlier one gets one width back.
const MAMBA_INPUTS: f64 = 2.3;

pub(super) fn buffer(step: &Step, work: &Work) -> f64 {
    let widths = step.widths;
    let in_block = match work.blocks {
        true => feed_forward(step, work).max(attention(step, work)).max(mixer(step)),
        false => 0.0,
    };
    let logits = if work.logits { 4.0 * step.outputs * widths.logits + work.borrowed_head } else { 0.0 };
    inputs(step, work) + in_block.max(logits).max(step.floats(2.0 * widths.entry))
}

/// What lies below every step's own tensors.
fn inputs(step: &Step, work: &Work) -> f64 {
    let widths = step.widths;
    let embedding = step.floats(widths.embedding);
    let block_inputs = step.floats(widths.block_inputs);
    // Without flash attention, each value that is written to a cache has an index of 8 bytes.
    let indices =
        if step.flash { 0.0 } else { widths.spans().count() as f64 * step.floats(2.0 * widths.widest_values()) };
    let copied_in = if work.blocks { step.masks() + indices + work.foreign_caches } else { 0.0 };
    let stream = stream_copies(step, work) * embedding + step.floats(widths.tapped);
    let mamba = step.floats(widths.mamba);
    match (step.pipelined, work.follows) {
        (false, _) => stream + copied_in + 2.0 * block_inputs,
        (true, false) => {
            stream + block_inputs + PIPELINE_COPIES * (copied_in + EMBEDDING_INPUTS * embedding + block_inputs + mamba)
        }
        (true, true) => {
            let mamba = MAMBA_INPUTS * mamba + if work.logits { 0.0 } else { mamba };
            let handed_over = embedding + work.block_share * block_inputs + mamba;
            stream - embedding + PIPELINE_COPIES * (copied_in + handed_over)
        }
    }
}

/// How many results of the embedding's width can lie below a step, with the gaps between them.
fn stream_copies(step: &Step, work: &Work) -> f64 {
    // Above the inputs' room come a normalised copy and the stream. Whatever splits the gaps lifts the stream further.
    let lifted = if pinned_gap(step, work) > 0.0 {
        3.0
    } else if step.widths.state > 0.0 || work.borrowed_weight > 0.0 {
        1.0
    } else {
        0.0
    };
    EMBEDDING_INPUTS + 2.0 + lifted
}

fn feed_forward(step: &Step, work: &Work) -> f64 {
    let (weight, inlet) = (work.borrowed_weight, work.borrowed_inlet);
    let height = |network: FeedForward| {
        let (activation, results) = (step.floats(network.width), step.floats(network.results));
        let with_results = |floor| with_results(step, work, floor, results);
        let borrowing = if weight == 0.0 {
            0.0
        } else if activation <= inlet {
            // The product takes the room of the borrowed up matrix, and the down matrix goes above it. In some blocks
            // that is no larger than the up matrix, and leaves less room for the results' copy.
            (inlet + 2.0 * activation).max(with_results(activation + weight)).max(with_results(activation + inlet))
        } else {
            // The down matrix and the results go below the product, as far as they fit.
            let (room, top) = (inlet + 2.0 * activation, inlet + 3.0 * activation);
            let above = if weight > room { weight } else { 0.0 };
            if above + weight + results <= room { top } else { with_results(top + above) }
        };
        // The gap below the stream is lost only if it is too small for the network's tensors.
        let lost = above_queries(step, work).min(activation.max(results));
        resident(step, work, activation, results).max(borrowing) + lost
    };
    // A shared expert runs in between, and its activations split the room that the others leave.
    let shared = step.floats(step.widths.shared.min(step.widths.routed.width));
    let routed = if work.experts { height(step.widths.routed) + shared } else { 0.0 };
    // A borrowed matrix fits no gap, and the stream below it can have come to rest above an attention matrix, a
    // cache, or a mixer's input projection, which is a third of the mixer.
    let projection = if weight > 0.0 { step.floats(step.widths.fused_mixer) / 3.0 } else { 0.0 };
    let raised = work.borrowed_attention.max(step.borrowed_cache(work)).max(projection);
    // Where both read the block's input, the attention's result and the cache converted with it are still alive.
    let unread = |span, shape: Attention| step.floats(shape.queries) + converted_cache(step, span, shape);
    let beside = if step.widths.parallel_blocks && work.attention { step.most(unread) } else { 0.0 };
    (height(step.widths.dense).max(routed) + raised + beside).max(pinned_gap(step, work) + weight)
}

/// Only on the first GPU, and outside a pipeline, do the graph's inputs leave room for the stream. Elsewhere it can
/// settle above attention's result. This is how much higher that is than `inputs` allows.
fn above_queries(step: &Step, work: &Work) -> f64 {
    let excess = |_, shape: Attention| step.floats(shape.queries + shape.keys - 2.0 * step.widths.embedding);
    if step.pipelined || work.follows { step.most(excess) } else { 0.0 }
}

/// The gate, the up projection and their product. The experts' results take the room of the first two if they fit.
fn resident(step: &Step, work: &Work, activation: f64, results: f64) -> f64 {
    match results <= 2.0 * activation {
        true => (3.0 * activation).max(2.0 * results),
        false => with_results(step, work, 3.0 * activation, results),
    }
}

/// The experts' results lie at `floor`. Their weighted copy goes below them if there is clearly room, and else above.
/// CUDA asks for that copy, to fuse the sum (`add_alloc_dep` in ggml-cuda.cu); under a split by tensors it cannot.
fn with_results(step: &Step, work: &Work, floor: f64, results: f64) -> f64 {
    // A shared expert's product lies in that room, and splits it.
    let room = floor * if step.widths.shared > 0.0 { 2.0 / 3.0 } else { 0.9 };
    floor + if results > room && work.summing_rounds == 0 { 2.0 * results } else { results }
}

/// The top of a borrowed down matrix, which lies above the product that it multiplies.
fn above_borrowed(step: &Step, work: &Work) -> f64 {
    let widths = step.widths;
    let activation = step.floats(if widths.routed.width > 0.0 { widths.routed.width } else { widths.dense.width });
    if work.borrowed_weight > 0.0 { activation + work.borrowed_weight } else { 0.0 }
}

/// A mask is copied in with the last borrowed matrix before its first use, and stays above that matrix's room for good.
/// One that is clearly smaller than the stream finds a gap lower down, beside the router's tensors.
fn pinned_gap(step: &Step, work: &Work) -> f64 {
    let is_large = step.most(|span, _| step.mask(span)) > 0.4 * step.floats(step.widths.streams);
    if work.borrows_before_attention && step.widths.has_late_mask() && is_large {
        above_borrowed(step, work)
    } else {
        0.0
    }
}

/// How high the stream can lie when a block begins. Attention's large tensors fit no gap below it.
fn stream_height(step: &Step, work: &Work) -> f64 {
    let (activation, results) = (step.floats(step.widths.routed.width), step.floats(step.widths.routed.results));
    // The sum over experts is made while their results are alive. With nothing else there, it fits beside them.
    let after_experts = match results <= 2.0 * activation {
        _ if !work.experts => 0.0,
        true if step.widths.dense.width == 0.0 && results <= activation => 0.0,
        true => resident(step, work, activation, results),
        // The results lie above the activations, whose room is free again and holds the sum.
        false if activation >= step.floats(step.widths.embedding) => 3.0 * activation,
        false => 3.0 * activation + results,
    };
    // A dense network's result is made above its borrowed matrix. The sum over experts falls into that matrix's room.
    let stays_high = step.widths.routed.width == 0.0 || work.borrowed_attention > 0.0;
    after_experts.max(if stays_high { above_borrowed(step, work) } else { pinned_gap(step, work) })
}

fn converted_cache(step: &Step, span: Span, shape: Attention) -> f64 {
    if step.flash && step.converts_cache { step.caches.bytes_as_f16(span, shape) } else { 0.0 }
}

fn attention(step: &Step, work: &Work) -> f64 {
    if !work.attention {
        return 0.0;
    }
    let stream = stream_height(step, work);
    let top = step.most(|span, shape| {
        let projections = step.floats(2.0 * shape.queries + shape.gates + shape.keys + shape.values);
        // Where the projections fit below the stream, only attention's result lies above it.
        let above = if projections <= stream { step.floats(shape.queries) } else { projections };
        // Latent attention's first queries go below the stream too, unless that gap is smaller than they are.
        let unabsorbed = step.floats(shape.unabsorbed);
        let floor = stream.max(unabsorbed + stream.min(unabsorbed)) + above;
        let scores = step.floats(shape.heads * step.cells(span)) + step.transposed_values();
        // Its result takes the room of the absorbed queries, which is just large enough without a converted cache.
        let converted = converted_cache(step, span, shape);
        let result =
            if unabsorbed > 0.0 && converted > 0.0 { step.floats(shape.heads * shape.value_size) } else { 0.0 };
        floor + if step.flash { converted + result } else { scores }
    });
    top + step.borrowed_cache(work) + work.borrowed_attention
}

/// A recurrent block reads each slot's state, and writes it once for each token that may be rewound.
fn mixer(step: &Step) -> f64 {
    let states = step.caches.state_bytes(step.widths.state) + 4.0 * step.widths.state * step.caches.slots;
    step.floats(step.widths.fused_mixer) + states
}
