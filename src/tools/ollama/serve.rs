//! `ollama serve`: one environment for every model in the store.

use std::rc::Rc;

use anyhow::{Context, Result};

use super::name::Name;
use super::release::Release;
use super::remarks::listed;
use super::runner::Runner;
use super::selection::Selection;
use super::server::Server;
use super::store::{Entry, Store};
use super::writer::{self, Audience};
use crate::command::CommandLine;
use crate::note::Note;
use crate::tools::{Host, Job};

pub fn read(command: &CommandLine, host: &Host) -> Result<Option<Job>> {
    let store = Store::of(host.env)?;
    let entries = chosen(&store, &host.options.models)?;
    let (mut installed, mut errors, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for (entry, result) in entries.iter().zip(store.read(&entries)) {
        match result {
            Ok(Some(model)) => installed.push(model),
            Ok(None) if entry.name.is_cloud() => {}
            Ok(None) => others.push(entry.name.to_string()),
            Err(error) => errors.push((&entry.name, error)),
        }
    }
    let model = match &installed[..] {
        [] => return errors.into_iter().next().map_or(Ok(None), |(_, error)| Err(error)),
        [only] => only.name.to_string(),
        all => format!("{} models", all.len()),
    };
    let mut notes = Vec::new();
    if let Some((_, first)) = errors.first() {
        let names: Vec<_> = errors.iter().map(|(name, _)| name.to_string()).collect();
        notes.push(Note::Warning(format!("cannot plan for {}: {first:#}", listed(&names))));
    }
    if !others.is_empty() {
        notes.push(Note::Info(format!("not planned for, having no GGUF file: {}", listed(&others))));
    }
    let server = Rc::new(Server::new(Release::installed(host)?, host.env, host.machine()?)?);
    let runners = installed.into_iter().map(|model| Runner::new(model, &server)).collect();
    let selection = Selection::new(server, runners, &host.options.policy);
    Ok(Some(writer::job(command, selection, Audience::Server, model, notes)))
}

/// The entries that `--model` names, or else all.
fn chosen(store: &Store, wanted: &[String]) -> Result<Vec<Entry>> {
    let mut entries = store.entries()?;
    let find = |text: &String| {
        let name = Name::parse(text).filter(|name| entries.iter().any(|entry| entry.name == *name));
        name.with_context(|| format!("{}: no model is called `{text}`", store.root.display()))
    };
    let names = wanted.iter().map(find).collect::<Result<Vec<_>>>()?;
    entries.retain(|entry| names.is_empty() || names.contains(&entry.name));
    Ok(entries)
}
