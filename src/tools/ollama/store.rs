//! The model store: `manifests/HOST/NAMESPACE/MODEL/TAG` names files in `blobs/`.

use std::io::ErrorKind;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::name::Name;
use super::variables;
use crate::env::Env;
use crate::files;
use crate::model::source::Source;
use crate::model::{Model, gguf};
use crate::request::{MAX_BATCH, MAX_CONTEXT};
use crate::size::MIB;

/// A manifest that lists every tensor of a large safetensors model has about 1 MiB.
const JSON_LIMIT: u64 = 8 * MIB;
/// Files and folders under `manifests`.
const ENTRY_LIMIT: usize = 20_000;
pub const ADAPTER_LIMIT: usize = 64;
/// Reading a header is mostly skipping its tokenizer, which keeps a core busy.
const MOST_READERS: usize = 4;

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
#[derive(Debug)]
pub struct Parts<T> {
    pub model: T,
    pub projector: Option<T>,
    pub adapters: Vec<T>,
    pub draft: Option<T>,
}

impl Parts<PathBuf> {
    pub fn read(&self) -> Result<Parts<Model>> {
        let read = |path: &PathBuf| gguf::read(&Source::File(path.clone()), &[]);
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
    /// The model's file. Names that share it are never loaded together.
    pub blob: PathBuf,
    pub parts: Parts<Model>,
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
        self.read_entry(self.entries().ok()?.iter().find(|entry| entry.name == *name)?).ok()?
    }

    /// One result for each entry, in order. `None`: it has no GGUF file.
    pub fn read(&self, entries: &[Entry]) -> Vec<Result<Option<Installed>>> {
        let readers = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_READERS);
        let read = |share: &[Entry]| share.iter().map(|entry| self.read_entry(entry)).collect::<Vec<_>>();
        thread::scope(|scope| {
            let shares = entries.chunks(entries.len().div_ceil(readers).max(1));
            let start = |share| (share, thread::Builder::new().spawn_scoped(scope, move || read(share)));
            let started: Vec<_> = shares.map(start).collect();
            // Where no thread can be had, this one does the work.
            let finished = started.into_iter().map(|(share, thread)| (share, thread.ok().and_then(|t| t.join().ok())));
            finished.flat_map(|(share, results)| results.unwrap_or_else(|| read(share))).collect()
        })
    }

    fn read_entry(&self, Entry { name, path }: &Entry) -> Result<Option<Installed>> {
        let named = || path.display().to_string();
        let manifest = Manifest::parse(&files::read_text(path, JSON_LIMIT)?).with_context(named)?;
        let Some(files) = manifest.parts(&self.root).with_context(named)? else { return Ok(None) };
        let parameters = match manifest.blobs(&self.root, "params").with_context(named)?.pop() {
            Some(blob) => serde_json::from_str(&files::read_text(&blob, JSON_LIMIT)?)
                .with_context(|| format!("{}: not a set of parameters", blob.display()))?,
            None => Parameters::default(),
        };
        Ok(Some(Installed { name: name.clone(), parts: files.read()?, blob: files.model, parameters }))
    }
}
