//! The three questions that we ask a running server. None of them loads or changes anything.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use ureq::http::{Response, StatusCode};

use super::blobs::{Blobs, Shards};
use super::listing::{self, Keys, ListedTensor};
use super::name::Name;
use super::release::Release;
use super::store::{ADAPTER_LIMIT, Installed, Parameters, Parts};
use crate::http;
use crate::model::Model;
use crate::request::MAX_CONTEXT;
use crate::size::{MIB, TIB};

/// A server that is busy loading can take a second to describe a model.
const DEADLINE: Duration = Duration::from_secs(3);
/// The description of the largest model has under 1 MiB.
const ANSWER_LIMIT: u64 = 4 * MIB;

pub struct Client {
    agent: ureq::Agent,
    url: String,
}

/// A model in memory.
#[derive(Debug, Deserialize)]
pub struct Loaded {
    pub name: String,
    #[serde(default)]
    pub size: u64,
    #[serde(default)]
    pub size_vram: u64,
    context_length: Option<u64>,
}

impl Loaded {
    pub fn vram(&self) -> u64 {
        self.size_vram.min(16 * TIB)
    }

    pub fn context(&self) -> Option<u64> {
        self.context_length.filter(|tokens| (1..=MAX_CONTEXT).contains(tokens))
    }
}

/// The answer of `/api/show`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Description {
    modelfile: String,
    parameters: String,
    remote_host: String,
    model_info: Option<Keys>,
    projector_info: Option<Keys>,
    tensors: Option<Vec<ListedTensor>>,
}

impl Client {
    pub fn new(url: String) -> Self {
        Self { agent: http::direct_agent(DEADLINE), url }
    }

    pub fn release(&self) -> Result<Release> {
        #[derive(Deserialize)]
        struct Answer {
            version: String,
        }
        self.get("version").map(|Answer { version }| Release::parse(&version))
    }

    pub fn loaded(&self) -> Result<Vec<Loaded>> {
        #[derive(Deserialize)]
        struct Answer {
            models: Option<Vec<Loaded>>,
        }
        self.get("ps").map(|Answer { models }| models.unwrap_or_default())
    }

    /// `None` for a model that runs in the cloud.
    pub fn show(&self, name: &Name) -> Result<Option<Installed>> {
        self.describe(name)?.installed(name).with_context(|| name.to_string())
    }

    /// The path of a model's file, as the server sees it.
    pub fn blob(&self, name: &Name) -> Option<PathBuf> {
        Some(self.describe(name).ok()?.files()?.first_file())
    }

    fn describe(&self, name: &Name) -> Result<Description> {
        let url = format!("{}/api/show", self.url);
        let request = self.agent.post(&url).content_type("application/json");
        let sent = request.send(json!({ "model": name.to_string() }).to_string());
        let is_missing = sent.as_ref().is_ok_and(|response| response.status() == StatusCode::NOT_FOUND);
        ensure!(!is_missing, "{name} is not installed yet");
        answer(&url, sent)
    }

    fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        let url = format!("{}/api/{route}", self.url);
        match self.agent.get(&url).call() {
            Err(ureq::Error::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                bail!("no Ollama server at {}", self.url)
            }
            sent => answer(&url, sent),
        }
    }
}

fn answer<T: DeserializeOwned>(url: &str, sent: Result<Response<ureq::Body>, ureq::Error>) -> Result<T> {
    let mut response = sent.with_context(|| format!("no answer from {url}"))?;
    ensure!(response.status().is_success(), "{url} answers {}", response.status());
    let body = response.body_mut().with_config().limit(ANSWER_LIMIT).read_to_vec().with_context(|| url.to_owned())?;
    serde_json::from_slice(&body).with_context(|| format!("{url} does not answer as Ollama does"))
}

impl Description {
    /// The files are the better source, but those of a service or a container may be out of reach.
    fn installed(&self, name: &Name) -> Result<Option<Installed>> {
        if !self.remote_host.is_empty() {
            return Ok(None);
        }
        let files = self.files();
        let parts = match files.as_ref().map(|files| files.described(&Blobs::read(files.paths()))) {
            Some(Ok(parts)) => parts,
            Some(Err(error)) if self.tensors.is_none() => return Err(error),
            _ => self.listed()?,
        };
        let blob = files.map(|files| files.first_file()).unwrap_or_default();
        Ok(Some(Installed {
            name: name.clone(),
            aliases: Vec::new(),
            blob,
            parts,
            parameters: Parameters::from_lines(&self.parameters),
        }))
    }

    /// The Modelfile names the model's file, then any projector's, before any text of its author's.
    fn files(&self) -> Option<Parts<Shards>> {
        let head = || self.modelfile.lines().take_while(|line| !line.starts_with("TEMPLATE "));
        let named = |word| head().filter_map(move |line| line.strip_prefix(word)).map(|path| vec![PathBuf::from(path)]);
        let mut sources = named("FROM ").filter(|files| files[0].is_absolute());
        Some(Parts {
            model: sources.next()?,
            projector: sources.next(),
            adapters: named("ADAPTER ").take(ADAPTER_LIMIT).collect(),
            draft: named("DRAFT ").next(),
        })
    }

    /// The model as the answer alone describes it.
    pub fn listed(&self) -> Result<Parts<Rc<Model>>> {
        let (keys, tensors) = self.model_info.as_ref().zip(self.tensors.as_ref()).context("not a GGUF model")?;
        let model = listing::model(keys, tensors)?;
        ensure!(model.layers > 0, "not a language model");
        let projector = self.projector_info.as_ref().map(listing::projector).transpose()?;
        Ok(Parts { model: Rc::new(model), projector: projector.map(Rc::new), adapters: Vec::new(), draft: None })
    }
}
