//! Corrects the formulas by what the engine says of a model.
//!
//! The ladder tries thousands of settings and a question takes a second, so the engine gets the same three questions
//! whatever the command. Their differences show how each cache grows, which gives its size under any settings.

use std::collections::HashSet;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::cache::{CELL_STEP, Caches};
use super::{Load, Override, Prepared, Tensors};
use crate::model::{Model, Span};
use crate::request::{CacheType, CacheTypes, GpuUse, Settings, Workload};
use crate::size::MIB;

/// The engine rounds its totals down to this.
const PRECISION: f64 = MIB as f64;

/// One slot, with every layer on one GPU. The output matrix stays in RAM: when it measures, the engine reserves a whole
/// batch's logits, unlike a server, and they would hide the rest of the compute buffer.
#[derive(Clone, Copy)]
pub struct Question {
    pub context: u64,
    pub cache: CacheType,
}

impl Question {
    pub const SHORT: Self = Self { context: 4096, cache: CacheType::F16 };
    /// Longer than any sliding window.
    pub const LONG: Self = Self { context: 131_072, cache: CacheType::F16 };
    pub const QUANTISED: Self = Self { cache: CacheType::Q8_0, ..Self::LONG };
    pub const BATCH: u32 = 512;
    /// The output matrix goes by either name.
    pub const IN_RAM: [&str; 2] = ["output.weight", "token_embd.weight"];
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answers {
    pub short: Answer,
    pub long: Answer,
    /// `None`: the model takes no quantised cache.
    pub quantised: Option<Answer>,
}

/// In bytes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// All caches and states together.
    pub cache: f64,
    /// `None`: the engine found no GPU.
    pub gpu: Option<Buffers>,
    /// What the log tells of the parts of `cache`. It may tell nothing.
    pub stores: Vec<Store>,
    /// The tokens that a windowed block sees, or 0.
    pub window: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Buffers {
    pub weights: f64,
    pub compute: f64,
}

/// One of the engine's caches, over all of its blocks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Store {
    pub blocks: Vec<usize>,
    /// 0 for a recurrent state.
    pub cells: u64,
    pub bytes: f64,
    /// The part of `bytes` that holds values.
    pub value_bytes: f64,
}

/// What takes the place of the formulas' cache, and what adds to their compute buffer.
#[derive(Clone)]
pub(super) struct Corrections {
    /// For each block.
    parts: Vec<Vec<Part>>,
    /// What the compute buffer lacked in each of the three questions.
    lacking: [f64; 3],
}

/// A cache, or one block's share of it.
#[derive(Clone, Copy)]
struct Part {
    growth: Growth,
    /// Bytes with an f16 cache, for each cell or slot.
    keys: f64,
    values: f64,
    /// It takes the command's cache types.
    is_typed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Growth {
    /// A cell for this many tokens of the context.
    Tokens(u64),
    Window,
    Slots,
}

impl Load {
    /// As `prepare`, with the main model corrected by the engine's answers.
    pub fn prepare_with(mut self, answers: &Answers) -> Prepared {
        let stores = answers.parts(self.model.blocks.len());
        self.model = Rc::new(answers.with_windows(&self.model, &stores));
        let mut parts = vec![Vec::new(); self.model.blocks.len()];
        for (blocks, part) in &stores {
            for (block, share) in shares(&self.model, blocks, part.growth) {
                parts[block].push(Part { keys: part.keys * share, values: part.values * share, ..*part });
            }
        }
        let (weights, lacking) = self.errors(answers).unwrap_or_default();
        let mut prepared = self.prepare();
        // A tensor that the formulas misplace is one that they do not know, and so put with the output layer.
        prepared.weights.layers.last_mut().into_iter().for_each(|output| output.own.bytes += weights);
        prepared.weights.offloadable += weights;
        prepared.weights.inputs -= weights.min(0.0);
        prepared.corrections = Some(Corrections { parts, lacking });
        prepared
    }

    /// By how much the engine's weights differ from the formulas', and its compute buffers exceed theirs. A smaller
    /// buffer corrects nothing: the formulas also allow for placements that no question covers.
    fn errors(&self, answers: &Answers) -> Option<(f64, [f64; 3])> {
        let in_ram = Tensors::Named(Rc::new(HashSet::from(Question::IN_RAM.map(String::from))));
        let asked = Self {
            engine: self.engine,
            overrides: vec![Override { tensors: in_ram, gpu: None }],
            op_offload: false,
            ..Self::new(0, self.model.clone(), vec![self.gpus.first()?.clone()])
        };
        let asked = asked.prepare();
        let error = |Question { context, cache }, answer: &Answer| {
            let (cache, batch) = (CacheTypes::both(cache), Question::BATCH);
            let settings = Settings { context, cache, batch, gpu_layers: u32::MAX, ..Settings::default() };
            let GpuUse { weights, compute, unseen_by_fitter, .. } = asked.usage(&settings).gpus[0];
            let buffer = compute.saturating_sub(unseen_by_fitter);
            let said = answer.gpu?;
            Some((unexplained(said.weights, weights as f64), unexplained(said.compute, buffer as f64).max(0.0)))
        };
        let ((weights, short), (_, long)) =
            (error(Question::SHORT, &answers.short)?, error(Question::LONG, &answers.long)?);
        let quantised = answers.quantised.as_ref().and_then(|answer| error(Question::QUANTISED, answer));
        Some((weights, [short, long, quantised.map_or(long, |(_, compute)| compute)]))
    }
}

impl Prepared {
    /// Why the estimate is still rough, if it is.
    pub fn rough(&self) -> Option<String> {
        self.load.rough()
    }
}

/// What a total that was rounded down has beyond `explained`, or 0 if rounding accounts for it.
fn unexplained(total: f64, explained: f64) -> f64 {
    let rest = total + PRECISION / 2.0 - explained;
    if rest.abs() > PRECISION { rest } else { 0.0 }
}

impl Answers {
    /// Each cache with its blocks. What the log leaves unexplained of the totals is spread over all `blocks`.
    fn parts(&self, blocks: usize) -> Vec<(Vec<usize>, Part)> {
        let is_sound = |store: &Store| !store.blocks.is_empty() && store.blocks.iter().all(|&block| block < blocks);
        let agrees =
            |answer: &Answer| answer.stores.len() == self.long.stores.len() && answer.stores.iter().all(is_sound);
        let is_told = [&self.short, &self.long].into_iter().chain(&self.quantised).all(agrees);
        let told = if is_told { self.long.stores.len() } else { 0 };
        let mut parts: Vec<_> = (0..told).map(|at| (self.long.stores[at].blocks.clone(), self.part(at))).collect();

        let rest = |answer: &Answer| unexplained(answer.cache, answer.stores[..told].iter().map(|s| s.bytes).sum());
        let (short, long) = (rest(&self.short), rest(&self.long));
        let each = (long - short) / (Question::LONG.context - Question::SHORT.context) as f64;
        let fixed = short - each * Question::SHORT.context as f64;
        let is_typed = self.quantised.as_ref().is_none_or(|answer| is_smaller(rest(answer) - fixed, long - fixed));
        let rest = [
            Part { growth: Growth::Tokens(1), keys: each / 2.0, values: each / 2.0, is_typed },
            Part { growth: Growth::Slots, keys: fixed, values: 0.0, is_typed: false },
        ];
        parts.extend(rest.into_iter().filter(|part| part.keys != 0.0).map(|part| ((0..blocks).collect(), part)));
        parts
    }

    fn part(&self, at: usize) -> Part {
        let (short, long) = (&self.short.stores[at], &self.long.stores[at]);
        if long.cells == 0 {
            return Part { growth: Growth::Slots, keys: long.bytes, values: 0.0, is_typed: false };
        }
        // A window's cells are its length and a batch, where the context has as many.
        let is_window = long.cells < Question::LONG.context && short.cells == long.cells.min(Question::SHORT.context);
        // The log's two decimals are enough to find a whole number of heads, each a multiple of 8 elements.
        let each = |bytes: f64| (bytes / long.cells as f64 / 16.0).round() * 16.0;
        Part {
            growth: if is_window {
                Growth::Window
            } else {
                Growth::Tokens((Question::LONG.context / long.cells).max(1))
            },
            keys: each(long.bytes - long.value_bytes),
            values: each(long.value_bytes),
            is_typed: self.quantised.as_ref().is_none_or(|answer| is_smaller(answer.stores[at].bytes, long.bytes)),
        }
    }

    /// The windows also size the masks in the compute buffer, and the checkpoints in RAM.
    fn with_windows(&self, model: &Model, parts: &[(Vec<usize>, Part)]) -> Model {
        let mut model = Model { doubt: None, ..model.clone() };
        for (store, (blocks, _)) in self.long.stores.iter().zip(parts).filter(|(_, (_, p))| p.growth == Growth::Window)
        {
            let batch = u64::from(Question::BATCH);
            let is_named = (self.long.window + batch).next_multiple_of(CELL_STEP) == store.cells;
            model.window = if is_named { self.long.window } else { store.cells.saturating_sub(batch) };
            for &block in blocks {
                model.blocks[block].attention = Some(Span::Window);
            }
        }
        model
    }
}

/// Whether `quantised` is nearer to the q8_0 size of `f16` than to `f16` itself.
fn is_smaller(quantised: f64, f16: f64) -> bool {
    quantised < f16 * (1.0 + relative_size(Question::QUANTISED.cache)) / 2.0
}

fn relative_size(kind: CacheType) -> f64 {
    kind.bytes_per_32 as f64 / CacheType::F16.bytes_per_32 as f64
}

/// Each block's fraction of a cache: by the width of its keys, where the header gives every one.
fn shares(model: &Model, blocks: &[usize], growth: Growth) -> Vec<(usize, f64)> {
    let width = |block: usize| (model.blocks[block].kv_heads * model.blocks[block].key_size) as f64;
    let by_width = growth != Growth::Slots && blocks.iter().all(|&block| width(block) > 0.0);
    let weight = |block| if by_width { width(block) } else { 1.0 };
    let total: f64 = blocks.iter().map(|&block| weight(block)).sum();
    blocks.iter().map(|&block| (block, weight(block) / total)).collect()
}

impl Corrections {
    /// `None` for what the questions do not measure: the output layer, and a block that only drafts.
    pub fn cache(&self, model: &Model, block: usize, caches: &Caches, types: CacheTypes) -> Option<f64> {
        let parts = self.parts.get(block).filter(|parts| !(parts.is_empty() && model.blocks[block].predicts))?;
        let bytes = |part: &Part| {
            let cells = match part.growth {
                Growth::Slots => return caches.state_bytes(part.keys / 4.0),
                Growth::Window => caches.cells(Span::Window),
                Growth::Tokens(1) => caches.cells(Span::Full),
                Growth::Tokens(tokens) => caches.compressed_cells(tokens),
            };
            let size = |kind| if part.is_typed { relative_size(kind) } else { 1.0 };
            let values = if part.values > 0.0 { part.values.max(2.0 * caches.least_value_width) } else { part.values };
            caches.streams * cells * (part.keys * size(types.key) + values * size(types.value))
        };
        Some(parts.iter().map(bytes).sum())
    }

    /// Activations grow with the batch, and whatever spans the cache with the context too.
    pub fn compute(&self, settings: &Settings) -> f64 {
        let [short, long, quantised] = self.lacking;
        let long = if settings.cache.key.is_quantised() { quantised } else { long };
        let (from, to) = (Question::SHORT.context, Question::LONG.context);
        let along = settings.context.saturating_sub(from) as f64 / (to - from) as f64;
        let batches = f64::from(settings.batch) / f64::from(Question::BATCH);
        // A converted cache is as large for a small batch.
        short * batches + (long - short).max(0.0) * along * batches.max(1.0)
    }
}
