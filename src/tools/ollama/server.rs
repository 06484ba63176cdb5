//! One Ollama server: its release, its GPUs, and the settings that it applies to every model.

use std::cmp::Reverse;

use anyhow::{Result, bail, ensure};

use super::release::Release;
use super::variables::{
    self, CHECKPOINTS, CONTEXT, FIT, FIT_TARGET, FLASH, INTEGRATED, LOADED_MODELS, OVERHEAD, PROMPT_CACHE, SLOTS,
    SPREAD,
};
use crate::env::Env;
use crate::estimate::runtime;
use crate::machine::{Backend, Gpu, Machine, Order, Ram, Vendor};
use crate::order::Order as _;
use crate::request::{CacheType, CacheTypes, Flash, MAX_CONTEXT, MAX_SLOTS, Origin, Settings};
use crate::size::{LARGEST, MIB};
use crate::tools::ggml::{DEFAULT_CHECKPOINTS, DEFAULT_PROMPT_CACHE_MIB};

/// `defaultModelsPerGPU` in server/sched.go.
const LOADED_MODELS_PER_GPU: u32 = 3;

/// The bundled llama-server inherits these, and they take the placement of every model away from Ollama.
const PLACING_VARIABLES: [&str; 4] =
    ["LLAMA_ARG_N_GPU_LAYERS", "LLAMA_ARG_N_CPU_MOE", "LLAMA_ARG_CPU_MOE", "LLAMA_ARG_OVERRIDE_TENSOR"];

/// The Radeons of Strix Halo, as libdrm's amdgpu.ids names them.
const GFX1151: [&str; 3] = ["8060S", "8050S", "8040S"];

/// How llama-server spells it.
const OFF: [&str; 4] = ["off", "0", "false", "disabled"];

pub struct Server {
    pub release: Release,
    pub gpus: Vec<Gpu>,
    /// Indices into `gpus`, in the order that Ollama fills them: most free memory first.
    pub filling_order: Vec<usize>,
    /// Before 0.30, what Ollama never uses of each GPU's free memory.
    pub held_back: Vec<u64>,
    pub ram: Option<Ram>,
    /// `context` is for each slot. Any `split` stands for spreading each model over all GPUs.
    pub settings: Settings,
    pub context_origin: Origin,
    pub loaded_models_origin: Origin,
    /// Whether nobody has limited the prompt cache, and the checkpoints.
    pub ram_limits_are_open: [bool; 2],
    /// The bytes that the environment tells Ollama to leave free on each GPU.
    pub headroom: Option<u64>,
    /// From 0.30: with the fitter off, every layer goes to the GPUs, whether it fits or not.
    pub fitter_off: bool,
}

impl Server {
    pub fn new(release: Release, env: &Env, machine: &Machine) -> Result<Self> {
        ensure!(release >= Release::OLDEST, "Ollama {release} has no setting for the context; {} has", Release::OLDEST);
        if let Some(name) = PLACING_VARIABLES.iter().find(|name| release.has_llama_server() && env.text(name).is_some())
        {
            bail!("{name} decides where the layers of every model go");
        }
        let mut gpus = match variables::text(env, "OLLAMA_LLM_LIBRARY") {
            Some(library) if library.starts_with("cpu") => Vec::new(),
            Some("vulkan") => machine.visible_to(&[Backend::Vulkan], env, Order::Driver),
            _ => machine.visible(env, Order::Driver),
        };
        gpus.retain(|gpu| !release.has_llama_server() || is_admitted(gpu, env));
        let mut filling_order: Vec<usize> = (0..gpus.len()).collect();
        let held_back: Vec<_> = gpus.iter().enumerate().map(|(index, gpu)| held_back(release, index, gpu)).collect();
        filling_order.order_by(|&gpu| Reverse(gpus[gpu].free.saturating_sub(held_back[gpu])));
        let origin = |name| variables::number(env, name).map_or(Origin::Default, |_| Origin::Typed);
        let at_most = |name, most: u32| variables::number(env, name).map(|number| number.min(most.into()) as u32);
        let overhead = variables::number(env, OVERHEAD).map(|bytes| bytes.min(LARGEST));
        let default_context = default_context(release, &gpus, overhead.unwrap_or(0));
        let ram_limit = |name, default| match env.text(name) {
            _ if !release.has_llama_server() => 0,
            Some(typed) => typed.trim().parse().unwrap_or(0),
            None => default,
        };
        let settings = Settings {
            prompt_cache_mib: ram_limit(PROMPT_CACHE, DEFAULT_PROMPT_CACHE_MIB),
            checkpoints: ram_limit(CHECKPOINTS, DEFAULT_CHECKPOINTS),
            context: variables::number(env, CONTEXT).unwrap_or(default_context).min(MAX_CONTEXT),
            slots: at_most(SLOTS, MAX_SLOTS).unwrap_or(1),
            cache: CacheTypes::both(variables::cache_type(release, env).unwrap_or(CacheType::F16)),
            flash: variables::switch(env, FLASH).map_or(Flash::Auto, |on| if on { Flash::On } else { Flash::Off }),
            split: (variables::switch(env, SPREAD) == Some(true)).then(|| vec![1.0; gpus.len()]),
            loaded_models: at_most(LOADED_MODELS, u32::MAX).unwrap_or(LOADED_MODELS_PER_GPU * gpus.len().max(1) as u32),
            ..Settings::default()
        };
        Ok(Self {
            release,
            gpus,
            filling_order,
            held_back,
            ram: machine.ram,
            settings,
            context_origin: origin(CONTEXT),
            loaded_models_origin: origin(LOADED_MODELS),
            ram_limits_are_open: [PROMPT_CACHE, CHECKPOINTS].map(|name| env.text(name).is_none()),
            headroom: if release.has_llama_server() { fit_target(env) } else { overhead },
            fitter_off: release.has_llama_server() && env.text(FIT).is_some_and(|value| OFF.contains(&value)),
        })
    }

    /// What Ollama takes to be free on all GPUs, once models that it `believes` to need so much have `taken` more.
    pub fn left_beside(&self, taken: u64, believes: u64) -> u64 {
        let (free, total) = self.gpus.iter().fold((0, 0), |(free, total), gpu| (free + gpu.free, total + gpu.total));
        u64::min(free - taken.min(free), total - believes.min(total))
    }

    /// Whether this much headroom would move the default context to another tier.
    pub fn changes_tier(&self, headroom: u64) -> bool {
        self.context_origin == Origin::Default
            && !self.release.has_llama_server()
            && default_context(self.release, &self.gpus, headroom) != self.settings.context
    }
}

/// From 0.30 an integrated GPU is used only if it is Apple's, NVIDIA's or gfx1151 (discover/runner.go).
fn is_admitted(gpu: &Gpu, env: &Env) -> bool {
    let is_listed = gpu.vendor == Vendor::Nvidia || GFX1151.iter().any(|name| gpu.name.contains(name));
    let by_default = is_listed && !gpu.via_vulkan;
    !gpu.shares_ram || gpu.vendor == Vendor::Apple || variables::switch(env, INTEGRATED).unwrap_or(by_default)
}

fn held_back(release: Release, index: usize, gpu: &Gpu) -> u64 {
    match gpu.vendor {
        _ if release.has_llama_server() => 0,
        Vendor::Apple => 512 * MIB,
        // It makes a context on each further GPU before it reads what is free there. Their sizes vary a little.
        _ if index > 0 => 457 * MIB + runtime::context(gpu) + 32 * MIB,
        _ => 457 * MIB,
    }
}

fn default_context(release: Release, gpus: &[Gpu], overhead: u64) -> u64 {
    // Ollama's subtraction wraps too, so an overhead above a card's size picks the top tier.
    release.default_context(gpus.iter().fold(0, |sum: u64, gpu| sum.wrapping_add(gpu.total.wrapping_sub(overhead))))
}

/// The largest of a list.
fn fit_target(env: &Env) -> Option<u64> {
    let targets = env.text(FIT_TARGET)?.split([',', '/']).filter_map(|mib| mib.trim().parse::<u32>().ok());
    targets.max().map(|mib| u64::from(mib) * MIB)
}
