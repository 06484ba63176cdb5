//! From what `lms load` is given to the file that it loads.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::home::Home;
use crate::cache;
use crate::env::Env;
use crate::tools::probe;

/// `lms` may first have to wake its daemon.
const TIMEOUT: Duration = Duration::from_secs(20);
/// Log lines can start with `[` too, so this many such lines are tried as the start of the JSON.
const MAX_PARSE_ATTEMPTS: usize = 8;

/// A model, as `lms ls --json` lists it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedModel {
    #[serde(default)]
    pub model_key: String,
    pub path: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    architecture: Option<String>,
    format: Option<String>,
    indexed_model_identifier: Option<String>,
    /// Set for a model on another machine.
    device_identifier: Option<String>,
    selected_variant: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct VariantGroup {
    model: ListedModel,
    variants: Vec<ListedModel>,
}

/// How the argument picks a model.
#[derive(Clone, Copy, Default)]
pub struct Matching {
    /// It is a model's path.
    pub exact: bool,
    /// Of several matches the best is taken, with no prompt.
    pub takes_best: bool,
    pub local_only: bool,
}

pub struct Library<'a> {
    pub home: &'a Home,
    pub executable: Option<&'a Path>,
    pub env: &'a Env,
}

impl Library<'_> {
    /// An error, unless it is certain which file would be loaded here.
    pub fn find(&self, name: &str, matching: Matching) -> Result<(ListedModel, PathBuf)> {
        if let Some(file) = self.home.file(name).filter(|_| matching.exact) {
            return Ok((ListedModel { model_key: name.into(), path: name.into(), ..ListedModel::default() }, file));
        }
        let entry = choose(self.ask("lms-models", &["ls", "--json"])?, name, matching)?;
        let key = &entry.model_key;
        ensure!(entry.device_identifier.is_none(), "{key} is on another machine");
        if let Some(format) = entry.format.as_ref().filter(|format| *format != "gguf") {
            bail!("{key} is in the format {format}, and only GGUF is estimated");
        }
        let file = match self.file_of(&entry) {
            Some(file) => Some(file),
            None => self.selected_variant(&entry)?.and_then(|variant| self.file_of(&variant)),
        };
        let file = file.with_context(|| format!("the file of {key} is not in LM Studio's models folder"))?;
        Ok((entry, file))
    }

    /// A variant is identified as `owner/model@publisher/repository/file`.
    fn file_of(&self, entry: &ListedModel) -> Option<PathBuf> {
        let identifiers = [Some(&entry.path), entry.indexed_model_identifier.as_ref()].into_iter().flatten();
        let mut paths = identifiers.flat_map(|text| [Some(text.as_str()), text.split_once('@').map(|(_, path)| path)]);
        paths.find_map(|path| self.home.file(path?))
    }

    /// A model from the catalogue is a name for one of its downloaded variants.
    fn selected_variant(&self, entry: &ListedModel) -> Result<Option<ListedModel>> {
        let groups: Vec<VariantGroup> = self.ask("lms-variants", &["ls", "--variants", "--json"])?;
        let is_its =
            |group: &VariantGroup| group.model.model_key == entry.model_key && group.model.device_identifier.is_none();
        let mut variants = groups.into_iter().find(is_its).map(|group| group.variants).unwrap_or_default();
        if variants.len() > 1 {
            variants.retain(|variant| Some(&variant.model_key) == entry.selected_variant.as_ref());
        }
        Ok(variants.pop())
    }

    /// Each answer is kept for as long as the models stay as they are.
    fn ask<T: Serialize + DeserializeOwned>(&self, topic: &str, args: &[&str]) -> Result<Vec<T>> {
        let executable = self.executable.context("it is not installed, and only it knows its models' keys")?;
        cache::remember(self.env, topic, executable, self.home.stamp(), || {
            let answer = probe::output(Command::new(executable).args(args), TIMEOUT)?;
            listed(&answer).with_context(|| format!("`lms {}` listed no models", args.join(" ")))
        })
    }
}

/// The JSON array among whatever else was printed.
pub fn listed<T: DeserializeOwned>(answer: &str) -> Option<Vec<T>> {
    let starts = answer.match_indices('[').map(|(at, _)| at).filter(|&at| at == 0 || answer[..at].ends_with('\n'));
    starts
        .take(MAX_PARSE_ATTEMPTS)
        .find_map(|at| serde_json::Deserializer::from_str(&answer[at..]).into_iter().next()?.ok())
}

fn choose(mut entries: Vec<ListedModel>, name: &str, matching: Matching) -> Result<ListedModel> {
    let is_projector =
        |entry: &ListedModel| entry.architecture.as_ref().is_some_and(|kind| kind.to_lowercase().contains("clip"));
    entries.retain(|entry| {
        let matches = if matching.exact { entry.path == name } else { is_subsequence(name, &entry.model_key) };
        matches && !is_projector(entry) && !(matching.local_only && entry.device_identifier.is_some())
    });
    // The whole key is always the best match.
    let is_whole_key = |entry: &ListedModel| entry.model_key.eq_ignore_ascii_case(name);
    if matching.takes_best && entries.iter().any(is_whole_key) {
        entries.retain(is_whole_key);
    }
    ensure!(entries.len() < 2, "`{name}` matches {} models; with `--yes`, a whole key picks one", entries.len());
    entries.pop().with_context(|| format!("`{name}` matches no model"))
}

/// `lms` matches any key that holds the letters in order.
fn is_subsequence(letters: &str, key: &str) -> bool {
    let mut rest = key.chars().flat_map(char::to_lowercase);
    letters.chars().flat_map(char::to_lowercase).all(|letter| rest.any(|own| own == letter))
}
