//! The compute buffer of builds before `Engine::lean_graph`, as measured on 6800 and 7880.
//!
//! They reserve logits for every token of the batch, so the buffer is as large as a block's work or as the logits,
//! which lie above the residual stream wherever the last block left it.

use super::{PIPELINE_COPIES, Step, Work};
use crate::estimate::ggml::widths::Widths;

impl Step<'_> {
    pub(super) fn older_buffer(&self, work: &Work) -> f64 {
        let in_block = if work.blocks { self.block(work) } else { 0.0 };
        let logits = self.floats(self.widths.logits) + work.borrowed_head;
        let below = self.residual_top(work).max(self.above_borrowed(work));
        // A gap below the residual that could hold the logits would take them.
        let at_end = if work.logits { below.min(logits + self.residual()) + logits } else { 0.0 };
        self.kept_inputs(work) + in_block.max(at_end)
    }

    /// The inputs that stay alive for the whole step: the per-block ones, and a pipeline's copies.
    fn kept_inputs(&self, work: &Work) -> f64 {
        let block_inputs = self.floats(3.0 * self.widths.block_inputs);
        if !self.pipelined {
            return block_inputs;
        }
        let masks = if self.flash && work.inherits_masks { self.masks() / 2.0 } else { self.masks() };
        block_inputs
            + PIPELINE_COPIES
                * (masks + self.floats(self.widths.embedding + self.widths.block_inputs) + self.foreign_results(work))
    }

    /// A block at the border of two GPUs can be divided between them, and the later GPU then has a second input.
    /// In a recurrent block that is the mixer's projection, which is wider than the stream.
    fn second_input(&self, work: &Work) -> f64 {
        let width = PIPELINE_COPIES * self.widths.embedding + self.widths.mixer / 2.0;
        if self.pipelined && work.follows { self.floats(width) } else { 0.0 }
    }

    /// The scheduler can leave the sum over one GPU's experts to the next. Each term is a view that spans all the
    /// experts' results, and is copied whole.
    fn foreign_results(&self, work: &Work) -> f64 {
        if work.sums_experts { self.floats(self.widths.experts.powi(2) * self.widths.embedding) } else { 0.0 }
    }

    /// The masks that `kept_inputs` has not counted already.
    fn passing_masks(&self, work: &Work) -> f64 {
        let as_f32 = if self.passes_f32_masks(work) { self.masks() } else { 0.0 };
        // Hybrid models in measured_more.jsonl needed room for a further f16 mask.
        let are_kept = self.pipelined && self.has_only_f16_masks(work) && self.widths.state == 0.0;
        as_f32 + if self.flash && !are_kept { self.masks() / 2.0 } else { 0.0 }
    }

    fn passes_f32_masks(&self, work: &Work) -> bool {
        !self.pipelined && !self.has_only_f16_masks(work)
    }

    fn has_only_f16_masks(&self, work: &Work) -> bool {
        self.flash && work.inherits_masks
    }

    /// Queries before and after their norm and rotation, keys and values likewise.
    fn projections(&self) -> f64 {
        self.most(|_, shape| self.floats(3.0 * shape.queries + 2.0 * (shape.keys + shape.values)))
    }

    fn activations(&self) -> f64 {
        let mixer = self.floats(self.widths.mixer) + 4.0 * self.caches.state_bytes(self.widths.state);
        self.residual() + self.floats(self.widths.feed_forward).max(mixer).max(self.projections())
    }

    /// The room lost to gaps that no tensor fits: in measured.jsonl, up to half of attention's projections.
    fn gaps(&self) -> f64 {
        self.projections() / 2.0
    }

    /// All that is alive while attention runs, apart from its scores and its cache.
    fn under_attention(&self) -> f64 {
        self.residual() + self.projections() + self.gaps()
    }

    /// Masks, then whichever reaches higher: the feed-forward network, or attention.
    fn block(&self, work: &Work) -> f64 {
        let results = if self.pipelined { 0.0 } else { self.foreign_results(work) };
        let borrowed = work.borrowed_weight.max(results);
        let feed_forward = if borrowed > 0.0 || work.borrows_cache {
            (self.activations() + borrowed + self.gaps()).max(self.under_attention() + borrowed + work.stranded_weight)
        } else {
            self.activations() + self.gaps() + self.second_input(work) - self.room_in_masks(work)
        };
        self.passing_masks(work) + feed_forward.max(self.attention(work, feed_forward))
    }

    /// A borrowed cache and the scores are too large for any gap, so they lie above everything else that is alive.
    fn attention(&self, work: &Work, feed_forward: f64) -> f64 {
        let cache = self.borrowed_cache(work);
        // A small tensor can settle in the gap that one block's keys left, which the next block's then do not fit.
        let stranded = self.under_attention() + cache / 2.0;
        if self.flash || !work.attention {
            return if cache > 0.0 { cache + stranded.max(feed_forward + self.gaps()) } else { stranded };
        }
        // The stream stays low if the graph's input left a gap for it. A pipeline keeps its inputs, so it leaves none.
        let settles = !self.pipelined && self.widths.state == 0.0;
        let floor = if settles {
            // Between borrowed weights, a second mask is copied in late, and was seen to leave a gap of its own size.
            let is_late = work.borrowed_weight > 0.0 && self.widths.spans().count() > 1;
            let late_mask = if is_late { self.masks() } else { 0.0 };
            self.under_attention() + work.borrowed_weight.min(self.floats(self.widths.widest)) + late_mask
        } else {
            // The residual may lie high, but then the queries fit in the room that the activations left below it.
            feed_forward
        };
        let floor = floor.max(stranded).max(self.above_results());
        floor + cache + self.transposed_values() + self.scores() + self.stranded_scores(work)
    }

    /// Sinks in RAM cut a block between its scores and their softmax, so the mask is copied in after the scores. One
    /// too large for the queries' gap stays above them, and a later block's scores may no longer fit below it.
    fn stranded_scores(&self, work: &Work) -> f64 {
        let overflows = self.widths.spans().any(|(span, shape)| self.cells(span) > shape.queries);
        if self.widths.sinks && work.borrows_cache && overflows { self.scores() } else { 0.0 }
    }

    /// Where the first block converts the only mask to f16, the rest work in the room that the f32 one leaves.
    fn room_in_masks(&self, work: &Work) -> f64 {
        let freed = self.flash && self.widths.masks_at_once && self.passes_f32_masks(work);
        if freed { (self.masks() - self.floats(self.widths.widest)).max(0.0) } else { 0.0 }
    }

    /// How high the residual can lie when the last block ends. The logits go above it.
    fn residual_top(&self, work: &Work) -> f64 {
        if !work.blocks {
            return self.residual();
        }
        let anywhere = self.activations();
        let is_recurrent = self.widths.state > 0.0;
        // Unless a pipeline keeps them, the inputs from an earlier GPU leave a gap as the graph's own inputs do.
        let is_piped = work.follows && self.pipelined;
        if work.follows && is_recurrent || is_piped && !self.flash {
            return anywhere + self.gaps();
        }
        // It settles in the gap that the f32 masks leave, or just above it, or above a feed-forward activation or two.
        let above_gap = self.residual() + self.masks().max(self.floats(2.0 * self.widths.widest));
        // Where the graph starts, nothing but the masks and attention's own tensors can have pushed it up.
        let above_masks = self.masks() + self.projections().max(self.residual()) + self.floats(self.widths.embedding);
        let top = anywhere.min(above_gap).min(if is_piped || is_recurrent { f64::INFINITY } else { above_masks });
        if is_recurrent {
            return top;
        }
        let base = self.second_input(work);
        top.min(base + self.residual_ceiling()).max(base + self.above_results())
    }

    /// The last block's result lies above its borrowed down matrix, and that above the product which it multiplies.
    fn above_borrowed(&self, work: &Work) -> f64 {
        if work.ends_borrowed { self.residual() + self.floats(self.widths.widest) + work.borrowed_weight } else { 0.0 }
    }

    /// A dense block's result can settle in the masks' gap, above its activations, and lift the blocks after it. The
    /// sum over experts is made once their activations are free, and falls into their room. So however long the
    /// context, it lies above no more than attention's queries and result, or a gap that their activations just fill.
    fn residual_ceiling(&self) -> f64 {
        if !self.flash || !self.widths.ends_in_experts {
            return f64::INFINITY;
        }
        let queries = self.most(|_, shape| shape.queries).max(self.widths.embedding);
        let below = (2.0 * (queries + self.widths.embedding)).max(self.widths.under_results + self.widths.embedding);
        self.floats(below + self.widths.embedding) + self.residual()
    }

    /// Where the experts' results reuse the room of the gate and up projections, their sum lies above them.
    fn above_results(&self) -> f64 {
        let Widths { sunken_results, embedding, .. } = *self.widths;
        if sunken_results > 0.0 { self.residual() + self.floats(sunken_results + embedding) } else { 0.0 }
    }
}
