//! One revision of a Hugging Face repository: `models--ORG--NAME/snapshots/COMMIT/` in a cache, and the hub for the rest.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::utf8_percent_encode;
use serde::Deserialize;
use ureq::http::header::LINK;

use super::client::{Answer, Client};
use super::remote::{Remote, SEGMENT};
use crate::files;
use crate::model::source::Source;
use crate::secrets;
use crate::size::{KIB, MIB};

const WEIGHTS: [&str; 5] = [".safetensors", ".bin", ".gguf", ".pt", ".pth"];
const MAX_ID_LENGTH: usize = 256;
const MAX_DEPTH: usize = 8;
/// The hub lists 1000 files to a page.
const MAX_PAGES: usize = 20;
const PAGE_LIMIT: u64 = 4 * MIB;

#[derive(Clone, Debug)]
pub struct Repo {
    client: Arc<Client>,
    id: String,
    revision: String,
    snapshots: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
}

impl Repo {
    pub(super) fn new(client: Arc<Client>, id: &str, revision: Option<&str>) -> Result<Self> {
        let revision = revision.unwrap_or("main");
        ensure!(is_id(id), "{id}: not a Hugging Face repository, which is named as ORG/NAME");
        ensure!(stays_inside(revision), "{id}: `{revision}` is not a revision");
        Ok(Self { client, id: id.into(), revision: revision.into(), snapshots: Vec::new() })
    }

    /// Also looks in this cache, after those it has.
    pub fn also_in(mut self, cache: impl AsRef<Path>) -> Self {
        let folder = cache.as_ref().join(format!("models--{}", self.id.replace('/', "--")));
        let named = files::read_text(&folder.join("refs").join(&self.revision), KIB);
        let commit = named.as_deref().map_or(self.revision.as_str(), str::trim);
        let snapshot = folder.join("snapshots").join(commit);
        if stays_inside(commit) && snapshot.is_dir() {
            self.snapshots.push(snapshot);
        }
        self
    }

    /// The cached file, or else the hub's. `name` is its path in the repository.
    pub fn file(&self, name: &str) -> Result<Source> {
        let source = self.locate(name);
        let reachable = source.path().is_some() || !self.client.offline;
        ensure!(reachable, "{}: {name} is not downloaded, and offline mode is on", self.id);
        Ok(source)
    }

    pub(crate) fn locate(&self, name: &str) -> Source {
        let mut in_caches = self.snapshots.iter().filter(|_| stays_inside(name)).map(|snapshot| snapshot.join(name));
        let place = in_caches.find(|path| path.exists()).map(Source::File).unwrap_or_else(|| {
            let folder = format!("{}/{}/resolve/{}", self.client.endpoint, self.id, self.escaped_revision());
            Source::Remote(Remote::under(self.client.clone(), &folder, name))
        });
        Source::InRepo { repo: self.clone(), name: name.into(), place: Box::new(place) }
    }

    /// The cached files if there are weights among them, which spares a launch the network; otherwise the hub's.
    pub fn files(&self) -> Result<Vec<String>> {
        let cached = self.cached_files();
        let has_weights = cached.iter().any(|name| WEIGHTS.iter().any(|ending| name.ends_with(ending)));
        if has_weights || (self.client.offline && !cached.is_empty()) { Ok(cached) } else { self.listed_files() }
    }

    pub(super) fn cached_files(&self) -> Vec<String> {
        let mut names = BTreeSet::new();
        self.snapshots.iter().for_each(|snapshot| walk(snapshot, "", &mut names));
        names.into_iter().collect()
    }

    pub(super) fn listed_files(&self) -> Result<Vec<String>> {
        Ok(self.listed_sizes()?.into_iter().map(|(name, _)| name).collect())
    }

    /// Each file on the hub, with its size, or 0 where the listing gives none.
    pub fn listed_sizes(&self) -> Result<Vec<(String, u64)>> {
        ensure!(!self.client.offline, "{}: not downloaded, and offline mode is on", self.id);
        let endpoint = &self.client.endpoint;
        let url = format!("{endpoint}/api/models/{}/tree/{}?recursive=true", self.id, self.escaped_revision());
        self.client.fetched.listings.get_or_fetch(&url, || self.list_pages(url.clone()))
    }

    fn list_pages(&self, mut url: String) -> Result<Vec<(String, u64)>> {
        let endpoint = &self.client.endpoint;
        let mut names = Vec::new();
        for _ in 0..MAX_PAGES {
            let next =
                self.list_page(&url, &mut names).with_context(|| format!("{}/{}", secrets::url(endpoint), self.id))?;
            match next {
                Some(next) => url = next,
                None => return Ok(names),
            }
        }
        bail!("{}: its list of files is longer than the limit of {MAX_PAGES} pages", self.id)
    }

    /// Returns the next page's URL.
    fn list_page(&self, url: &str, names: &mut Vec<(String, u64)>) -> Result<Option<String>> {
        let answer = self.client.accept(self.client.get(url, None)?)?;
        let next = next_page(&answer).map(|link| answer.resolve(link)).transpose()?;
        let mut page = Vec::new();
        let mut body = answer.response.into_body().into_reader().take(PAGE_LIMIT);
        body.read_to_end(&mut page).map_err(|error| self.client.explain(error))?;
        let entries: Vec<Entry> = serde_json::from_slice(&page).context("the answer is not a list of files")?;
        names.extend(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| (entry.path, entry.size)));
        Ok(next)
    }

    fn escaped_revision(&self) -> impl std::fmt::Display {
        utf8_percent_encode(&self.revision, SEGMENT)
    }
}

fn next_page(answer: &Answer) -> Option<&str> {
    let (before, _) = answer.header(LINK)?.split_once(r#">; rel="next""#)?;
    Some(before.rsplit_once('<')?.1)
}

/// The oldest repositories have no `ORG/`.
fn is_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c| c != '.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    id.len() <= MAX_ID_LENGTH && id.splitn(2, '/').all(is_name)
}

fn stays_inside(relative: &str) -> bool {
    !relative.is_empty() && Path::new(relative).components().all(|part| matches!(part, Component::Normal(_)))
}

/// A link to a blob that is gone does not count.
fn walk(folder: &Path, prefix: &str, names: &mut BTreeSet<String>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.path().is_file() {
            names.insert(name);
        } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) && name.matches('/').count() < MAX_DEPTH {
            walk(&entry.path(), &format!("{name}/"), names);
        }
    }
}
