//! A manifest names a model's files by their digests. From 0.40 it may instead list a manifest for each runner.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{ADAPTER_LIMIT, Parameters, Parts, Shards};
use crate::files;
use crate::order::Order as _;
use crate::size::MIB;

/// A manifest that lists every tensor of a large safetensors model has about 1 MiB.
const JSON_LIMIT: u64 = 8 * MIB;
const LAYER_TYPE: &str = "application/vnd.ollama.image.";

/// In the order that Ollama prefers them (manifest/manifest.go).
pub const RUNNERS: [&str; 3] = match cfg!(all(target_os = "macos", target_arch = "aarch64")) {
    true => ["mlx", "llamacpp", "ggml"],
    false => ["llamacpp", "ggml", "mlx"],
};

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<ManifestLayer>>,
    manifests: Option<Vec<Variant>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManifestLayer {
    media_type: String,
    digest: String,
}

#[derive(Deserialize)]
struct Variant {
    digest: String,
    #[serde(default)]
    runner: String,
}

/// What the manifest at `path` names in the store at `root`. `None`: no GGUF file, as for a cloud or an MLX model.
pub fn read(root: &Path, path: &Path) -> Result<Option<(Parts<Shards>, Parameters)>> {
    let named = || path.display().to_string();
    let mut manifest = Manifest::read(path)?;
    if let Some(variants) = manifest.manifests.take().filter(|variants| !variants.is_empty()) {
        manifest = Manifest::read(&preferred(root, variants).with_context(named)?)?;
        ensure!(manifest.manifests.iter().all(Vec::is_empty), "{}: a list within a list of manifests", named());
    }
    let Some(files) = manifest.parts(root).with_context(named)? else { return Ok(None) };
    let parameters = match manifest.blobs(root, "params").with_context(named)?.pop() {
        Some(blob) => serde_json::from_str(&files::read_text(&blob, JSON_LIMIT)?)
            .with_context(|| format!("{}: not a set of parameters", blob.display()))?,
        None => Parameters::default(),
    };
    Ok(Some((files, parameters)))
}

/// A pull fetches only the variant that it will run.
fn preferred(root: &Path, mut variants: Vec<Variant>) -> Result<PathBuf> {
    variants.order_by(|variant| RUNNERS.iter().position(|name| *name == variant.runner).unwrap_or(RUNNERS.len()));
    let mut paths = variants.iter().filter_map(|variant| blob(root, &variant.digest));
    paths.find(|path| path.exists()).context("none of the manifests that it lists is downloaded")
}

fn blob(root: &Path, digest: &str) -> Option<PathBuf> {
    let hex = digest.strip_prefix("sha256")?.strip_prefix([':', '-']).filter(|hex| is_digest(hex))?;
    Some(root.join(format!("blobs/sha256-{hex}")))
}

pub fn is_digest(hex: &str) -> bool {
    hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Manifest {
    fn read(path: &Path) -> Result<Self> {
        serde_json::from_str(&files::read_text(path, JSON_LIMIT)?)
            .with_context(|| format!("{}: not a manifest", path.display()))
    }

    /// The files of the layers of one kind.
    fn blobs(&self, root: &Path, kind: &str) -> Result<Vec<PathBuf>> {
        let path = |layer: &ManifestLayer| {
            blob(root, &layer.digest).with_context(|| format!("a {kind} layer has a bad digest"))
        };
        let layers = self.layers.iter().flatten();
        layers.filter(|layer| layer.media_type.strip_prefix(LAYER_TYPE) == Some(kind)).map(path).collect()
    }

    /// Several `model` or `draft` layers are the shards of one GGUF, in order (llm/model_split.go).
    fn parts(&self, root: &Path) -> Result<Option<Parts<Shards>>> {
        let shards = |kind| self.blobs(root, kind).map(|files| Some(files).filter(|files| !files.is_empty()));
        let each_alone = |kind| self.blobs(root, kind).map(|files| files.into_iter().map(|file| vec![file]));
        let Some(model) = shards("model")? else { return Ok(None) };
        let adapters: Vec<_> = each_alone("adapter")?.collect();
        ensure!(adapters.len() <= ADAPTER_LIMIT, "more than {ADAPTER_LIMIT} adapters");
        Ok(Some(Parts { model, projector: each_alone("projector")?.next(), adapters, draft: shards("draft")? }))
    }
}
