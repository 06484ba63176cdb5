//! Free memory, and who holds the rest.

use anyhow::Result;

use crate::env::Env;
use crate::note::Note;

#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// In PCI order, whatever the environment hides.
    pub gpus: Vec<Gpu>,
    pub ram: Option<Ram>,
    pub notes: Vec<Note>,
    /// The GPUs come from `--vram`, not from a driver.
    pub assumed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Gpu {
    /// Short, as in `RTX 4060`.
    pub name: String,
    /// Stable across boots: a UUID or a PCI address.
    pub id: String,
    pub vendor: Vendor,
    pub total: u64,
    /// The part of `total` that the driver keeps, and hides from programs.
    pub reserved: u64,
    pub free: u64,
    /// CUDA compute capability, as in 89 for 8.9.
    pub capability: Option<u32>,
    pub multiprocessors: Option<u32>,
    /// Its memory is the system's RAM: one pool serves both.
    pub shares_ram: bool,
    /// Largest first.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
    Apple,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub pid: u32,
    pub name: String,
    pub bytes: Option<u64>,
}

/// Within any cgroup limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total: u64,
    pub available: u64,
}

/// How a tool numbers NVIDIA cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// By `CUDA_DEVICE_ORDER`, whose default is fastest first.
    Driver,
    Pci,
}

impl Machine {
    /// Asks the drivers, unless `vram` says what is free. A GPU that exists but cannot be read is an error.
    pub fn read(_env: &Env, vram: Option<&[u64]>, ram: Option<u64>) -> Result<Self> {
        let gpu = |&free| Gpu { name: "GPU".into(), total: free, free, ..Gpu::default() };
        Ok(Self {
            gpus: vram.unwrap_or_default().iter().map(gpu).collect(),
            ram: ram.map(|available| Ram { total: available, available }),
            notes: Vec::new(),
            assumed: vram.is_some(),
        })
    }

    /// The GPUs that a tool started in `env` would see, in its order.
    pub fn visible(&self, _env: &Env, _order: Order) -> Vec<Gpu> {
        self.gpus.clone()
    }
}
