//! A router's verdict in lines: a count, one for each model that needs a word, and what holds for them all.

use super::summary::{self, Occasion};
use super::{Verdict, results};
use crate::guard::changes::Change;
use crate::guard::{JudgedRouter, Judgement, Named};
use crate::note::Note;

pub fn verdict(router: &JudgedRouter) -> Verdict {
    let is_changed = router.limit.is_some() || router.rewrite.preset.is_some();
    results::worst(&router.models).max(if is_changed { Verdict::Adjusted } else { Verdict::Fits })
}

/// The change to the router's own command.
pub fn change(router: &JudgedRouter) -> Option<Change> {
    let (from, to) = router.limit?;
    let from = if from == usize::MAX { "any number".into() } else { from.to_string() };
    let written = router.rewrite.limit_spelling.clone();
    Some(Change { setting: "models", label: "models loaded", from, to: to.to_string(), written })
}

/// One plain line for each change that is carried out.
pub fn change_lines(router: &JudgedRouter) -> Vec<String> {
    let of_model = |model: &Named| match &model.judgement {
        Judgement::Judged(judged) if judged.is_binding() => {
            super::change_lines(judged).iter().map(|change| format!("{}: {change}", model.name)).collect()
        }
        _ => Vec::new(),
    };
    router.models.iter().flat_map(of_model).chain(change(router).map(|change| change.to_string())).collect()
}

pub fn lines(router: &JudgedRouter, occasion: Occasion) -> Vec<String> {
    let explains = occasion == Occasion::Check || !router.options.quiet;
    let mut lines: Vec<_> = explains.then(|| count(router)).into_iter().collect();
    lines.extend(results::lines(&router.models, occasion));
    lines
        .extend(change(router).map(|change| format!("{change}, as more would not fit together    {}", change.written)));
    lines.extend(notes(router).filter(|note| explains || matches!(note, Note::Warning(_))).map(summary::label));
    lines
}

pub fn notes(router: &JudgedRouter) -> impl Iterator<Item = Note> {
    let later = match router.rewrite.preset {
        Some(_) => "the router gets a generated preset; restart it to check a new model, or to apply an edit to yours",
        None => "a model that is added later runs unchecked until the router is restarted",
    };
    router.notes.iter().cloned().chain([Note::Info(later.into())])
}

fn count(router: &JudgedRouter) -> String {
    let kinds = [
        (Verdict::Fits, "as typed"),
        (Verdict::Adjusted, "with changes"),
        (Verdict::Refused, "that cannot fit"),
        (Verdict::Unknown, "unchecked"),
    ];
    let part = |(verdict, words): (Verdict, &str)| {
        let count = router.models.iter().filter(|model| Verdict::of(&model.judgement) == verdict).count();
        (count > 0).then(|| format!("{count} {words}"))
    };
    let parts = kinds.into_iter().filter_map(part).collect::<Vec<_>>().join(", ");
    match router.models.len() {
        0 => "a router with no models yet".into(),
        1 => format!("a router of 1 model: {parts}"),
        count => format!("a router of {count} models: {parts}"),
    }
}
