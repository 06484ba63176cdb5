//! LM Studio's folders, and the load settings that the app has saved there.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::env::Env;
use crate::size::KIB;
use crate::{cache, files};

const FILE_LIMIT: u64 = 512 * KIB;

pub struct Home {
    root: PathBuf,
    pub models: PathBuf,
    /// For a model that has none saved. `u64::MAX`: its trained length.
    pub default_context: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AppSettings {
    downloads_folder: Option<PathBuf>,
    default_context_length: Value,
}

/// One model's load settings, as saved in the app.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Saved {
    load: Fields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    fields: Vec<Field>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Field {
    key: String,
    value: Value,
}

impl Home {
    pub fn find(env: &Env) -> Result<Self> {
        let user = env.home().context("HOME is not set, so LM Studio's folder cannot be found")?;
        let pointer = user.join(".lmstudio-home-pointer");
        let root = match pointer.exists() {
            true => files::read_text(&pointer, FILE_LIMIT)?.trim().into(),
            false => Some(user.join(".cache/lm-studio")).filter(|old| old.exists()).unwrap_or(user.join(".lmstudio")),
        };
        let settings: AppSettings = read_json(&root.join("settings.json"))?;
        let context = settings.default_context_length;
        Ok(Self {
            models: settings.downloads_folder.filter(|path| path.is_absolute()).unwrap_or(root.join("models")),
            default_context: if context["type"] == "max" { Some(u64::MAX) } else { context["value"].as_u64() },
            root,
        })
    }

    /// The file at `publisher/repository/name` in the models folder. The app does not keep the case of names.
    pub fn file(&self, relative: &str) -> Option<PathBuf> {
        let step = |folder: PathBuf, part| {
            let Component::Normal(name) = part else { return None };
            let alike =
                || children(&folder).find(|path| path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name)));
            Some(folder.join(name)).filter(|path| path.exists()).or_else(alike)
        };
        Path::new(relative).components().try_fold(self.models.clone(), step).filter(|path| path.is_file())
    }

    pub fn saved(&self, identifier: &str) -> Result<Saved> {
        read_json(&self.root.join(format!(".internal/user-concrete-model-default-config/{identifier}.json")))
    }

    /// Changes when a model comes or goes, or the app rewrites its index of them.
    pub fn stamp(&self) -> u64 {
        let publishers =
            [self.models.clone(), self.root.join("hub/models")].map(|top| children(&top).collect::<Vec<_>>());
        let repositories = publishers.iter().flatten().flat_map(|publisher| children(publisher));
        cache::stamp(repositories.chain([self.root.join(".internal/model-index-cache.json")]))
    }
}

impl Saved {
    /// By its key after `llm.load.`. A setting with a tick box counts only when ticked.
    pub fn get(&self, key: &str) -> &Value {
        let field = self.load.fields.iter().rfind(|field| field.key.strip_prefix("llm.load.") == Some(key));
        match field.map(|field| &field.value) {
            Some(value) if value["checked"] == true => &value["value"],
            Some(value) if !value.is_object() => value,
            _ => &Value::Null,
        }
    }
}

/// The app loads a projector that lies beside the model.
pub fn projector_beside(model: &Path) -> Option<PathBuf> {
    let is_projector = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.contains("mmproj") && name.ends_with(".gguf") && path != model
    };
    children(model.parent()?).filter(is_projector).max_by_key(|path| path.metadata().map_or(0, |file| file.len()))
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A missing file holds the defaults.
fn read_json<T: Default + for<'a> Deserialize<'a>>(path: &Path) -> Result<T> {
    if !path.exists() {
        return Ok(T::default());
    }
    serde_json::from_str(&files::read_text(path, FILE_LIMIT)?).with_context(|| path.display().to_string())
}
