//! vLLM's memory: the least with which it starts, and serves one request of full length.
//!
//! The weights and the cache follow its own arithmetic. The rest it measures at start-up, so the constants here come
//! from the start-up logs in its issue tracker.

mod pool;
mod shards;

use pool::{Blocks, Part, Pool};
use shards::Shard;

use super::runtime;
use crate::machine::Gpu;
use crate::model::checkpoint::{Architecture, Mixer, Weights, product};
use crate::request::{GpuUse, RamUse, Settings, Usage, Workload};
use crate::size::{GIB, MIB, Size};

/// For each word of the vocabulary and each sequence: the logits in 32 bits, and the copies that sorting them makes.
const SAMPLER_BYTES: u64 = 40;
/// What libraries allocate behind PyTorch's back.
const WORKSPACES: u64 = 300 * MIB;
/// With graphs for every batch size up to `GRAPH_SEQUENCES`. Fewer sequences need fewer.
const GRAPHS: u64 = 512 * MIB;
const GRAPH_SEQUENCES: u64 = 256;
/// NCCL's buffers, on each GPU of several.
const COMMUNICATION: u64 = 384 * MIB;
/// A guess: a config does not say how large an image or a recording may be.
const ENCODER_ACTIVATIONS: u64 = GIB;

/// How many ways the work is split. Each is at least 1.
#[derive(Clone, Copy, Debug)]
pub struct Parallel {
    pub tensor: u64,
    pub pipeline: u64,
    pub data: u64,
    /// The GPUs, among the `tensor`, that share out a sequence's tokens.
    pub context: u64,
}

/// What a command fixes, beyond the ladder's reach.
#[derive(Clone, Debug)]
pub struct Engine {
    pub parallel: Parallel,
    /// Each stage's count of layers, where the user chose them.
    pub partition: Option<Vec<usize>>,
    pub float_bytes: u64,
    /// Matrices are quantised to this as they load.
    pub matrix_bits: Option<u64>,
    /// The bytes of an element of recurrent state, where the user chose them.
    pub state_bytes: Option<u64>,
    /// The offload as typed, which need not be whole GiB.
    pub offloaded: u64,
    pub encoders: bool,
    pub speculates: bool,
    pub draft_bytes: u64,
    /// The ranks of all LoRA slots together.
    pub adapter_ranks: u64,
    pub block_tokens: u64,
    pub windows: bool,
    /// Windowed layers keep only their window although other layers are full.
    pub mixed_pool: bool,
    pub prefix_caching: bool,
    /// Those whose kernels save the state in the middle of a prompt.
    pub saving_mixers: Vec<Mixer>,
    /// A prompt is computed in one step, so the batch is at least the context.
    pub whole_prompts: bool,
    pub steps_in_flight: u64,
    pub sizing: Sizing,
    /// What `Sizing::Free` leaves alone, however small the activations are.
    pub least_headroom: u64,
    /// The context is whatever the pool holds.
    pub fits_own_length: bool,
    /// Graphs count against the share. Otherwise they come on top of it.
    pub graphs_in_share: bool,
    /// Graphs of a model with recurrent layers need a block for each sequence.
    pub block_per_sequence: bool,
}

/// How the pool gets its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// What the share leaves.
    Share,
    /// What is free after warm-up, less some headroom.
    Free,
    Bytes(u64),
    Blocks(u64),
}

impl Engine {
    fn batch(&self, settings: &Settings) -> u64 {
        u64::from(settings.batch).max(if self.whole_prompts { settings.context } else { 0 })
    }
}

pub struct Paged {
    model: Architecture,
    engine: Engine,
    pool: Pool,
    stages: Vec<(Shard, Part)>,
    /// For each of this machine's ranks: its stage, and what it pays for using its GPU. Empty: the model runs on the CPU.
    ranks: Vec<(usize, u64)>,
}

impl Paged {
    /// `gpus` run the ranks from `first_rank` on. Ranks count through a stage, then the stages, then the replicas.
    pub fn new(model: Architecture, weights: &Weights, engine: Engine, gpus: &[Gpu], first_rank: u64) -> Self {
        let pool = Pool::new(&model.layers, &engine);
        let stage = |layers| (shards::shard(&model, weights, &engine, layers), pool.part(layers));
        let stages = shards::stages(model.layers.len(), &engine).iter().map(stage).collect();
        let Parallel { tensor, pipeline, .. } = engine.parallel;
        let ranks =
            (first_rank..).zip(gpus).map(|(rank, gpu)| ((rank / tensor % pipeline) as usize, runtime::allowance(gpu)));
        Self { ranks: ranks.collect(), model, engine, pool, stages }
    }

    /// Enough to move every layer of any GPU.
    pub fn most_offload_gib(&self) -> u32 {
        let largest = self.stages.iter().map(|(shard, _)| shard.layers).max().unwrap_or(0);
        largest.div_ceil(GIB) as u32
    }

    fn cache(&self, blocks: Blocks, settings: &Settings) -> u64 {
        match self.engine.sizing {
            Sizing::Bytes(bytes) => bytes,
            Sizing::Blocks(count) => product([blocks.bytes_each, count]),
            Sizing::Share | Sizing::Free => self.least_cache(blocks, settings),
        }
    }

    fn least_cache(&self, blocks: Blocks, settings: &Settings) -> u64 {
        let per_sequence = self.engine.block_per_sequence && settings.graphs && self.pool.has_state();
        let floor = if per_sequence { self.sequences(settings) } else { 0 };
        // One block of the pool is never handed out.
        product([blocks.bytes_each, (blocks.per_request + 1).max(floor)])
    }

    /// A step has at least a token for each.
    fn sequences(&self, settings: &Settings) -> u64 {
        u64::from(settings.slots).min(self.engine.batch(settings))
    }

    /// The forward pass and the sampler take turns, so the larger counts.
    fn activations(&self, settings: &Settings) -> u64 {
        let (model, engine) = (&self.model, &self.engine);
        // The residual stream and its normed copies, then the gate, the up projection and their product.
        let per_token = 4 * model.hidden + product([3, model.feed_forward]) / engine.parallel.tensor;
        let forward = product([engine.batch(settings), per_token, engine.float_bytes]);
        let sampled = if model.encoder_only { 0 } else { self.sequences(settings) };
        let encoders = if model.multimodal && engine.encoders { ENCODER_ACTIVATIONS } else { 0 };
        forward.max(product([sampled, model.vocabulary, SAMPLER_BYTES])) + encoders
    }

    /// One GPU of a stage, and what it keeps in RAM.
    fn rank(&self, stage: usize, allowance: u64, settings: &Settings) -> (GpuUse, u64) {
        let (engine, (shard, part)) = (&self.engine, &self.stages[stage]);
        let offloaded = engine.offloaded.max(u64::from(settings.offloaded_gib) * GIB).min(shard.layers);
        let weights = shard.layers - offloaded + shard.rest;
        let activations = self.activations(settings);
        let headroom = if engine.sizing == Sizing::Free { engine.least_headroom.max(activations / 4 * 3) } else { 0 };
        // A quarter of the graphs' memory is there however few they are.
        let captured = self.sequences(settings).min(GRAPH_SEQUENCES);
        let graphs = if settings.graphs { GRAPHS / 4 + GRAPHS / 4 * 3 * captured / GRAPH_SEQUENCES } else { 0 };
        let (inside, outside) = if engine.graphs_in_share { (graphs, 0) } else { (0, graphs) };
        let Parallel { tensor, pipeline, data, .. } = engine.parallel;
        let used = GpuUse {
            weights,
            cache: self.cache(self.pool.blocks(part, engine, settings), settings),
            compute: activations + headroom + WORKSPACES + inside,
            runtime: allowance + outside + if tensor * pipeline * data > 1 { COMMUNICATION } else { 0 },
            // A checkpoint that is cast as it loads counts at the size that it has then.
            file: weights,
            unseen_by_fitter: 0,
            late: 0,
        };
        (used, offloaded)
    }
}

impl Workload for Paged {
    fn usage(&self, settings: &Settings) -> Usage {
        let (gpus, in_ram): (Vec<_>, Vec<_>) =
            self.ranks.iter().map(|&(stage, allowance)| self.rank(stage, allowance, settings)).unzip();
        let resident = if gpus.is_empty() {
            let stages = (0..self.stages.len()).map(|stage| self.rank(stage, 0, settings));
            let one_each =
                stages.map(|(used, offloaded)| used.weights + used.cache + offloaded).fold(0, u64::saturating_add);
            product([one_each, self.engine.parallel.tensor, self.engine.parallel.data]) + self.activations(settings)
        } else {
            in_ram.into_iter().sum()
        };
        Usage { gpus, ram: RamUse { resident, ..RamUse::default() } }
    }

    fn objection(&self, settings: &Settings) -> Option<String> {
        if self.engine.fits_own_length {
            return None;
        }
        self.stages.iter().find_map(|(_, part)| {
            let blocks = self.pool.blocks(part, &self.engine, settings);
            let (least, fixed) = (self.least_cache(blocks, settings), self.cache(blocks, settings));
            (fixed < least).then(|| {
                let [needed, held] = [least, fixed].map(|bytes| bytes / blocks.bytes_each);
                format!("needs {needed} blocks of KV cache, but the command allows {held} ({})", Size(fixed))
            })
        })
    }
}
