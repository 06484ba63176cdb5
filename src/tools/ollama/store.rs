//! The model store: `manifests/HOST/NAMESPACE/MODEL/TAG` names files in `blobs/`.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::blobs::Blobs;
use super::name::Name;
use super::variables;
use crate::env::Env;
use crate::files;
use crate::model::Model;
use crate::request::{MAX_BATCH, MAX_CONTEXT};
use crate::size::MIB;

/// A manifest that lists every tensor of a large safetensors model has about 1 MiB.
const JSON_LIMIT: u64 = 8 * MIB;
/// Files and folders under `manifests`.
const ENTRY_LIMIT: usize = 20_000;
pub const ADAPTER_LIMIT: usize = 64;

const LAYER_TYPE: &str = "application/vnd.ollama.image.";

/// What a Modelfile sets. It beats the server's environment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Parameters {
    num_ctx: Option<f64>,
    num_gpu: Option<f64>,
    num_batch: Option<f64>,
}

impl Parameters {
    /// From lines of `name value`, as the server shows them.
    pub fn from_lines(text: &str) -> Self {
        let value = |name| text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        Self { num_ctx: value("num_ctx "), num_gpu: value("num_gpu "), num_batch: value("num_batch ") }
    }

    pub fn context(&self) -> Option<u64> {
        self.num_ctx.filter(|tokens| *tokens >= 1.0).map(|tokens| MAX_CONTEXT.min(tokens as u64))
    }

    pub fn batch(&self) -> Option<u32> {
        self.num_batch.filter(|tokens| *tokens >= 1.0).map(|tokens| MAX_BATCH.min(tokens as u32))
    }

    /// A negative count leaves it to Ollama.
    pub fn gpu_layers(&self) -> Option<u32> {
        self.num_gpu.filter(|layers| *layers >= 0.0).map(|layers| layers as u32)
    }
}

/// The GGUF files of one model: as paths, or as the descriptions read from them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Parts<T> {
    pub model: T,
    pub projector: Option<T>,
    pub adapters: Vec<T>,
    pub draft: Option<T>,
}

impl Parts<PathBuf> {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.model].into_iter().chain(&self.projector).chain(&self.adapters).chain(&self.draft)
    }

    pub fn described(&self, blobs: &Blobs) -> Result<Parts<Rc<Model>>> {
        let read = |path: &PathBuf| blobs.get(path);
        let model = read(&self.model)?;
        ensure!(model.layers > 0, "{}: not a language model", self.model.display());
        Ok(Parts {
            model,
            projector: self.projector.as_ref().map(read).transpose()?,
            adapters: self.adapters.iter().map(read).collect::<Result<_>>()?,
            draft: self.draft.as_ref().map(read).transpose()?,
        })
    }
}

pub struct Installed {
    pub name: Name,
    /// Other names with the same files, and parameters that need the same memory.
    pub aliases: Vec<Name>,
    /// The model's file. Names that share it are never loaded together.
    pub blob: PathBuf,
    pub parts: Parts<Rc<Model>>,
    pub parameters: Parameters,
}

impl Installed {
    /// Removes the Modelfile's context, and returns it.
    pub fn take_context(&mut self) -> Option<u64> {
        self.parameters.context().inspect(|_| self.parameters.num_ctx = None)
    }
}

#[derive(Debug, Deserialize)]
pub struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

impl Manifest {
    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).context("not a manifest")
    }

    /// The files of the layers of one kind.
    pub fn blobs(&self, root: &Path, kind: &str) -> Result<Vec<PathBuf>> {
        let path = |layer: &Layer| {
            let hex = layer.digest.strip_prefix("sha256").and_then(|rest| rest.strip_prefix([':', '-']));
            let hex = hex.filter(|hex| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
            Ok(root.join(format!("blobs/sha256-{}", hex.with_context(|| format!("a {kind} layer has a bad digest"))?)))
        };
        let layers = self.layers.iter().flatten();
        layers.filter(|layer| layer.media_type.strip_prefix(LAYER_TYPE) == Some(kind)).map(path).collect()
    }

    /// `None` without a GGUF file, as for a cloud or a safetensors model.
    pub fn parts(&self, root: &Path) -> Result<Option<Parts<PathBuf>>> {
        let Some(model) = self.blobs(root, "model")?.pop() else { return Ok(None) };
        let adapters = self.blobs(root, "adapter")?;
        ensure!(adapters.len() <= ADAPTER_LIMIT, "more than {ADAPTER_LIMIT} adapters");
        let projector = self.blobs(root, "projector")?.into_iter().next();
        Ok(Some(Parts { model, projector, adapters, draft: self.blobs(root, "draft")?.pop() }))
    }
}

pub struct Store {
    pub root: PathBuf,
}

/// A name in the store, and its manifest.
pub struct Entry {
    pub name: Name,
    path: PathBuf,
}

/// What became of each entry that was read.
#[derive(Default)]
pub struct Contents {
    pub installed: Vec<Installed>,
    pub without_gguf: Vec<Name>,
    pub unreadable: Vec<(Name, anyhow::Error)>,
}

impl Store {
    pub fn of(env: &Env) -> Result<Self> {
        let named = variables::text(env, variables::MODELS)
            .map(PathBuf::from)
            .or_else(|| env.path(variables::MODELS).filter(|path| path.to_str().is_none()));
        let root = named.or_else(|| Some(env.home()?.join(".ollama/models")));
        Ok(Self { root: root.context("neither OLLAMA_MODELS nor HOME says where the models are")? })
    }

    /// In order of name. A store that does not exist yet is empty.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let manifests = self.root.join("manifests");
        let (mut level, mut seen) = (vec![manifests.clone()], 0);
        for depth in 0..4 {
            let mut next = Vec::new();
            for folder in level {
                let listing = match fs::read_dir(&folder) {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    Err(error) if error.kind() == ErrorKind::NotADirectory && depth > 0 => continue,
                    listing => listing.with_context(|| folder.display().to_string())?,
                };
                for entry in listing {
                    seen += 1;
                    ensure!(seen <= ENTRY_LIMIT, "{}: more than {ENTRY_LIMIT} entries", manifests.display());
                    next.push(entry.with_context(|| folder.display().to_string())?.path());
                }
            }
            level = next;
        }
        level.sort();
        let entry = |path: PathBuf| {
            let parts: Vec<_> = path.strip_prefix(&manifests).ok()?.to_str()?.split('/').collect();
            Some(Entry { name: Name::from_parts(parts.try_into().ok()?)?, path })
        };
        Ok(level.into_iter().filter_map(entry).collect())
    }

    /// `None` for any model that cannot be read from here.
    pub fn find(&self, name: &Name) -> Option<Installed> {
        self.read(&[self.entry(name)?]).installed.pop()
    }

    /// The path of a model's file, which is not read.
    pub fn blob(&self, name: &Name) -> Option<PathBuf> {
        self.recipe(&self.entry(name)?.path).ok()?.map(|(files, _)| files.model)
    }

    fn entry(&self, name: &Name) -> Option<Entry> {
        self.entries().ok()?.into_iter().find(|entry| entry.name == *name)
    }

    pub fn read(&self, entries: &[Entry]) -> Contents {
        let recipes: Vec<_> = entries.iter().map(|entry| self.recipe(&entry.path)).collect();
        let blobs = Blobs::read(recipes.iter().flatten().flatten().flat_map(|(files, _)| files.paths()));
        let (mut contents, mut places) = (Contents::default(), HashMap::new());
        for (name, recipe) in entries.iter().map(|entry| entry.name.clone()).zip(recipes) {
            match recipe.and_then(|found| found.map(|recipe| Ok((recipe.0.described(&blobs)?, recipe))).transpose()) {
                Err(error) => contents.unreadable.push((name, error)),
                Ok(None) => contents.without_gguf.push(name),
                Ok(Some((parts, (files, parameters)))) => {
                    let (blob, installed) = (files.model.clone(), &mut contents.installed);
                    let alike = (files, parameters.context(), parameters.batch(), parameters.gpu_layers());
                    let place = *places.entry(alike).or_insert(installed.len());
                    match installed.get_mut(place) {
                        Some(first) => first.aliases.push(name),
                        None => installed.push(Installed { name, aliases: Vec::new(), blob, parts, parameters }),
                    }
                }
            }
        }
        contents
    }

    /// What a manifest names. `None`: no GGUF file.
    fn recipe(&self, path: &Path) -> Result<Option<(Parts<PathBuf>, Parameters)>> {
        let named = || path.display().to_string();
        let manifest = Manifest::parse(&files::read_text(path, JSON_LIMIT)?).with_context(named)?;
        let Some(files) = manifest.parts(&self.root).with_context(named)? else { return Ok(None) };
        let parameters = match manifest.blobs(&self.root, "params").with_context(named)?.pop() {
            Some(blob) => serde_json::from_str(&files::read_text(&blob, JSON_LIMIT)?)
                .with_context(|| format!("{}: not a set of parameters", blob.display()))?,
            None => Parameters::default(),
        };
        Ok(Some((files, parameters)))
    }
}
