//! One model as a server would load it: the settings that really apply, where its layers go, and what they take.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;

use super::guess::Shape;
use super::layout;
use super::name::Name;
use super::server::Server;
use super::store::Installed;
use crate::estimate::ggml::{Draft, Load, Prepared};
use crate::estimate::{GpuUse, Usage, Workload};
use crate::machine::{Gpu, Vendor};
use crate::model::{Model, Role};
use crate::request::{CacheType, CacheTypes, Flash, MAX_BATCH, MAX_CONTEXT, Settings};
use crate::size::{GIB, MIB};

/// Architectures that always get one slot.
const SINGLE_SLOT: [&str; 6] = ["mllama", "qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotron_h"];
/// On Ollama's own engine, these keep `WINDOW_MEMORY` tokens for each slot, however short their window.
const REMEMBERING: [&str; 3] = ["gptoss", "gpt-oss", "gemma4"];
const WINDOW_MEMORY: u64 = 4096;
const LEAST_VISION_CONTEXT: u64 = 2048;
const EMBEDDING_BATCH: u64 = 2048;

/// What llama-server's fitter leaves free unless told otherwise.
const DEFAULT_FIT_TARGET: u64 = GIB;
/// The least that we lower it to: it must cover the scratch of every model, those installed later too.
const LEAST_FIT_TARGET: u64 = 256 * MIB;

/// From 0.30 the batch grows with the context if there is room: the batch, the cells that it starts above,
/// the percentage of free memory that the model may fill, and the bytes that Ollama allows for it.
const LARGER_BATCHES: [(u32, u64, u64, u64); 2] = [(2048, 32_768, 60, 2 * GIB), (1024, 4096, 75, 768 * MIB)];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Engine {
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
    pub blob: PathBuf,
    /// The layers that it asks to have on the GPU.
    pub layers: u32,
    /// The Modelfile sets `num_gpu`, and Ollama places that many layers whether they fit or not.
    pub forced: bool,
    /// The Modelfile's `num_ctx`.
    pub context: Option<u64>,
    batch: Option<u32>,
    engine: Engine,
    /// The weights of its image or audio encoder, in either file.
    encoder_bytes: u64,
    shape: Shape,
    load: Load,
    /// For each count of GPUs, from none.
    prepared: Vec<OnceCell<Prepared>>,
    server: Rc<Server>,
}

/// Each list is in the order of `Server::gpus`.
pub struct Placement {
    pub usage: Usage,
    pub layers: Vec<u32>,
    /// The free bytes that Ollama wants to see, headroom aside. 0 where it does not look.
    pub demanded: Vec<u64>,
}

impl Runner {
    pub fn new(Installed { name, blob, mut parts, parameters }: Installed, server: &Rc<Server>) -> Self {
        let release = server.release;
        let engine = match release.own_engine(&parts.model.architecture) {
            _ if release.has_llama_server() => Engine::LlamaServer,
            Some(flash_by_default) if parts.projector.is_none() => Engine::Own { flash_by_default },
            _ => Engine::LlamaRunner,
        };
        let gpus: Vec<Gpu> = server.filling_order.iter().map(|&gpu| server.gpus[gpu].clone()).collect();
        let plain = |model| Load::new(release.llama_build(), Rc::new(model), gpus.clone());
        let shape = Shape::of(&parts.model);
        if matches!(engine, Engine::Own { .. }) && REMEMBERING.contains(&parts.model.architecture.as_str()) {
            parts.model.window = parts.model.window.max(WINDOW_MEMORY);
        }
        let mut load = plain(parts.model);
        load.unified = matches!(engine, Engine::Own { .. });
        load.full_windows = engine == Engine::LlamaRunner;
        load.embeddings = load.model.is_embedding;
        load.projector = parts.projector.map(Rc::new);
        load.adapters = parts.adapters.into_iter().map(Rc::new).collect();
        load.draft = parts.draft.filter(|_| engine == Engine::LlamaServer).map(|draft| {
            let (gpu_layers, gpu_indices) = (draft.layers, (0..gpus.len()).collect());
            Box::new(Draft { load: plain(draft), gpu_layers, gpu_indices, cache: None, context: None })
        });
        Self {
            name,
            blob,
            layers: load.model.layers.min(parameters.gpu_layers().unwrap_or(u32::MAX)),
            forced: parameters.gpu_layers().is_some(),
            context: parameters.context(),
            batch: parameters.batch(),
            engine,
            encoder_bytes: encoder_bytes(load.projector.as_ref().unwrap_or(&load.model)),
            shape,
            load,
            prepared: (0..=gpus.len()).map(|_| OnceCell::new()).collect(),
            server: server.clone(),
        }
    }

    pub fn rough(&self) -> Option<String> {
        self.load.rough().map(|reason| format!("{}: {reason}", self.name))
    }

    pub fn supports_flash(&self) -> bool {
        self.load.supports_flash()
            && (self.engine == Engine::LlamaServer || (self.shape.allows_flash() && !self.load.embeddings))
    }

    /// Whether it still loads with this cache type. Before 0.30, Ollama falls back to f16 by itself.
    pub fn tolerates(&self, cache: CacheType) -> bool {
        (self.engine != Engine::LlamaServer && !self.supports_flash()) || self.load.smaller_caches().contains(&cache)
    }

    /// What Ollama leaves free for it, in the environment as typed.
    pub fn headroom(&self) -> u64 {
        let default = if self.engine == Engine::LlamaServer { DEFAULT_FIT_TARGET + self.encoder_bytes } else { 0 };
        self.server.headroom.unwrap_or(default)
    }

    /// What a plan can bring that down to.
    pub fn least_headroom(&self) -> u64 {
        self.server.headroom.unwrap_or(self.headroom().min(LEAST_FIT_TARGET))
    }

    /// What Ollama overlooks on one GPU, and would fill with layers if there were no headroom.
    pub fn overlooked(&self, placement: &Placement, gpu: usize) -> u64 {
        let (used, demanded) = (&placement.usage.gpus[gpu], placement.demanded[gpu]);
        match self.engine {
            _ if demanded == 0 => 0,
            Engine::LlamaServer => used.unseen_by_fitter,
            _ if self.is_measured() => 0,
            _ => (used.itemised() - used.runtime + held_back(&self.server.gpus[gpu])).saturating_sub(demanded),
        }
    }

    /// The free bytes at which Ollama loads it beside another model, where less makes it unload that one.
    pub fn admitted_at(&self, settings: &Settings, with_headroom: u64) -> u64 {
        match self.engine {
            Engine::LlamaServer => self.shape.predicted(self.applied(settings).context) / 4 * 5,
            _ => with_headroom,
        }
    }

    /// With `layers` of it on the GPUs.
    pub fn place(&self, settings: &Settings, layers: u32) -> Placement {
        let gpus = self.server.gpus.len();
        let mut run = Settings { gpu_layers: if gpus == 0 { 0 } else { layers }, ..self.applied(settings) };
        let counts = self.divide(&run, settings.split.is_some());
        let used = counts.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1);
        run.split = (used > 1).then(|| counts[..used].iter().map(|&count| count as f32).collect());
        let Usage { gpus: uses, ram } = self.prepared(used).usage(&run);
        let mut placement = Placement {
            usage: Usage { gpus: vec![GpuUse::default(); gpus], ram },
            layers: vec![0; gpus],
            demanded: vec![0; gpus],
        };
        let guessed = (!self.is_measured()).then(|| self.shape.guessed_layers(&run));
        let mut first = self.first_layer(&run);
        for ((&gpu, mut used), count) in self.server.filling_order.iter().zip(uses).zip(counts) {
            let range = first..first + count as usize;
            first = range.end;
            let fixed = self.fixed_demand(&run, &self.server.gpus[gpu], &used);
            let mut demanded =
                fixed + guessed.as_ref().map_or(used.weights + used.cache, |sizes| sizes[range].iter().sum());
            match self.engine {
                Engine::Own { .. } => used.compute = used.compute.max(self.shape.measured_graph(&run)),
                Engine::LlamaServer => demanded = demanded.saturating_sub(used.unseen_by_fitter),
                Engine::LlamaRunner => {}
            }
            placement.layers[gpu] = count;
            placement.usage.gpus[gpu] = used;
            placement.demanded[gpu] = if self.forced || count == 0 { 0 } else { demanded };
        }
        placement
    }

    fn is_measured(&self) -> bool {
        self.engine != Engine::LlamaRunner && self.server.release.measures()
    }

    /// The server's settings as they reach this model. The context becomes that of all slots together.
    fn applied(&self, settings: &Settings) -> Settings {
        let model = &self.load.model;
        let least = if self.encoder_bytes > 0 { LEAST_VISION_CONTEXT } else { 4 };
        let trained = Some(model.trained_context).filter(|tokens| *tokens > 0).unwrap_or(MAX_CONTEXT);
        let context = self.context.unwrap_or(settings.context).max(least).min(trained);
        let single = self.load.embeddings || SINGLE_SLOT.iter().any(|family| model.architecture.starts_with(family));
        let slots = if single { 1 } else { settings.slots };
        let cells = MAX_CONTEXT.min(context * u64::from(slots));
        let flash = self.flash(settings.flash);
        let keeps_cache = flash == Flash::On || self.engine == Engine::LlamaServer;
        let batch = match (self.load.embeddings, self.engine) {
            (true, Engine::LlamaRunner) => context,
            (true, _) => self.batch.map_or(EMBEDDING_BATCH, u64::from),
            (false, _) => self.batch.or_else(|| self.larger_batch(cells, settings)).unwrap_or(settings.batch).into(),
        };
        Settings {
            context: cells,
            slots,
            flash,
            cache: if keeps_cache { settings.cache } else { CacheTypes::both(CacheType::F16) },
            batch: batch.min(context).min(MAX_BATCH.into()) as u32,
            ..Settings::default()
        }
    }

    fn flash(&self, asked: Flash) -> Flash {
        match (self.engine, asked) {
            (Engine::LlamaServer, _) => asked,
            (Engine::LlamaRunner, Flash::Auto) if self.server.release.has_automatic_flash() => Flash::Auto,
            (Engine::Own { flash_by_default: true }, Flash::Auto) | (_, Flash::On) if self.supports_flash() => {
                Flash::On
            }
            _ => Flash::Off,
        }
    }

    fn larger_batch(&self, cells: u64, settings: &Settings) -> Option<u32> {
        if self.engine != Engine::LlamaServer || settings.flash == Flash::Off {
            return None;
        }
        let gpus = if self.takes_one_gpu(cells, settings.split.is_some()) { 1 } else { self.load.gpus.len() };
        let free: u64 = self.load.gpus[..gpus].iter().map(|gpu| gpu.free).sum();
        let predicted = self.shape.predicted(cells);
        let has_room = |percent, extra| predicted <= free / 100 * percent && predicted + extra <= free / 100 * 80;
        let found =
            LARGER_BATCHES.iter().find(|&&(_, above, percent, extra)| cells > above && has_room(percent, extra));
        found.map(|(batch, ..)| *batch)
    }

    /// From 0.30, a model goes either to the roomiest GPU or to all.
    fn takes_one_gpu(&self, cells: u64, spread: bool) -> bool {
        !spread && self.load.gpus.first().is_some_and(|gpu| self.shape.predicted(cells) <= gpu.free / 5 * 4)
    }

    /// The layers for each GPU, in the order of filling.
    fn divide(&self, run: &Settings, spread: bool) -> Vec<u32> {
        let gpus = &self.load.gpus;
        let is_server = self.engine == Engine::LlamaServer;
        if gpus.len() < 2 || run.gpu_layers == 0 || (is_server && self.takes_one_gpu(run.context, spread)) {
            return vec![run.gpu_layers];
        }
        let whole = self.prepared(1).usage(&Settings { gpu_layers: self.load.model.layers, ..run.clone() }).gpus[0];
        let sizes =
            if self.is_measured() { self.shape.layers_sharing(whole.cache) } else { self.shape.guessed_layers(run) };
        // The first GPU also takes the weights that belong to no layer, such as a projector's.
        let loose =
            if self.is_measured() { (whole.weights + whole.cache).saturating_sub(sizes.iter().sum()) } else { 0 };
        let room = |gpu: &Gpu| gpu.free.saturating_sub(self.fixed_demand(run, gpu, &whole) + self.least_headroom());
        let mut rooms: Vec<u64> = gpus.iter().map(room).collect();
        rooms[0] = rooms[0].saturating_sub(loose);
        let placed = &sizes[self.first_layer(run)..][..run.gpu_layers as usize];
        layout::divide(placed, &rooms, if spread || is_server { gpus.len() } else { 1 })
    }

    /// The output layer is the first to stay behind, then the leading blocks.
    fn first_layer(&self, run: &Settings) -> usize {
        self.load.model.layers.saturating_sub(run.gpu_layers + 1) as usize
    }

    /// What Ollama sets aside on a GPU before it places any layer there.
    fn fixed_demand(&self, run: &Settings, gpu: &Gpu, used: &GpuUse) -> u64 {
        match self.engine {
            Engine::LlamaServer => used.compute + used.runtime,
            _ if !self.is_measured() => {
                held_back(gpu) + self.shape.guessed_graph(run) + self.shape.guessed_layers(run)[0]
            }
            _ if self.encoder_bytes > 0 => held_back(gpu) + self.shape.measured_graph(run).max(used.compute),
            _ => held_back(gpu) + self.shape.measured_graph(run),
        }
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

fn encoder_bytes(model: &Model) -> u64 {
    model.tensors.iter().filter(|tensor| Role::of(tensor) == Role::Encoder).map(|tensor| tensor.bytes).sum()
}

/// What Ollama never uses of a GPU, before 0.30.
fn held_back(gpu: &Gpu) -> u64 {
    if gpu.vendor == Vendor::Apple { 512 * MIB } else { 457 * MIB }
}

impl Placement {
    /// The usage, with whatever more Ollama demands counted as compute.
    pub fn into_usage(mut self, headroom: u64) -> Usage {
        for (used, demanded) in self.usage.gpus.iter_mut().zip(self.demanded).filter(|(_, demanded)| *demanded > 0) {
            used.compute += (demanded + headroom).saturating_sub(used.itemised());
        }
        self.usage
    }

    /// The least that any GPU has beyond Ollama's demand. `None`: one falls short.
    pub fn slack(&self, gpus: &[Gpu]) -> Option<u64> {
        let mut asked = gpus.iter().zip(&self.demanded).filter(|(_, demanded)| **demanded > 0);
        asked.try_fold(u64::MAX, |least, (gpu, demanded)| Some(least.min(gpu.free.checked_sub(*demanded)?)))
    }

    /// Whether it really fits, with `reserve` to spare on each GPU that it uses.
    pub fn fits(&self, gpus: &[Gpu], reserve: u64) -> bool {
        gpus.iter().zip(&self.usage.gpus).all(|(gpu, used)| used.itemised() <= gpu.free.saturating_sub(reserve))
    }
}
