//! The models of `--models-dir` (`load_from_models_dir` in `common/preset.cpp`).

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const DRAFT_PREFIXES: [&str; 3] = ["mtp-", "dspark-", "dflash-"];

#[derive(Default)]
pub struct LocalModel {
    pub name: String,
    pub file: PathBuf,
    pub projector: Option<PathBuf>,
    pub draft: Option<PathBuf>,
}

/// A file is a model, and so is a subfolder, which may hold its projector and draft too.
pub fn models(folder: &Path, finds_drafts: bool) -> Result<Vec<LocalModel>> {
    let entries = folder.read_dir().with_context(|| folder.display().to_string())?;
    let model = |path: PathBuf| match path.is_dir() {
        true => in_subfolder(&path, finds_drafts),
        false => (kind(&path, finds_drafts)? == FileKind::Model).then(|| LocalModel {
            name: file_name(&path).replace(".gguf", ""),
            file: path,
            ..LocalModel::default()
        }),
    };
    Ok(entries.flatten().map(|entry| entry.path()).filter_map(model).collect())
}

/// Among several of a kind, the order of the directory decides, as it does for the router.
fn in_subfolder(folder: &Path, finds_drafts: bool) -> Option<LocalModel> {
    let files: Vec<_> = folder.read_dir().ok()?.flatten().map(|entry| entry.path()).collect();
    let all = |wanted| files.iter().filter(move |file| kind(file, finds_drafts) == Some(wanted)).cloned();
    let first_shard = all(FileKind::Model).rfind(|file| file_name(file).contains("-00001-of-"));
    Some(LocalModel {
        name: file_name(folder),
        file: first_shard.or_else(|| all(FileKind::Model).next_back())?,
        projector: all(FileKind::Projector).next_back(),
        draft: all(FileKind::Draft).next(),
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FileKind {
    Model,
    Projector,
    Draft,
}

fn kind(path: &Path, finds_drafts: bool) -> Option<FileKind> {
    match file_name(path) {
        name if !name.ends_with(".gguf") || !path.is_file() => None,
        name if name.contains("mmproj") => Some(FileKind::Projector),
        name if finds_drafts && DRAFT_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => Some(FileKind::Draft),
        _ => Some(FileKind::Model),
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
