//! Every quant of a repository, as `-hf` can name it.

use anyhow::{Result, ensure};

use super::llama::{id_and_quant, model, models};
use super::{CacheLayout, Hub, quant_tag};
use crate::model::file_name::gguf_stem;

pub struct Quant {
    pub repo: String,
    /// The path of its first file in the repository.
    pub file: String,
    /// What follows the colon in `ORG/NAME:Q4_K_M`. `None`: no tag picks this file.
    pub tag: Option<String>,
}

impl Hub {
    /// All of `ORG/NAME`, or the one of `ORG/NAME:QUANT`. Offline, those that are downloaded.
    pub fn quants(&self, named: &str) -> Result<Vec<Quant>> {
        let (id, wanted) = id_and_quant(named);
        let repo = self.llama_repo(id, CacheLayout::Snapshots)?;
        let cached = Some(repo.cached_files()).filter(|cached| self.offline && !cached.is_empty());
        let names = cached.map_or_else(|| repo.listed_files(), Ok)?;
        let quant = |file: &String| {
            let tag = gguf_stem(file).and_then(quant_tag).filter(|tag| model(&names, Some(tag)) == Some(file));
            Quant { repo: id.into(), file: file.clone(), tag }
        };
        let picked = wanted.map(|_| model(&names, wanted));
        ensure!(picked != Some(None), "{named}: no such quant; without one, all are listed");
        Ok(models(&names).filter(|file| picked.is_none_or(|picked| picked == Some(file))).map(quant).collect())
    }
}
