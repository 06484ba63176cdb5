//! Hugging Face repositories and model URLs: the local caches first, then the network.

mod cached;
mod client;
mod fetched;
mod folders;
mod llama;
mod quants;
mod remote;
mod repo;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, ensure};
pub use cached::quant_tag;
use client::{Client, Deadline};
use fetched::Fetched;
pub use llama::CacheLayout;
pub use quants::Quant;
pub use remote::Remote;
pub use repo::Repo;

use super::source::Source;
use crate::env::Env;
use crate::paths::Located;
use crate::size::KIB;
use crate::{files, secrets};

const ENDPOINT: &str = "https://huggingface.co";
const TOKEN_LIMIT: u64 = 16 * KIB;

#[derive(Clone)]
pub struct Hub {
    pub offline: bool,
    /// Takes the place of the one in the environment.
    pub token: Option<String>,
    env: Env,
    deadline: Arc<Deadline>,
    fetched: Arc<Fetched>,
}

impl Hub {
    /// All requests together get `timeout`.
    pub fn new(env: &Env, timeout: Duration) -> Self {
        let is_on = |value: &str| ["1", "on", "yes", "true"].iter().any(|on| value.eq_ignore_ascii_case(on));
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].iter().any(|name| env.text(name).is_some_and(is_on));
        Self {
            offline,
            token: None,
            env: env.clone(),
            deadline: Arc::new(Deadline::new(timeout)),
            fetched: Arc::default(),
        }
    }

    /// Shares what it fetches with every other such hub, until the process ends. A launch that waits for room then reads
    /// a header once, and a later fault of the network cannot undo its verdict.
    pub fn remembering(self) -> Self {
        static FETCHED: LazyLock<Arc<Fetched>> = LazyLock::new(Arc::default);
        Self { fetched: FETCHED.clone(), ..self }
    }

    /// A repository as Hugging Face's own libraries find it. The default revision is `main`.
    pub fn repo(&self, id: &str, revision: Option<&str>) -> Result<Repo> {
        let repo = Repo::new(self.client(self.env.text("HF_ENDPOINT")), id, revision)?;
        Ok(folders::hub_cache(&self.env).iter().fold(repo, Repo::also_in))
    }

    /// The folders that Hugging Face's libraries and llama.cpp download into.
    pub fn caches(&self) -> Vec<PathBuf> {
        [folders::hub_cache(&self.env), folders::llama_flat(&self.env)].into_iter().flatten().collect()
    }

    /// A file that a command names by its path.
    pub fn file(&self, path: &OsStr) -> Result<Source> {
        match self.env.paths().locate(path)? {
            Located::Path(path) => Ok(Source::File(path)),
            Located::Repository(id, below) => {
                let own_name = path.to_str().and_then(|path| path.rsplit(['/', '\\']).next());
                let file = below.to_str().filter(|name| !name.is_empty()).or(own_name).filter(|_| !id.contains(':'));
                Ok(self.gguf(&id, file, CacheLayout::Snapshots)?.model)
            }
        }
    }

    /// A deployment file is untrusted, so it cannot make us contact any host but the hub.
    pub fn url(&self, url: &str) -> Result<Source> {
        if self.env.paths().mapped(url.as_ref()).is_some() {
            return self.file(url.as_ref());
        }
        let client = self.client(self.env.text("HF_ENDPOINT"));
        let is_on_hub = [ENDPOINT, &client.endpoint].map(client::origin).contains(&client::origin(url));
        ensure!(
            is_on_hub || self.env.paths().is_here(),
            "{} is not on the hub, and no other host is asked; `--map URL=MODEL` says where to read it",
            secrets::url(url)
        );
        Remote::parse(client, url).map(Source::Remote)
    }

    fn client(&self, endpoint: Option<&str>) -> Arc<Client> {
        let endpoint = endpoint.unwrap_or(ENDPOINT).trim().trim_end_matches('/');
        let stored = || files::read_text(&folders::token_file(&self.env)?, TOKEN_LIMIT).ok();
        let in_env = || self.env.text("HF_TOKEN").or_else(|| self.env.text("HUGGING_FACE_HUB_TOKEN")).map(String::from);
        // A deployment's own token is not ours to use, and is mostly a placeholder.
        let token = self.token.clone().filter(|_| self.env.paths().is_here()).or_else(in_env).or_else(stored);
        Arc::new(Client::new(endpoint, token.as_deref(), self.offline, self.deadline.clone(), self.fetched.clone()))
    }
}
