//! What the user is told about the models that a plan does not cover.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::headroom;
use super::runner::Runner;
use super::selection::Selection;
use crate::note::Note;
use crate::plan::{Knob, Margin, Plan, Policy};
use crate::request::Settings;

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
    let Selection { server, policy, staying, left_out, .. } = selection;
    let settings = applied.map_or(&server.settings, |plan| &plan.settings);
    let headroom = applied.and_then(|_| headroom::needed(selection, settings));
    let mut fates: BTreeMap<Fate, Vec<String>> = BTreeMap::new();
    for runner in left_out.iter().chain(staying.iter().filter(|_| applied.is_none())) {
        let (fate, detail) = fate(selection, runner, settings, headroom.unwrap_or(runner.headroom()));
        if fate != Fate::Tight || applied.is_some() {
            fates.entry(fate).or_default().push(described(runner, detail));
        }
    }
    let warning = |(fate, names): (Fate, Vec<String>)| {
        let outcome = match fate {
            Fate::Fails => "may run out of memory",
            Fate::Spills => "will run partly on the CPU",
            Fate::Tight => "will leave less than the margin free",
        };
        Note::Warning(format!("{} {outcome}", listed(&names)))
    };
    let mut notes: Vec<_> = fates.into_iter().map(warning).collect();
    if let [limit, _, ..] | [limit] = &staying[..]
        && applied.is_some()
        && staying.len() + left_out.len() > 1
    {
        let (kept, all) = (staying.len(), staying.len() + left_out.len());
        notes.push(Note::Info(format!("planned for {kept} of {all} models; {} sets the limit", limit.name)));
        let exact = Policy { margin: Margin::Exact, ..policy.clone() };
        let rescued = left_out.iter().filter(|runner| selection.can_stay(runner, &exact));
        let names: Vec<_> = rescued.map(|runner| runner.name.to_string()).collect();
        if !names.is_empty() && policy.margin != Margin::Exact {
            notes.push(Note::Hint(format!("`--margin exact` would plan for {} too", listed(&names))));
        }
        if kept > 1 && applied.is_some_and(|plan| plan.changes.contains(&Knob::Context)) {
            notes.push(Note::Hint("`--model NAME` plans for only the models that you use".into()));
        }
    }
    notes
}

fn fate(selection: &Selection, runner: &Runner, settings: &Settings, headroom: u64) -> (Fate, Option<String>) {
    let server = &selection.server;
    let layers = headroom::placed_layers(selection, runner, settings, headroom);
    let placement = runner.place(settings, layers);
    let overlooks = (0..server.gpus.len()).any(|gpu| runner.overlooked(&placement, gpu) > headroom);
    let overflows = (runner.forced || overlooks) && !placement.fits(&server.gpus, 0);
    if overflows || server.ram.is_some_and(|ram| placement.usage.ram.resident > ram.available) {
        (Fate::Fails, runner.forced.then(|| format!("num_gpu {}", runner.layers)))
    } else if layers < runner.layers {
        (Fate::Spills, Some(format!("about {layers} of {} layers on the GPU", runner.layers)))
    } else {
        (Fate::Tight, None)
    }
}

fn described(runner: &Rc<Runner>, detail: Option<String>) -> String {
    let own_context = runner.context.map(|tokens| format!("its Modelfile sets num_ctx {tokens}"));
    match detail.into_iter().chain(own_context).collect::<Vec<_>>().join("; ") {
        details if details.is_empty() => runner.name.to_string(),
        details => format!("{} ({details})", runner.name),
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
pub fn remedies(plan: &Plan, spellings: &[(Knob, String)]) -> Vec<Note> {
    let mut hints = Vec::new();
    if spellings.iter().any(|(_, spelling)| spelling.contains('=')) {
        hints.push("the server reads these variables at its start; `vramguard ollama serve` sets them".to_owned());
    }
    if plan.changes.contains(&Knob::Context) {
        hints.push(format!("in the chat, `/set parameter num_ctx {}` sets the context", plan.settings.context));
    }
    hints.into_iter().map(Note::Hint).collect()
}
