//! What a command asks for, in terms that every tool shares. No flag name gets past this point.

mod allowed;
mod shared;
mod usage;

use std::rc::Rc;

pub use self::allowed::{AllowedChanges, BatchLimits, ContextLimits, Fitter, Origin, ShareLimits};
pub use self::shared::{Loader, Placement, SharedLoads, StoredModel};
pub use self::usage::{Capacity, GpuUse, ModelUse, RamUse, Reads, Usage, Workload};
use crate::machine::{Gpu, Ram};
use crate::size::GIB;

/// The longest context, and the most slots or tokens in a batch, that an adapter accepts.
/// With these and the model readers' limits, the estimate cannot overflow.
pub const MAX_CONTEXT: u64 = 1 << 28;
pub const MAX_SLOTS: u32 = 1 << 16;
pub const MAX_BATCH: u32 = 1 << 24;

/// What llama.cpp's fitter leaves free on each GPU unless told otherwise (`common/common.h`).
pub const USUAL_FIT_MARGIN: u64 = GIB;

/// All that a command loads.
pub enum Loads {
    One(Box<Request>),
    Shared(Box<SharedLoads>),
}

impl Loads {
    pub fn is_rough(&self) -> bool {
        match self {
            Self::One(request) => request.rough.is_some(),
            Self::Shared(shared) => shared.models.iter().any(|model| model.rough.is_some()),
        }
    }

    pub fn gpus(&self) -> &[Gpu] {
        match self {
            Self::One(request) => &request.gpus,
            Self::Shared(shared) => &shared.gpus,
        }
    }
}

impl From<Request> for Loads {
    fn from(request: Request) -> Self {
        Self::One(Box::new(request))
    }
}

/// One load.
#[derive(Clone)]
pub struct Request {
    /// What the command does as typed, with the tool's defaults filled in.
    pub asked: Settings,
    pub allowed: AllowedChanges,
    /// The GPUs that the tool would use, in its order. Empty: it runs on the CPU.
    pub gpus: Vec<Gpu>,
    /// `None` skips the RAM check.
    pub ram: Option<Ram>,
    pub workload: Rc<dyn Workload>,
    /// The model's offloadable layers, the output layer included: "all" for `Settings::gpu_layers`.
    pub layers: u32,
    /// Why the estimate cannot be trusted to the megabyte, if so.
    pub rough: Option<String>,
}

impl Request {
    /// Why these settings will not do however much memory is free, as in "needs …, but …".
    pub fn objection(&self, settings: &Settings) -> Option<String> {
        let Settings { slots, concurrency, .. } = *settings;
        let too_few = || format!("serves {slots} at once, but `--min-concurrency` asks for {concurrency} requests");
        (slots < concurrency).then(too_few).or_else(|| self.workload.objection(settings))
    }

    /// The context that one request gets.
    pub fn slot_context(&self, settings: &Settings) -> u64 {
        (settings.context / self.context_parts(settings)).min(self.allowed.longest_request.unwrap_or(u64::MAX))
    }

    /// How many slots divide the context among themselves: 1 where each may use all of it.
    pub fn context_parts(&self, settings: &Settings) -> u64 {
        if self.allowed.context.is_some_and(|limits| limits.divided) { settings.slots.max(1).into() } else { 1 }
    }
}

/// Everything that the ladder may change. A tool leaves what it lacks at the default.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The value of the tool's own context setting, in tokens.
    pub context: u64,
    /// Sequences served at once.
    pub slots: u32,
    /// The requests of full length that must be served at once. The policy sets it, and the ladder never does.
    pub concurrency: u32,
    pub cache: CacheTypes,
    pub flash: Flash,
    /// Tokens computed in one step.
    pub batch: u32,
    /// At most `Request::layers`.
    pub gpu_layers: u32,
    /// Each GPU's share of the layers; `None` leaves it to the tool. The ladder writes whole layer counts.
    pub split: Option<Vec<f32>>,
    /// The experts of this many leading blocks stay in RAM.
    pub cpu_experts: u32,
    /// The dense feed-forward weights of this many leading blocks stay in RAM.
    pub cpu_feed_forward: u32,
    /// The VRAM, over all GPUs, that keeps copies of the experts in RAM that were used last.
    pub expert_cache_mib: u32,
    pub cache_on_gpu: bool,
    pub projector_on_gpu: bool,
    /// False takes a draft model off the GPUs, wherever the command puts it.
    pub draft_on_gpu: bool,
    /// The draft's cache is q8_0, whatever the command says.
    pub small_draft_cache: bool,
    /// GPUs that the tool is told to leave alone.
    pub unused_gpus: GpuSet,
    /// The most RAM that earlier prompts are kept in.
    pub prompt_cache_mib: u32,
    /// Checkpoints kept in RAM for each slot of a sliding-window or recurrent model.
    pub checkpoints: u32,
    /// Whether CUDA graphs are captured.
    pub graphs: bool,
    /// Whole GiB of each GPU's weights kept in RAM, for a tool that offloads by size and not by layer.
    pub offloaded_gib: u32,
    /// The percentage of each GPU's total memory that the tool takes whatever it needs.
    pub share: Option<f64>,
    /// Models that may stay loaded together.
    pub loaded_models: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            context: 4096,
            slots: 1,
            concurrency: 1,
            cache: CacheTypes::both(CacheType::F16),
            flash: Flash::Auto,
            batch: 512,
            gpu_layers: 0,
            split: None,
            cpu_experts: 0,
            cpu_feed_forward: 0,
            expert_cache_mib: 0,
            cache_on_gpu: true,
            projector_on_gpu: true,
            draft_on_gpu: true,
            small_draft_cache: false,
            unused_gpus: GpuSet::NONE,
            prompt_cache_mib: 0,
            checkpoints: 0,
            graphs: true,
            offloaded_gib: 0,
            share: None,
            loaded_models: 1,
        }
    }
}

/// GPUs, by their places in a list. Only the first 64 can be members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuSet(u64);

impl GpuSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    pub fn has(self, gpu: usize) -> bool {
        self.with(gpu) == self && gpu < u64::BITS as usize
    }

    pub fn with(self, gpu: usize) -> Self {
        Self(self.0 | 1_u64.checked_shl(gpu as u32).unwrap_or(0))
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    /// Of `items`, one for each GPU, those whose GPU is not in the set.
    pub fn others<T>(self, items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        items.into_iter().enumerate().filter(move |(gpu, _)| !self.has(*gpu)).map(|(_, item)| item)
    }

    /// The same members, numbered by their places in `places`.
    pub fn among(self, places: impl IntoIterator<Item = usize>) -> Self {
        let members = places.into_iter().enumerate().filter(|(_, gpu)| self.has(*gpu));
        members.fold(Self::NONE, |set, (place, _)| set.with(place))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flash {
    Off,
    /// The engine turns it on where every layer's device can run it.
    Auto,
    On,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheTypes {
    pub key: CacheType,
    pub value: CacheType,
}

impl CacheTypes {
    pub fn both(kind: CacheType) -> Self {
        Self { key: kind, value: kind }
    }
}

/// How the KV cache stores an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheType {
    pub name: &'static str,
    /// Bytes that 32 elements take: the block of every quantised type.
    pub bytes_per_32: u64,
}

impl CacheType {
    pub const F32: Self = Self::new("f32", 128);
    pub const F16: Self = Self::new("f16", 64);
    pub const BF16: Self = Self::new("bf16", 64);
    pub const Q8_0: Self = Self::new("q8_0", 34);
    pub const FP8: Self = Self::new("fp8", 32);
    pub const Q4_0: Self = Self::new("q4_0", 18);
    const GGML: [Self; 10] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::new("f8_e4m3", 32),
        Self::new("q5_1", 24),
        Self::new("q5_0", 22),
        Self::new("q4_1", 20),
        Self::new("iq4_nl", 18),
        Self::Q4_0,
    ];

    const fn new(name: &'static str, bytes_per_32: u64) -> Self {
        Self { name, bytes_per_32 }
    }

    /// One of the types that llama.cpp and its descendants offer.
    pub fn named(name: &str) -> Option<Self> {
        Self::GGML.into_iter().find(|kind| kind.name == name)
    }

    pub fn is_quantised(self) -> bool {
        self.bytes_per_32 < Self::F16.bytes_per_32
    }
}
