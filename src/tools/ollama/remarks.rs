//! What the user is told about the models that a plan does not cover.

use std::collections::BTreeMap;

use super::headroom;
use super::name::Name;
use super::runner::Runner;
use super::selection::Selection;
use super::server::Server;
use super::variables::{CACHE, FIT, FLASH};
use crate::note::Note;
use crate::plan::{self, Keep, Knob, Plan};
use crate::request::{Flash, Settings};
use crate::size::Size;

/// A longer list ends in a count.
const MOST_NAMES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Fails,
    Spills,
    /// It is on the GPU, or in RAM where there is none, but not with the margin.
    Tight,
}

/// What becomes of each model under `applied`, or under the settings as they are.
pub fn outlook(selection: &Selection, applied: Option<&Plan>) -> Vec<Note> {
    let Selection { server, staying, left_out, .. } = selection;
    let settings = applied.map_or(&server.settings, |plan| &plan.settings);
    let headroom = applied.and_then(|_| headroom::needed(selection, settings));
    let mut fates: BTreeMap<Fate, Vec<String>> = BTreeMap::new();
    for runner in left_out.iter().chain(staying.iter().filter(|runner| applied.is_none() || !runner.keeps_margin)) {
        let (fate, detail) = fate(runner, settings, headroom.unwrap_or(runner.headroom()));
        if fate != Fate::Tight || !runner.keeps_margin || selection.overflow(runner, settings) > 0 {
            fates.entry(fate).or_default().extend(runner.names().map(|name| described(name, runner, detail.clone())));
        }
    }
    let warning = |(fate, names): (Fate, Vec<String>)| {
        let outcome = match fate {
            Fate::Fails => "may run out of memory",
            Fate::Spills => "will spill to the CPU",
            Fate::Tight => "will fit, but with less than the margin free",
        };
        let note = if applied.is_some() { Note::Warning } else { Note::Forecast };
        note(format!("{} {outcome}", listed(&names)))
    };
    let mut notes: Vec<_> = fates.into_iter().map(warning).collect();
    notes.extend(applied.map(|plan| choice(selection, plan)).unwrap_or_default());
    if applied.is_some_and(|plan| plan.changes.contains(&Knob::Headroom)) {
        notes.push(Note::Info(
            "without more headroom, Ollama would put layers in VRAM that is reserved or needed".into(),
        ));
    }
    let can_flash = || staying.iter().chain(left_out).filter(|runner| runner.supports_flash());
    match settings.flash {
        Flash::Off if !settings.cache.key.is_quantised() && can_flash().next().is_some() => {
            notes
                .push(Note::Hint(format!("{FLASH} turns flash attention off; with it, and an 8-bit cache, more fits")));
        }
        Flash::Auto => {
            let unmoved = can_flash().filter(|runner| runner.applied(settings).cache != settings.cache);
            let names = listed(&unmoved.map(|runner| runner.name.to_string()).collect::<Vec<_>>());
            let warning = || Note::Warning(format!("without {FLASH}=1, {CACHE} does nothing for {names}"));
            notes.extend((!names.is_empty()).then(warning));
        }
        _ => {}
    }
    notes
}

/// What it costs to plan for several models, and how to choose among them.
fn choice(Selection { staying, .. }: &Selection, plan: &Plan) -> Vec<Note> {
    let mut notes = Vec::new();
    if plan.changes.contains(&Knob::LoadedModels) {
        notes.push(Note::Info("Ollama would load a second model into less room than it needs".into()));
    }
    if let [limit, _, ..] = &staying[..]
        && plan.changes.contains(&Knob::Context)
    {
        let name = &limit.name;
        notes.push(Note::Hint(format!(
            "{name} limits the context; `--model NAME` plans for only the models that you use"
        )));
    }
    notes
}

fn fate(runner: &Runner, settings: &Settings, headroom: u64) -> (Fate, Option<String>) {
    let Server { gpus, ram, fitter_off, .. } = &*runner.server;
    let layers = runner.placed_layers(settings, headroom);
    let placement = runner.place(settings, layers);
    let overlooks = (0..gpus.len()).any(|gpu| runner.overlooked(&placement, gpu) > headroom);
    if let Some(ram) = ram.filter(|ram| placement.usage.ram.resident > ram.available) {
        (
            Fate::Fails,
            Some(format!("{} in RAM, of {} available", Size(placement.usage.ram.resident), Size(ram.available))),
        )
    } else if (runner.forced || overlooks) && !placement.fits(gpus, 0) {
        let cause = if *fitter_off { format!("{FIT} is off") } else { "its Modelfile sets num_gpu".into() };
        (Fate::Fails, runner.forced.then_some(cause))
    } else if layers < runner.layers {
        (Fate::Spills, Some(format!("about {layers} of {} layers on the GPU", runner.layers)))
    } else {
        (Fate::Tight, None)
    }
}

fn described(name: &Name, runner: &Runner, detail: Option<String>) -> String {
    let own_context = runner.context.map(|tokens| format!("its Modelfile sets num_ctx {tokens}"));
    match detail.into_iter().chain(own_context).collect::<Vec<_>>().join("; ") {
        details if details.is_empty() => name.to_string(),
        details => format!("{name} ({details})"),
    }
}

pub fn listed(names: &[String]) -> String {
    match names {
        _ if names.len() > MOST_NAMES => {
            format!("{} and {} more", names[..MOST_NAMES].join(", "), names.len() - MOST_NAMES)
        }
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// How a client's user can make the changes that it cannot.
pub fn remedies(selection: &Selection, spellings: &[(Knob, String)]) -> Vec<Note> {
    let mut hints = Vec::new();
    if spellings.iter().any(|(_, spelling)| spelling.contains('=')) {
        hints.push("the server reads these variables at its start; `vramguard ollama serve` sets them".to_owned());
    }
    let mut context_alone = selection.policy.clone();
    context_alone.keep.extend([Keep::Split, Keep::Flash, Keep::Kv, Keep::Slots]);
    if let Ok(plan) = plan::plan(&selection.request(), &context_alone)
        && plan.changes == [Knob::Context]
    {
        hints.push(format!(
            "with no restart, `/set parameter num_ctx {}` in the chat makes it fit",
            plan.settings.context
        ));
    }
    hints.into_iter().map(Note::Hint).collect()
}
