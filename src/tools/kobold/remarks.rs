//! Warnings and hints about settings that the user chose, and that a plan therefore leaves alone.

use super::engine::{self, LEAST_CONTEXT};
use super::options::Options;
use super::release::Release;
use crate::estimate::ggml::Load;
use crate::note::Note;
use crate::request::{Flash, Settings};
use crate::tools::argparse;

/// The range of `--parallelrequests` in `koboldcpp.py`.
const MOST_REQUESTS: u64 = 32;

pub fn on(options: &Options, load: &Load, asked: &Settings) -> Vec<Note> {
    let release = options.release;
    let mut notes = refused_numbers(options);
    for (key, (spelling, file)) in &options.overruled {
        let flag = options.flag(key).unwrap_or_default();
        notes.push(Note::Warning(format!(
            "{release} takes the value in {file} over `{spelling}`; only `{flag}`, as a word of its own, wins"
        )));
    }
    if let Some(given) = options.parsed.unknown.first() {
        notes.push(Note::Warning(format!("`{}` is not a flag of {release}, so it is not counted", given.spelling)));
    }
    if release < Release::NAMES_CACHES && options.text("quantkv").is_some_and(|kind| kind.contains(['f', 'q'])) {
        let text = "it takes only 0 for f16, 1 for q8_0 or 2 for q4_0";
        notes.push(Note::Warning(format!("{release} will stop at {}: {text}", options.origin("quantkv"))));
    }
    if asked.flash == Flash::Off && asked.cache.key.is_quantised() {
        notes.push(Note::Warning("without flash attention, KoboldCpp quantises at most the cache's keys".into()));
    }
    if let Some(fault) = engine::quantising_fault(options, load) {
        notes.push(match asked.cache.key.is_quantised() {
            true => Note::Warning(format!("{} is reported to {fault}", options.origin("quantkv"))),
            false => Note::Hint(format!("`--quantkv` is not used, since it is reported to {fault}")),
        });
    }
    if asked.flash == Flash::Off && release >= Release::FLASH_BY_DEFAULT && load.supports_flash() {
        let text = "turns flash attention off, which costs memory and rules out a smaller KV cache";
        notes.push(Note::Hint(format!("{} {text}", options.origin("noflashattention"))));
    }
    if load.full_windows && load.model.window > 0 && options.offers("useswa") {
        notes.push(Note::Hint(match release >= Release::SMALL_WINDOWS {
            true => format!(
                "{} lets the context shift, but makes this model's KV cache much larger",
                options.origin("noswa")
            ),
            false => "`--useswa` makes this model's KV cache much smaller, but its context cannot shift".into(),
        }));
    }
    notes
}

/// Numbers that size the load, and that the release's parser does not take.
fn refused_numbers(options: &Options) -> Vec<Note> {
    let release = options.release;
    let limits = [
        ("contextsize", (LEAST_CONTEXT, release.most_context()), false),
        ("parallelrequests", (0, MOST_REQUESTS), false),
        ("batchsize", release.batches(), true),
        ("ubatchsize", release.batches(), true),
    ];
    let refusal = |(key, (least, most), is_batch): (&str, (u64, u64), bool)| {
        let given = options.given(key)?;
        let number = argparse::integer(given.text()?).ok()?;
        let is_within = u64::try_from(number).is_ok_and(|number| (least..=most).contains(&number));
        let is_taken = if is_batch { number == -1 || is_within && number.count_ones() == 1 } else { is_within };
        let kind = if is_batch { "a power of two" } else { "a number" };
        let text = format!("{release} refuses `{} {number}`: it takes {kind} from {least} to {most}", given.spelling);
        (!is_taken).then_some(Note::Warning(text))
    };
    limits.into_iter().filter_map(refusal).collect()
}
