//! One model as a server would load it: on which engine, and with which of the settings.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;

use super::guess::Dimensions;
use super::name::Name;
use super::own_engine;
use super::server::Server;
use super::store::{Installed, Parameters};
use crate::estimate::ggml::{Draft, Load, Prepared};
use crate::machine::{Backend, Gpu};
use crate::model::{Model, TensorRole};
use crate::request::{
    CacheType, CacheTypes, Flash, MAX_BATCH, MAX_CONTEXT, Settings, USUAL_FIT_MARGIN, Usage, Workload,
};
use crate::size::{GIB, MIB};

/// Architectures that get one slot, ever since Ollama's own engine took them on.
const SINGLE_SLOT: [&str; 6] = ["mllama", "qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotron_h"];
/// Ollama raises a vision model's context to this (its source up to 0.33).
const LEAST_VISION_CONTEXT: u64 = 2048;
const EMBEDDING_BATCH: u64 = 2048;

/// The least that we lower the fitter's margin to: it must cover the scratch of every model, those installed later too.
const LEAST_FIT_TARGET: u64 = 256 * MIB;

/// From 0.30 the batch grows with the context if there is room: the batch, the cells that it starts above,
/// the percentage of free memory that the model may fill, and the bytes that Ollama allows for it (server/sched.go).
const LARGER_BATCHES: [(u32, u64, u64, u64); 2] = [(2048, 32_768, 60, 2 * GIB), (1024, 4096, 75, 768 * MIB)];

/// Without flash attention, on CUDA: the batch, the cells that it starts above, and the most that a GPU has free then.
const SMALLER_BATCH: (u32, u64, u64) = (256, 4096, 8 * GIB);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunnerKind {
    /// Before 0.30: llama.cpp as a library, with layers placed by a formula.
    LlamaRunner,
    /// Before 0.30, for the architectures that it implements.
    Own {
        flash_by_default: bool,
    },
    LlamaServer,
}

pub struct Runner {
    pub name: Name,
    aliases: Vec<Name>,
    pub blob: PathBuf,
    /// The layers that it asks to have on the GPU.
    pub layers: u32,
    /// Ollama places `layers` whether they fit or not, as when the Modelfile sets `num_gpu`.
    pub forced: bool,
    /// The Modelfile's `num_ctx`. The planner puts it in the settings that this model is asked about.
    pub context: Option<u64>,
    pub engine: RunnerKind,
    pub shape: Dimensions,
    pub server: Rc<Server>,
    /// The server's GPUs that it may use, in the order of filling.
    pub filling_order: Vec<usize>,
    batch: Option<u32>,
    /// The weights of its image or audio encoder, in either file.
    encoder_bytes: u64,
    /// The encoder, where Ollama's own engine runs it.
    own_encoder: Option<own_engine::Encoder>,
    /// Its GPUs are in the order of filling.
    load: Load,
    /// For each count of GPUs, from none.
    prepared: Vec<OnceCell<Prepared>>,
}

impl Runner {
    pub fn new(Installed { name, aliases, blob, mut parts, parameters }: Installed, server: &Rc<Server>) -> Self {
        let release = server.release;
        let engine = match release.own_engine(&parts.model.architecture) {
            _ if release.has_llama_server() => RunnerKind::LlamaServer,
            Some(flash_by_default) if parts.projector.is_none() => RunnerKind::Own { flash_by_default },
            _ => RunnerKind::LlamaRunner,
        };
        let is_own = matches!(engine, RunnerKind::Own { .. });
        let shape = Dimensions::of(&parts.model);
        let encoder_bytes = encoder_bytes(parts.projector.as_ref().unwrap_or(&parts.model));
        let own_encoder = is_own.then(|| own_engine::adapt(Rc::make_mut(&mut parts.model), encoder_bytes)).flatten();

        let is_server = engine == RunnerKind::LlamaServer;
        let only_gpu = parameters.main_gpu.filter(|&gpu| is_server && gpu < server.gpus.len());
        let filling_order = only_gpu.map_or_else(|| server.filling_order.clone(), |gpu| vec![gpu]);
        let gpus: Vec<Gpu> = filling_order.iter().map(|&gpu| server.gpus[gpu].clone()).collect();
        let plain = |model| Load::new(release.llama_build(), model, gpus.clone());
        let mut load = plain(parts.model);
        load.unified = is_own;
        // It computes one row of logits, for which no GPU borrows the output matrix.
        load.op_offload = !is_own;
        load.overrides.extend(is_own.then_some(own_engine::NO_PIPELINE));
        load.full_windows = engine == RunnerKind::LlamaRunner;
        // Before 0.30, Ollama refuses a model whose layers on the CPU outgrow RAM.
        load.mapped = is_server && maps_weights(&parameters, &gpus);
        load.embeddings = load.model.is_embedding;
        load.projector = parts.projector;
        load.adapters = parts.adapters;
        let drafted = if is_server { parameters.draft_tokens(parts.draft.is_some()) } else { 0 };
        // Every draft but DFlash's is run as multi-token prediction (llm/llama_server.go).
        let predicts = match &parts.draft {
            Some(draft) => draft.architecture != "dflash",
            None => load.model.blocks.iter().any(|block| block.predicts),
        };
        load.self_draft_tokens = (predicts && drafted > 0).then_some(drafted);
        load.drafted_tokens = if parts.draft.is_some() { drafted } else { 0 };
        load.draft = parts.draft.filter(|_| drafted > 0).map(|draft| {
            let (gpu_layers, gpu_indices) = (draft.layers, (0..gpus.len()).collect());
            let cache = Some(CacheTypes::both(CacheType::F16));
            Box::new(Draft {
                load: Load { mapped: load.mapped, ..plain(draft) },
                gpu_layers,
                gpu_indices,
                cache,
                context: None,
            })
        });
        Self {
            name,
            aliases,
            blob,
            layers: load.model.layers.min(parameters.gpu_layers().unwrap_or(u32::MAX)),
            forced: parameters.gpu_layers().is_some() || server.fitter_off,
            context: parameters.context(),
            engine,
            shape,
            server: server.clone(),
            filling_order,
            batch: parameters.batch(),
            encoder_bytes,
            own_encoder,
            load,
            prepared: (0..=gpus.len()).map(|_| OnceCell::new()).collect(),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        [&self.name].into_iter().chain(&self.aliases)
    }

    pub fn file_bytes(&self) -> u64 {
        self.load.model.file_bytes
    }

    pub fn rough(&self) -> Option<String> {
        self.load.rough()
    }

    pub fn supports_flash(&self) -> bool {
        self.load.supports_flash() && self.is_allowed_flash()
    }

    /// Before 0.30, Ollama holds flash attention, and with it a quantised cache, back from some models.
    fn is_allowed_flash(&self) -> bool {
        self.engine == RunnerKind::LlamaServer || (self.shape.allows_flash() && !self.load.embeddings)
    }

    /// Whether it still loads when the server is set to this cache type.
    pub fn tolerates(&self, cache: CacheType) -> bool {
        !self.has_cache() || !self.is_allowed_flash() || self.load.smaller_caches().contains(&cache)
    }

    fn has_cache(&self) -> bool {
        self.load.model.blocks.iter().any(|block| block.caches)
    }

    /// What Ollama leaves free for it, in the environment as typed.
    pub fn headroom(&self) -> u64 {
        let default = if self.engine == RunnerKind::LlamaServer { USUAL_FIT_MARGIN + self.encoder_bytes } else { 0 };
        self.server.headroom.unwrap_or(default)
    }

    /// What a plan can bring that down to.
    pub fn least_headroom(&self) -> u64 {
        self.server.headroom.unwrap_or(self.headroom().min(LEAST_FIT_TARGET))
    }

    /// The context that each of its slots gets.
    pub fn clamped_context(&self, settings: &Settings) -> u64 {
        let least = if self.encoder_bytes > 0 { LEAST_VISION_CONTEXT } else { 4 };
        let trained = Some(self.load.model.trained_context).filter(|tokens| *tokens > 0).unwrap_or(MAX_CONTEXT);
        settings.context.max(least).min(trained)
    }

    /// The server's settings as they reach this model. The context becomes that of all slots together.
    pub fn applied(&self, settings: &Settings) -> Settings {
        let (model, context) = (&self.load.model, self.clamped_context(settings));
        let is_listed = SINGLE_SLOT.iter().any(|family| model.architecture.starts_with(family));
        let single = self.load.embeddings || (is_listed && self.engine != RunnerKind::LlamaRunner);
        let slots = if single { 1 } else { settings.slots };
        let cells = MAX_CONTEXT.min(context * u64::from(slots));
        let flash = self.flash(settings.flash);
        let keeps_cache = flash == Flash::On || self.engine == RunnerKind::LlamaServer;
        let batch = match self.engine {
            RunnerKind::LlamaServer if self.load.embeddings => self.batch.map_or(EMBEDDING_BATCH, u64::from),
            // The whole input is one batch.
            RunnerKind::LlamaRunner if self.load.embeddings => context,
            RunnerKind::Own { .. } if !self.has_cache() => context,
            _ => self.batch.or_else(|| self.automatic_batch(cells, settings)).unwrap_or(settings.batch).into(),
        };
        Settings {
            context: cells,
            slots,
            flash,
            cache: if keeps_cache { settings.cache } else { CacheTypes::both(CacheType::F16) },
            batch: batch.min(context).min(MAX_BATCH.into()) as u32,
            prompt_cache_mib: settings.prompt_cache_mib,
            checkpoints: settings.checkpoints,
            ..Settings::default()
        }
    }

    fn flash(&self, asked: Flash) -> Flash {
        match (self.engine, asked) {
            (RunnerKind::LlamaServer, _) => asked,
            (RunnerKind::LlamaRunner, Flash::Auto) if self.server.release.has_automatic_flash() => Flash::Auto,
            (RunnerKind::Own { flash_by_default: true }, Flash::Auto) | (_, Flash::On) if self.is_allowed_flash() => {
                Flash::On
            }
            _ => Flash::Off,
        }
    }

    fn automatic_batch(&self, cells: u64, settings: &Settings) -> Option<u32> {
        if self.engine != RunnerKind::LlamaServer {
            return None;
        }
        let gpus = if self.takes_one_gpu(cells, settings.split.is_some()) { 1 } else { self.load.gpus.len() };
        let on_cuda = || self.load.gpus[..gpus].iter().filter(|gpu| gpu.backend() == Backend::Cuda);
        if settings.flash == Flash::Off && on_cuda().next().is_some() {
            let (batch, above, most_free) = SMALLER_BATCH;
            return (cells > above && on_cuda().any(|gpu| gpu.free <= most_free)).then_some(batch);
        }
        let free: u64 = self.load.gpus[..gpus].iter().map(|gpu| gpu.free).sum();
        let predicted = self.shape.predicted(cells);
        let has_room = |percent, extra| predicted <= free / 100 * percent && predicted + extra <= free / 100 * 80;
        let found =
            LARGER_BATCHES.iter().find(|&&(_, above, percent, extra)| cells > above && has_room(percent, extra));
        found.map(|(batch, ..)| *batch)
    }

    /// From 0.30, a model goes either to the roomiest GPU or to all.
    pub fn takes_one_gpu(&self, cells: u64, spread: bool) -> bool {
        !spread && self.load.gpus.first().is_some_and(|gpu| self.shape.predicted(cells) <= gpu.free / 5 * 4)
    }

    /// What it really takes of the first `gpus` GPUs in the order of filling, with settings that are `applied`.
    pub fn usage(&self, run: &Settings, gpus: usize) -> Usage {
        let mut usage = self.prepared(gpus).usage(run);
        if let Some(encoder) = &self.own_encoder {
            encoder.add_to(&mut usage, run.flash, run.gpu_layers == self.load.model.layers);
        }
        usage
    }

    fn prepared(&self, gpus: usize) -> &Prepared {
        self.prepared[gpus].get_or_init(|| {
            let mut load = self.load.clone();
            load.gpus.truncate(gpus);
            if let Some(draft) = &mut load.draft {
                draft.load.gpus.truncate(gpus);
                draft.gpu_indices.truncate(gpus);
            }
            load.prepare()
        })
    }
}

/// From 0.30: `appendLoadModeArgs` in llm/llama_server.go, and `disableMmapDefaultReason` in server/sched.go.
fn maps_weights(parameters: &Parameters, gpus: &[Gpu]) -> bool {
    let reads_directly =
        gpus.iter().any(|gpu| gpu.shares_ram && matches!(gpu.backend(), Backend::Cuda | Backend::Rocm));
    let on_cpu = gpus.is_empty() || parameters.gpu_layers() == Some(0);
    !reads_directly && parameters.use_mmap.unwrap_or(!on_cpu)
}

fn encoder_bytes(model: &Model) -> u64 {
    model.tensors.iter().filter(|tensor| tensor.role == TensorRole::Encoder).map(|tensor| tensor.bytes).sum()
}
