//! Finds and reads the files that a command loads.

use std::rc::Rc;

use anyhow::{Context, Result, bail};

use super::args::Args;
use super::build::Build;
use super::flags::Role;
use super::speculation;
use crate::model::Model;
use crate::model::gguf::Replacement;
use crate::model::hub::{CacheLayout, Hub};
use crate::model::source::Source;
use crate::note::Note;
use crate::os;
use crate::tools::{Host, ggml};

pub struct Models {
    /// The main model as the user named it.
    pub name: String,
    pub source: Source,
    pub main: Rc<Model>,
    pub projector: Option<Rc<Model>>,
    pub draft: Option<Rc<Model>>,
    pub adapters: Vec<Rc<Model>>,
    pub notes: Vec<Note>,
}

impl Models {
    pub fn read(args: &Args, build: &Build, host: &Host) -> Result<Self> {
        let (hub, layout) = (hub(args, host), build.cache_layout());
        let (source, repo_projector) = match args.text(Role::Repo) {
            Some(repo) => {
                hub.gguf(repo, args.text(Role::RepoFile), layout).map(|found| (found.model, found.projector))?
            }
            None => match file_or_url(args, &hub, Role::Model, Role::ModelUrl)? {
                Some(source) => (source, None),
                None => bail!("no model is named"),
            },
        };
        let projector = match args.is_on(Role::ProjectorAuto) {
            Some(false) => None,
            _ => file_or_url(args, &hub, Role::Projector, Role::ProjectorUrl)?.or(repo_projector),
        };
        let draft = draft(args, build, &hub, layout)?;

        let mut notes = Vec::new();
        let main = Rc::new(ggml::read_sharded(&source, &shards(args, &hub)?, &replacements(args)?, &mut notes)?);
        let mut read = |source: &Source| ggml::read_model(source, &[], &mut notes).map(Rc::new);
        Ok(Self {
            main,
            projector: projector.as_ref().map(&mut read).transpose()?,
            draft: draft.as_ref().map(&mut read).transpose()?,
            adapters: adapters(args, build, &hub)?.iter().map(read).collect::<Result<_>>()?,
            name: args.text(Role::Repo).map_or_else(|| source.to_string(), String::from),
            source,
            notes,
        })
    }
}

pub fn hub(args: &Args, host: &Host) -> Hub {
    let mut hub = host.hub();
    hub.offline |= args.is_on(Role::Offline) == Some(true);
    hub.token = args.text(Role::RepoToken).map(String::from).or(hub.token);
    hub
}

/// `-md` names a file. Otherwise a repository's draft head comes before a whole model.
fn draft(args: &Args, build: &Build, hub: &Hub, layout: CacheLayout) -> Result<Option<Source>> {
    let kinds = speculation::kinds(args);
    let head = |repo, marks: &[&str]| match build.engine().finds_draft_heads && !marks.is_empty() {
        true => hub.draft_head(repo, marks),
        false => Ok(None),
    };
    let asked = speculation::head_marks(&kinds);
    match (args.text(Role::DraftRepo), args.text(Role::Draft), args.text(Role::Repo)) {
        (Some(repo), Some(name), _) if build.engine().finds_draft_heads => {
            Ok(Some(hub.gguf(repo, Some(name), layout)?.model))
        }
        (Some(repo), ..) => match head(repo, if kinds.is_empty() { &speculation::HEAD_MARKS } else { &asked })? {
            None => Ok(Some(hub.gguf(repo, None, layout)?.model)),
            found => Ok(found),
        },
        (None, None, Some(repo)) => head(repo, &asked),
        (None, ..) => args.value(Role::Draft).map(|path| hub.file(path)).transpose(),
    }
}

fn shards(args: &Args, hub: &Hub) -> Result<Vec<Source>> {
    let paths = args.all(Role::Shard).flat_map(|given| given.value.as_encoded_bytes().split(|&byte| byte == b','));
    paths.filter(|path| !path.is_empty()).map(|path| hub.file(os::word(path))).collect()
}

/// With both, the URL is downloaded to the path.
fn file_or_url(args: &Args, hub: &Hub, path: Role, url: Role) -> Result<Option<Source>> {
    let named = args.value(path).map(|path| hub.file(path)).transpose();
    let is_on_disk = matches!(&named, Ok(Some(source)) if source.path().is_some_and(|path| path.exists()));
    match args.text(url) {
        Some(url) if !is_on_disk => hub.gguf_url(url).map(Some),
        _ => named,
    }
}

/// Builds that take `FILE:SCALE` as one value also take lists.
fn adapters(args: &Args, build: &Build, hub: &Hub) -> Result<Vec<Source>> {
    let takes_lists = build.with_role(Role::LoraScaled).is_some_and(|flag| flag.values == 1);
    let mut sources = Vec::new();
    for given in args.all(Role::Lora).chain(args.all(Role::LoraScaled)) {
        for item in given.value.as_encoded_bytes().split(|&byte| takes_lists && byte == b',') {
            let scale = item.iter().rposition(|&byte| takes_lists && given.role == Role::LoraScaled && byte == b':');
            sources.push(hub.file(os::word(&item[..scale.unwrap_or(item.len())]))?);
        }
    }
    Ok(sources)
}

fn replacements(args: &Args) -> Result<Vec<(String, Replacement)>> {
    let mut all = Vec::new();
    for given in args.all(Role::Metadata) {
        all.extend(ggml::replacements(given.text()?).with_context(|| format!("{given} is not KEY=TYPE:VALUE"))?);
    }
    Ok(all)
}
