//! A server that loads models on demand, all under one set of settings, and places their layers itself.

use std::path::PathBuf;
use std::rc::Rc;

use super::{AllowedChanges, Origin, Settings, Usage};
use crate::machine::{Gpu, Ram};

pub struct SharedLoads {
    /// At least one.
    pub models: Vec<Rc<StoredModel>>,
    /// `context` is for each slot. Any `split` stands for spreading each model over all GPUs.
    pub asked: Settings,
    pub allowed: AllowedChanges,
    pub gpus: Vec<Gpu>,
    pub ram: Option<Ram>,
    /// Whether the user chose `Settings::loaded_models`.
    pub loaded_models: Origin,
    /// The server is running already, so a plan for it is only advice.
    pub is_running: bool,
}

#[derive(Clone)]
pub struct StoredModel {
    /// Its names in the store; at least one.
    pub names: Vec<String>,
    /// Models that share a file are never loaded together.
    pub file: PathBuf,
    /// The layers that it asks to have on the GPUs, and all that it has.
    pub layers: u32,
    pub all_layers: u32,
    /// The server places `layers` whether they fit or not.
    pub forced: bool,
    /// A context that beats the server's.
    pub own_context: Option<u64>,
    pub supports_flash: bool,
    /// What the server leaves free on each GPU when it places this model, and the least that a plan may make that.
    pub headroom: u64,
    pub least_headroom: u64,
    pub rough: Option<String>,
    pub loader: Rc<dyn Loader>,
}

/// How the server loads one model.
pub trait Loader {
    /// With `layers` of it on the GPUs.
    fn place(&self, settings: &Settings, layers: u32) -> Placement;

    /// The context that one request gets.
    fn slot_context(&self, settings: &Settings) -> u64;

    /// The free bytes, on all GPUs together, at which it is loaded beside another model. With less, that
    /// one is unloaded.
    fn admitted_at(&self, settings: &Settings, whole: &Placement, headroom: u64) -> u64;

    /// What the server takes to be free, on all GPUs together, once it is loaded.
    fn leaves_free(&self, settings: &Settings, whole: &Placement) -> u64;
}

/// Each list has an entry for each GPU.
pub struct Placement {
    pub usage: Usage,
    pub layers: Vec<u32>,
    /// The free bytes that the server requires, headroom aside. 0 for a GPU that it does not check.
    pub demanded: Vec<u64>,
    /// What the model takes beyond that, which the server would fill with layers if there were no headroom.
    pub overlooked: Vec<u64>,
}

impl StoredModel {
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// The server's settings as they reach this model.
    pub fn settings(&self, shared: &Settings) -> Settings {
        Settings { context: self.own_context.unwrap_or(shared.context), ..shared.clone() }
    }

    pub fn place(&self, shared: &Settings, layers: u32) -> Placement {
        self.loader.place(&self.settings(shared), layers)
    }

    pub fn slot_context(&self, shared: &Settings) -> u64 {
        self.loader.slot_context(&self.settings(shared))
    }

    /// The most layers whose placement `accepts` takes.
    pub fn most_layers(&self, shared: &Settings, accepts: impl Fn(&Placement) -> bool) -> u32 {
        let counts: Vec<_> = (1..=self.layers).collect();
        counts.partition_point(|&layers| accepts(&self.place(shared, layers))) as u32
    }
}

impl Placement {
    /// The usage, with whatever more the server demands counted as compute.
    pub fn into_usage(mut self, headroom: u64) -> Usage {
        for (used, demanded) in self.usage.gpus.iter_mut().zip(self.demanded).filter(|(_, demanded)| *demanded > 0) {
            used.compute += (demanded + headroom).saturating_sub(used.itemised());
        }
        self.usage
    }

    /// The demand on all GPUs together, with `extra` on each that it uses.
    pub fn demanded_with(&self, extra: impl Fn(usize) -> u64) -> u64 {
        let used = self.demanded.iter().enumerate().filter(|(_, demanded)| **demanded > 0);
        used.map(|(gpu, demanded)| demanded + extra(gpu)).sum()
    }

    /// The least that any GPU has beyond the demand. `None`: one falls short.
    pub fn slack(&self, gpus: &[Gpu]) -> Option<u64> {
        let mut asked = gpus.iter().zip(&self.demanded).filter(|(_, demanded)| **demanded > 0);
        asked.try_fold(u64::MAX, |least, (gpu, demanded)| Some(least.min(gpu.free.checked_sub(*demanded)?)))
    }

    /// Whether it really fits, with `reserve` to spare on each GPU that it uses.
    pub fn fits(&self, gpus: &[Gpu], reserve: u64) -> bool {
        gpus.iter().zip(&self.usage.gpus).all(|(gpu, used)| used.itemised() <= gpu.free.saturating_sub(reserve))
    }

    pub fn most_overlooked(&self) -> u64 {
        self.overlooked.iter().copied().max().unwrap_or(0)
    }
}
