//! `ollama run MODEL`: what the running server will make of the model.

use std::rc::Rc;

use anyhow::{Context, Result};

use super::address::Address;
use super::api::{Client, Loaded};
use super::name::Name;
use super::remarks::listed;
use super::runner::Runner;
use super::server::Server;
use super::store::Store;
use super::writer::{Audience, OllamaWriter};
use super::{mistakes, process};
use crate::command::CommandLine;
use crate::env::Env;
use crate::machine::Machine;
use crate::note::Note;
use crate::os::Root;
use crate::request::{Loader, Origin};
use crate::size::Size;
use crate::tools::{Host, Resolved};

/// Of the loaded models, how many are looked up. A server could list any number.
const MOST_ASKED: usize = 8;

pub fn resolve(command: &CommandLine, model: &str, host: &Host) -> Result<Resolved> {
    let name = Name::parse(model).with_context(|| format!("`{model}` is not the name of a model"))?;
    if name.is_cloud() {
        return Ok(Resolved::NoModel);
    }
    let address = Address::of(host.env);
    let url = address.local_url().with_context(|| format!("the server at {} is on another machine", address.host))?;
    let client = Client::new(url);
    let loaded = client.loaded()?;
    let same = loaded.iter().find(|loaded| Name::parse(&loaded.name).as_ref() == Some(&name));
    // Another context makes the server load it afresh.
    let is_as_asked = |loaded: &Loaded| host.client_context.is_none_or(|asked| loaded.context() == Some(asked));
    if same.is_some_and(|loaded| loaded.size_vram >= loaded.size && is_as_asked(loaded)) {
        return Ok(Resolved::AlreadyLoaded(name.to_string()));
    }
    host.expect_model()?;
    let mut notes = Vec::new();
    let env = process::server_environment(address.port, host.env).unwrap_or_else(|| {
        notes.push(Note::Info("the server's environment is out of reach, so its defaults are assumed".into()));
        Env::default()
    });
    // The server takes a hundred times as long to describe a model as its file takes to read.
    let store = Store::of(&env).ok();
    let stored = store.as_ref().and_then(|store| store.find(&name));
    let Some(mut installed) = stored.map_or_else(|| client.show(&name), |stored| Ok(Some(stored)))? else {
        return Ok(Resolved::NoModel);
    };
    let release = client.release()?;
    notes.extend(mistakes::warnings(release, &env, host.env));
    let machine = host.machine()?;
    let mut server = Server::new(release, &env, &unloaded(machine, &loaded, &Root::new(host.env)))?;
    // The client's user can change the model's own context, so it is planned like the server's.
    let own_context = host.client_context.or(installed.parameters.take_context());
    if let Some(context) = own_context.or(same.and_then(|loaded| loaded.context())) {
        (server.settings.context, server.context_origin) = (context, Origin::Typed);
    }
    let server = Rc::new(server);
    let runner = Runner::new(installed, &server);
    match same {
        Some(loaded) if !server.gpus.is_empty() && !runner.forced && is_as_asked(loaded) => {
            let (on_cpu, whole) = (Size(loaded.size - loaded.size_vram), Size(loaded.size));
            let state = format!("{name} is loaded, with {on_cpu} of its {whole} on the CPU");
            notes.push(Note::Forecast(format!("{state}; after `ollama stop` it is placed afresh")));
        }
        Some(_) => {}
        None => {
            let blob = |name| store.as_ref().and_then(|store| store.blob(&name)).or_else(|| client.blob(&name));
            let is_twin = |other: &Loaded| Name::parse(&other.name).and_then(blob).as_ref() == Some(&runner.blob);
            notes.extend(eviction(&runner, &Server::new(release, &env, machine)?, &loaded, is_twin));
        }
    }
    let audience = Audience::Client { own_context: own_context.is_some() };
    let writer = OllamaWriter { typed: command.clone(), server, runners: vec![Rc::new(runner)], audience };
    Ok(Resolved::Job(writer.into_job(model.to_owned(), notes)))
}

/// The machine once the server has unloaded its models, as it does before it lets one spill.
/// What `--vram` gives is that already.
fn unloaded(machine: &Machine, loaded: &[Loaded], root: &Root) -> Machine {
    let mut machine = machine.clone();
    if loaded.is_empty() || machine.assumed {
        return machine;
    }
    let mut freed = 0;
    for gpu in &mut machine.gpus {
        let runners = gpu.holders.extract_if(.., |holder| process::is_runner(holder, root));
        let bytes = runners.filter_map(|holder| holder.bytes).sum::<u64>().min(gpu.used());
        (gpu.free, freed) = (gpu.free + bytes, freed + bytes);
    }
    // The driver's figures beat the server's, but it does not always name the holders.
    let mut left = if freed == 0 { loaded.iter().map(Loaded::vram).sum() } else { 0 };
    for gpu in &mut machine.gpus {
        let bytes = left.min(gpu.used());
        (gpu.free, left) = (gpu.free + bytes, left - bytes);
    }
    machine
}

/// `now` is the server with the memory that is free while `loaded` are. A twin has the same file as `runner`, which
/// takes over its place.
fn eviction(runner: &Runner, now: &Server, loaded: &[Loaded], is_twin: impl Fn(&Loaded) -> bool) -> Option<Note> {
    let settings = &runner.server.settings;
    let needed = runner.admitted_at(settings, &runner.place(settings, runner.layers), runner.headroom());
    let all: u64 = loaded.iter().map(Loaded::vram).sum();
    let evicts = |others: &[&Loaded]| {
        let held: u64 = others.iter().map(|other| other.vram()).sum();
        let left = (now.left_beside(0, all) + (all - held)).min(runner.server.left_beside(0, held));
        let is_short = !now.gpus.is_empty() && needed > left;
        !others.is_empty() && (is_short || others.len() >= settings.loaded_models as usize)
    };
    let mut others: Vec<_> = loaded.iter().collect();
    // Finding the twin can cost a question to the server for each model, so it waits until it matters.
    if evicts(&others)
        && let Some(twin) = others.iter().take(MOST_ASKED).position(|other| is_twin(other))
    {
        others.remove(twin);
    }
    let names: Vec<_> = others.iter().map(|other| other.name.clone()).collect();
    let victims = if names.len() > 1 { format!("one or more of {}", listed(&names)) } else { listed(&names) };
    evicts(&others).then(|| Note::Warning(format!("loading {} will evict {victims}", runner.name)))
}
