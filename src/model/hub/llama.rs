//! The files that llama.cpp picks for `-hf USER/REPO[:QUANT]`.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Hub, Repo, folders};
use crate::files;
use crate::model::file_name::{HEAD_MARKS, Shard, gguf_stem};
use crate::model::source::Source;
use crate::paths::Located;
use crate::size::MIB;

/// What llama.cpp looks for, in turn, when no quant is named (common/download.cpp).
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// With `HEAD_MARKS`, these mark a GGUF file that only accompanies a model.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix"];
/// A repository with this file holds a list of models for a router (common/download.cpp).
const PRESET: &str = "preset.ini";
const MANIFEST_LIMIT: u64 = MIB;

/// Where a llama.cpp build keeps its downloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheLayout {
    /// `USER_REPO_FILE` beside a manifest for each quant.
    Flat,
    /// Hugging Face's own.
    Snapshots,
}

pub struct GgufFiles {
    pub model: Source,
    pub projector: Option<Source>,
}

/// Paths in the repository.
struct Choice {
    model: String,
    projector: Option<String>,
}

impl Hub {
    /// The files that llama.cpp would load for `USER/REPO[:QUANT]`, or for one named file in it.
    pub fn gguf(&self, named: &str, file: Option<&str>, layout: CacheLayout) -> Result<GgufFiles> {
        let named = &match self.env.paths().mapped(named.as_ref()) {
            Some(Located::Path(path)) => {
                let path = file.filter(|_| path.is_dir()).map_or(path.clone(), |file| path.join(file));
                return Ok(GgufFiles { model: Source::File(path), projector: None });
            }
            Some(Located::Repository(other, _)) => other,
            None => named.to_owned(),
        };
        let (id, quant) = id_and_quant(named);
        let repo = self.llama_repo(id, layout)?;
        let flat = folders::llama_flat(&self.env).filter(|_| layout == CacheLayout::Flat);
        let choice = match (&flat, file) {
            (Some(_), Some(file)) => Some(Choice { model: file.into(), projector: None }),
            (Some(cache), None) => manifest(cache, id, quant),
            (None, _) => None,
        };
        let choice = choice.map_or_else(|| choose(&repo, named, quant, file), Ok)?;
        let source = |name: &str| match flat.as_deref().and_then(|cache| flat_file(cache, &format!("{id}/{name}"))) {
            Some(path) => Ok(Source::File(path)),
            None => repo.file(name),
        };
        Ok(GgufFiles { model: source(&choice.model)?, projector: choice.projector.as_deref().map(source).transpose()? })
    }

    /// A draft head that the repository ships beside its models: a file with the first of `marks` that any has.
    pub fn draft_head(&self, named: &str, marks: &[&str]) -> Result<Option<Source>> {
        let (id, quant) = id_and_quant(named);
        let repo = self.llama_repo(id, CacheLayout::Snapshots)?;
        let pick = |names: &[String]| {
            let beside = model(names, quant).cloned().unwrap_or_else(|| quant.unwrap_or_default().into());
            marks.iter().find_map(|mark| companion(names, &beside, mark)).cloned()
        };
        // Out of the hub's reach, llama.cpp too makes do with its cache.
        let name = pick(&repo.cached_files()).or_else(|| pick(&repo.listed_files().ok()?));
        name.map(|name| repo.file(&name)).transpose()
    }

    /// The `preset.ini` that makes a router of `-hf`. A cached model spares the network.
    pub fn preset(&self, named: &str) -> Result<Option<Source>> {
        if self.env.paths().mapped(named.as_ref()).is_some() {
            return Ok(None);
        }
        let repo = self.llama_repo(id_and_quant(named).0, CacheLayout::Snapshots)?;
        let has_preset = |names: &[String]| names.iter().any(|name| name == PRESET);
        let cached = repo.cached_files();
        let is_router = has_preset(&cached) || (models(&cached).next().is_none() && has_preset(&repo.listed_files()?));
        is_router.then(|| repo.file(PRESET)).transpose()
    }

    pub(super) fn llama_repo(&self, id: &str, layout: CacheLayout) -> Result<Repo> {
        let endpoint = self.env.text("MODEL_ENDPOINT").or_else(|| self.env.text("HF_ENDPOINT"));
        let repo = Repo::new(self.client(endpoint), id, None)?;
        Ok(match layout {
            CacheLayout::Flat => repo,
            CacheLayout::Snapshots => folders::llama_snapshots(&self.env).iter().fold(repo, Repo::also_in),
        })
    }

    /// The file behind `--model-url`: llama.cpp's copy if it has one.
    pub fn gguf_url(&self, url: &str) -> Result<Source> {
        let remote = self.url(url)?;
        let copy = folders::llama_flat(&self.env).and_then(|cache| flat_file(&cache, &remote.file_name()));
        Ok(copy.map_or(remote, Source::File))
    }
}

pub(super) fn id_and_quant(named: &str) -> (&str, Option<&str>) {
    let (id, quant) = named.split_once(':').unwrap_or((named, ""));
    (id, Some(quant).filter(|quant| !["", "latest"].contains(quant)))
}

fn flat_file(cache: &Path, name: &str) -> Option<PathBuf> {
    Some(cache.join(name.replace('/', "_"))).filter(|path| path.is_file())
}

fn manifest(cache: &Path, id: &str, quant: Option<&str>) -> Option<Choice> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Manifest {
        gguf_file: Named,
        mmproj_file: Option<Named>,
    }
    #[derive(Deserialize)]
    struct Named {
        rfilename: String,
    }
    let path = cache.join(format!("manifest={id}={}.json", quant.unwrap_or("latest")).replace('/', "="));
    let manifest: Manifest = serde_json::from_str(&files::read_text(&path, MANIFEST_LIMIT).ok()?).ok()?;
    Some(Choice { model: manifest.gguf_file.rfilename, projector: manifest.mmproj_file.map(|file| file.rfilename) })
}

/// llama.cpp picks from the hub's list, and from its cache when the hub is out of reach. A cached first choice is
/// what it would pick anyway, and spares a launch the network.
fn choose(repo: &Repo, named: &str, quant: Option<&str>, file: Option<&str>) -> Result<Choice> {
    let pick = |names: &[String], quant| {
        let model = file.map_or_else(|| model(names, quant), |file| names.iter().find(|name| *name == file))?;
        Some(Choice { projector: companion(names, model, "mmproj").cloned(), model: model.clone() })
    };
    let without_preset = |names: Vec<String>| {
        ensure!(!names.iter().any(|name| name == PRESET), "{named} has a {PRESET}, which chooses the model");
        Ok(names)
    };
    let cached = without_preset(repo.cached_files())?;
    if let Some(choice) = pick(&cached, quant.or(Some(DEFAULT_QUANTS[0]))) {
        return Ok(choice);
    }
    match repo.listed_files() {
        Ok(listed) => {
            let listed = without_preset(listed)?;
            pick(&listed, quant).with_context(|| missing(named, &listed, file))
        }
        Err(error) => pick(&cached, quant).ok_or(error),
    }
}

fn missing(named: &str, names: &[String], file: Option<&str>) -> String {
    let quants: Vec<&str> = models(names).map(|name| quant_of(name)).collect();
    match file {
        Some(file) => format!("{named}: the repository has no file {file}"),
        None if quants.is_empty() => format!("{named}: the repository has no GGUF model"),
        None => format!("{named}: no such quant; the repository has {}", quants.join(", ")),
    }
}

pub(super) fn models(names: &[String]) -> impl Iterator<Item = &String> {
    names.iter().filter(|name| {
        let file_name = name.rsplit('/').next().unwrap_or_default();
        let is_first = Shard::named(name).is_none_or(|shard| shard.number == 1);
        name.ends_with(".gguf")
            && is_first
            && !COMPANIONS.iter().chain(&HEAD_MARKS).any(|mark| file_name.contains(mark))
    })
}

pub(super) fn model<'a>(names: &'a [String], quant: Option<&str>) -> Option<&'a String> {
    // Only a whole token counts, so that `F16` does not pick a `BF16` file.
    let with = |quant: &str| {
        let quant = quant.to_lowercase();
        models(names).find(|name| {
            let name = format!("/{}", name.to_lowercase());
            let starts = name.match_indices(['-', '.', '/']).map(|(at, _)| &name[at + 1..]);
            starts.filter_map(|rest| rest.strip_prefix(&quant)).any(|after| after.starts_with(['-', '.']))
        })
    };
    match quant {
        Some(quant) => with(quant),
        None => DEFAULT_QUANTS.into_iter().find_map(with).or_else(|| models(names).next()),
    }
}

/// Of the files with this mark, the one in the nearest folder at or above the model's, and then of the nearest precision.
fn companion<'a>(names: &'a [String], model: &str, mark: &str) -> Option<&'a String> {
    let folder = |name: &'a String| Path::new(name).parent().unwrap_or(Path::new(""));
    names
        .iter()
        .filter(|name| name.ends_with(".gguf") && name.contains(mark) && Path::new(model).starts_with(folder(name)))
        .min_by_key(|name| (Reverse(folder(name).components().count()), bits(name).abs_diff(bits(model))))
}

fn quant_of(name: &str) -> &str {
    let stem = gguf_stem(name).unwrap_or(name);
    stem.rsplit(['-', '.', '/']).next().unwrap_or_default()
}

/// 4 for `Q4_K_M`, 16 for `BF16`.
fn bits(name: &str) -> u32 {
    quant_of(name).split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(list: &str) -> Vec<String> {
        list.split(' ').map(String::from).collect()
    }

    #[test]
    fn a_quant_matches_the_end_of_a_name_in_any_case() {
        let names = names(
            "mmproj-Q8_0.gguf m-UD-Q4_K_XL.gguf m.q4_k_m.gguf b/m-Q8_0-00002-of-00002.gguf b/m-Q8_0-00001-of-00002.gguf",
        );
        let picked = |quant| model(&names, quant).map(String::as_str);
        assert_eq!(picked(Some("q4_k_xl")), Some("m-UD-Q4_K_XL.gguf"));
        assert_eq!(picked(Some("Q8_0")), Some("b/m-Q8_0-00001-of-00002.gguf"));
        assert_eq!(picked(Some("Q4_K")), None);
        assert_eq!(picked(None), Some("m.q4_k_m.gguf"));
    }

    #[test]
    fn a_quant_is_a_whole_token() {
        let names = names("m-BF16.gguf m-F16.gguf m-IQ4_NL.gguf Q8_0.gguf m-UD-Q2_K_XL.gguf");
        let picked = ["f16", "BF16", "Q4_NL", "Q8_0", "UD-Q2_K_XL"].map(|quant| model(&names, Some(quant)));
        assert_eq!(picked, [Some(&names[1]), Some(&names[0]), None, Some(&names[3]), Some(&names[4])]);
    }

    #[test]
    fn without_a_default_quant_the_first_model_is_taken() {
        assert_eq!(model(&names("README.md imatrix.gguf m-MXFP4.gguf n-F16.gguf"), None).unwrap(), "m-MXFP4.gguf");
    }

    #[test]
    fn the_nearest_projector_is_taken() {
        let names = names("a/mmproj-F32.gguf mmproj-F16.gguf mmproj-Q8_0.gguf");
        let picked = ["m-Q4_K_M.gguf", "b/m-BF16-00001-of-00002.gguf", "a/m-Q8_0.gguf"]
            .map(|m| companion(&names, m, "mmproj").unwrap());
        assert_eq!(picked, ["mmproj-Q8_0.gguf", "mmproj-F16.gguf", "a/mmproj-F32.gguf"]);
    }
}
