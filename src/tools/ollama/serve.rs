//! `ollama serve`: one environment for every model in the store.

use std::rc::Rc;

use anyhow::{Result, anyhow, bail};

use super::mistakes;
use super::name::Name;
use super::release::Release;
use super::remarks::listed;
use super::runner::Runner;
use super::server::Server;
use super::store::{Contents, Entry, Store};
use super::variables::CONTEXT;
use super::writer::{Audience, OllamaWriter};
use crate::command::CommandLine;
use crate::note::Note;
use crate::tools::{Host, Resolved};

pub fn resolve(command: &CommandLine, host: &Host) -> Result<Resolved> {
    host.expect_model()?;
    let store = Store::of(host.env)?;
    let Contents { installed, without_gguf, unreadable: errors } = store.read(&chosen(&store, host.models)?);
    let others: Vec<_> = without_gguf.iter().filter(|name| !name.is_cloud()).map(Name::to_string).collect();
    let model = match &installed[..] {
        [] => {
            let kind = if without_gguf.is_empty() { "models" } else { "GGUF models" };
            let nothing = || anyhow!("there are no {kind} in {} to plan for", store.root.display());
            return Err(errors.into_iter().next().map_or_else(nothing, |(_, error)| error));
        }
        [only] if only.aliases.is_empty() => only.name.to_string(),
        all => format!("{} models", all.iter().map(|model| 1 + model.aliases.len()).sum::<usize>()),
    };
    let told = Release::installed(host);
    let release = match (&told, host.version) {
        (Ok(release), _) => *release,
        (Err(_), stated) => stated.map_or(Ok(Release::NEWEST), Release::stated)?,
    };
    let mut notes = mistakes::warnings(release, host.env, host.env);
    notes.extend(told.err().map(|cause| host.assuming(cause, format!("Ollama {release}"))));
    let ignored = format!("`--num-ctx` counts only for `ollama run`; the server's context is {CONTEXT}");
    notes.extend(host.client_context.map(|_| Note::Info(ignored)));
    if let Some((_, first)) = errors.first() {
        let names: Vec<_> = errors.iter().map(|(name, _)| name.to_string()).collect();
        notes.push(Note::Warning(format!("cannot plan for {}: {first:#}", listed(&names))));
    }
    if !others.is_empty() {
        notes.push(Note::Info(format!("not planned for, having no GGUF file: {}", listed(&others))));
    }
    let server = Rc::new(Server::new(release, host.env, host.machine()?)?);
    let runners = installed.into_iter().map(|model| Rc::new(Runner::new(model, &server))).collect();
    let writer = OllamaWriter { typed: command.clone(), server, runners, audience: Audience::Server };
    Ok(Resolved::Job(writer.into_job(model, notes)))
}

/// The entries that `--model` names, or else all.
fn chosen(store: &Store, wanted: &[String]) -> Result<Vec<Entry>> {
    let mut entries = store.entries()?;
    let find = |text: &String| {
        let (name, installed) = (Name::parse(text), || entries.iter().map(|entry| &entry.name));
        if let Some(found) = installed().find(|other| Some(*other) == name.as_ref()) {
            return Ok(found.clone());
        }
        let tags = installed().filter(|other| name.as_ref().is_some_and(|name| name.is_same_model(other)));
        let tags = listed(&tags.map(Name::to_string).collect::<Vec<_>>());
        let suggestion = if tags.is_empty() { tags } else { format!("; with its tag, it is installed as {tags}") };
        bail!("{}: no model is called `{text}`{suggestion}", store.root.display())
    };
    let names = wanted.iter().map(find).collect::<Result<Vec<_>>>()?;
    entries.retain(|entry| names.is_empty() || names.contains(&entry.name));
    Ok(entries)
}
