//! Finds and reads the files that a command loads.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::args::Args;
use super::build::Build;
use super::flags::Role;
use super::speculation;
use crate::model::Model;
use crate::model::file_name::HEAD_MARKS;
use crate::model::gguf::Replacement;
use crate::model::hub::{CacheLayout, Hub};
use crate::model::source::Source;
use crate::note::Note;
use crate::os;
use crate::tools::ggml;

/// `Models<Model>` can pass between threads.
pub struct Models<M = Rc<Model>> {
    /// The main model as the user named it.
    pub name: String,
    pub source: Source,
    pub main: M,
    pub projector: Option<M>,
    pub draft: Option<M>,
    pub adapters: Vec<M>,
    pub notes: Vec<Note>,
}

impl Models<Model> {
    pub fn read(args: &Args, build: &Build, hub: Hub) -> Result<Self> {
        if let Some(given) = args.last(Role::Opaque) {
            bail!("`{}` brings in a model or devices that cannot be seen from here", given.name);
        }
        let (hub, layout) = (configured(hub, args), build.cache_layout());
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
        let main = ggml::read_sharded(&source, &shards(args, &hub)?, &replacements(args)?, &mut notes)?;
        ensure!(main.layers > 0, "{source} is a projector or an adapter, not a language model");
        let mut read = |source: &Source| ggml::read_model(source, &[], &mut notes);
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

    pub fn shared(self) -> Models {
        let Self { name, source, main, projector, draft, adapters, notes } = self;
        let (main, projector, draft) = (Rc::new(main), projector.map(Rc::new), draft.map(Rc::new));
        Models { name, source, main, projector, draft, adapters: adapters.into_iter().map(Rc::new).collect(), notes }
    }
}

/// The hub as the command's flags set it up.
pub fn configured(mut hub: Hub, args: &Args) -> Hub {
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
        (Some(repo), ..) => match head(repo, if kinds.is_empty() { &HEAD_MARKS } else { &asked })? {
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
