//! Hugging Face repositories and model URLs: the local caches first, then the network.

use std::time::Duration;

use anyhow::{Result, bail};

use super::source::Source;
use crate::env::Env;

#[derive(Clone, Debug)]
pub struct Hub {
    pub offline: bool,
    /// Takes the place of the one in the environment.
    pub token: Option<String>,
}

/// Where a llama.cpp build keeps its downloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheLayout {
    Flat,
    Snapshots,
}

pub struct GgufFiles {
    pub model: Source,
    pub projector: Option<Source>,
}

impl Hub {
    /// All requests together get `patience`.
    pub fn new(_env: &Env, _patience: Duration) -> Self {
        Self { offline: false, token: None }
    }

    /// The files that llama.cpp would load for `USER/REPO[:QUANT]`, or for one named file in it.
    pub fn gguf(&self, repo: &str, _file: Option<&str>, _layout: CacheLayout) -> Result<GgufFiles> {
        bail!("{repo}: not supported")
    }

    pub fn url(&self, url: &str) -> Result<Source> {
        bail!("{url}: not supported")
    }
}
