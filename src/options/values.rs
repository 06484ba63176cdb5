//! The kinds of value that options take. Letter case and surrounding space never matter.

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;

use crate::machine::{Gpu, cards};
use crate::order::Order as _;
use crate::plan::{Keep, Margin};
use crate::request::{CacheType, MAX_CONTEXT, MAX_SLOTS};
use crate::size;
use crate::tools::TOOLS;

const MAX_MARGIN: f64 = 10.0;
const MAX_GPUS: usize = 64;
/// Above any RAM's bandwidth, and low enough to refuse a rate in MT/s, such as 6000.
const MAX_GB_PER_SECOND: f64 = 1500.0;
const CACHE_FLOORS: [CacheType; 3] = [CacheType::F16, CacheType::Q8_0, CacheType::Q4_0];

pub fn margin(text: &str) -> Result<Margin> {
    if text.eq_ignore_ascii_case("exact") {
        return Ok(Margin::Exact);
    }
    let factor = text.parse().ok().filter(|factor| (1.0..=MAX_MARGIN).contains(factor));
    factor.map(Margin::Factor).with_context(|| format!("`{text}` is not `exact` or a factor from 1 to {MAX_MARGIN}"))
}

/// `8192` or `8k`.
pub fn tokens(text: &str) -> Result<u64> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let count = digits.parse::<u32>().ok().map(|count| u64::from(count) * unit);
    count
        .filter(|count| (1..=MAX_CONTEXT).contains(count))
        .with_context(|| format!("`{text}` is not a number of tokens from 1 to {MAX_CONTEXT}"))
}

pub fn requests(text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|count| (1..=MAX_SLOTS).contains(count));
    count.with_context(|| format!("`{text}` is not a number of requests from 1 to {MAX_SLOTS}"))
}

pub fn switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err(anyhow!("`{text}` is not true or false")),
    }
}

pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// A URL may have a `=` of its own.
pub fn maps(text: &str) -> Result<Vec<(String, String)>> {
    let pair = |item: &str| {
        let pair = item.rsplit_once('=').filter(|(path, model)| !path.is_empty() && !model.is_empty());
        pair.map(|(path, model)| (path.into(), model.into())).with_context(|| format!("`{item}` is not PATH=MODEL"))
    };
    list(text).map(pair).collect()
}

/// Each size is what is free on one of the `named` cards, if they are as many and large enough.
pub fn gpu_sizes(text: &str, named: Option<&[Gpu]>) -> Result<Vec<Gpu>> {
    let sizes = each_gpu(text, size::parse)?;
    let holds = |(card, &free): (&Gpu, &u64)| card.bandwidth.is_some() && free <= card.total - card.reserved;
    Ok(match named.filter(|cards| cards.len() == sizes.len() && cards.iter().zip(&sizes).all(holds)) {
        Some(cards) => cards.iter().zip(sizes).map(|(card, free)| Gpu { free, ..card.clone() }).collect(),
        None => sizes.into_iter().map(Gpu::of_size).collect(),
    })
}

pub fn cards(text: &str) -> Result<Vec<Gpu>> {
    const SUGGESTIONS: usize = 3;
    each_gpu(text, |name| {
        cards::idle(name).with_context(|| {
            let likeness = |known: &&str| strsim::jaro_winkler(&cards::plain_name(name), known);
            let mut known: Vec<_> = cards::short_names().collect();
            known.order_with(|a, b| likeness(b).total_cmp(&likeness(a)));
            let nearest = known[..SUGGESTIONS].join(", ");
            format!("`{name}` is not a known card; the nearest are {nearest}, and `--vram SIZE` describes any other")
        })
    })
}

/// A list in which `4xITEM` stands for four of them.
fn each_gpu<T: Clone>(text: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for item in list(text) {
        // A count has at most three digits, so that `7900xtx` stays a name.
        let counted = item.split_once(['x', 'X', '×']).filter(|(count, _)| count.trim().len() < 4);
        let counted = counted.and_then(|(count, rest)| Some((count.trim().parse().ok()?, rest.trim())));
        let (count, name) = counted.unwrap_or((1, item));
        ensure!(count > 0, "`{item}` names no GPU");
        ensure!(count <= MAX_GPUS - all.len(), "more than the limit of {MAX_GPUS} GPUs");
        all.extend(std::iter::repeat_n(parse(name)?, count));
    }
    ensure!(!all.is_empty(), "`{text}` names no GPU");
    Ok(all)
}

/// `96` or `96 GB/s`.
pub fn bandwidth(text: &str) -> Result<u64> {
    let number = text.to_ascii_lowercase().trim_end_matches("gb/s").trim().parse::<f64>();
    let gb = number.ok().filter(|gb| (1.0..=MAX_GB_PER_SECOND).contains(gb));
    gb.map(|gb| (gb * cards::GB as f64) as u64)
        .with_context(|| format!("`{text}` is not a number of GB/s from 1 to {MAX_GB_PER_SECOND}"))
}

/// `none` lets an option undo a variable or the config.
pub fn keeps(text: &str) -> Result<Vec<Keep>> {
    list(text).filter(|name| !name.eq_ignore_ascii_case("none")).map(variant).collect()
}

pub fn cache_floor(text: &str) -> Result<CacheType> {
    let floor = CACHE_FLOORS.into_iter().find(|kind| kind.name.eq_ignore_ascii_case(text));
    floor.ok_or_else(|| not_among(text, &cache_floor_names()))
}

pub fn cache_floor_names() -> Vec<String> {
    CACHE_FLOORS.map(|kind| kind.name.to_owned()).into()
}

pub fn tool(text: &str) -> Result<String> {
    let names = tool_names();
    names.iter().find(|name| name.eq_ignore_ascii_case(text)).cloned().ok_or_else(|| not_among(text, &names))
}

pub fn tool_names() -> Vec<String> {
    TOOLS.map(|tool| tool.name.to_owned()).into()
}

pub fn variant<T: ValueEnum>(text: &str) -> Result<T> {
    T::from_str(text, true).map_err(|_| not_among(text, &variant_names::<T>()))
}

pub fn variant_names<T: ValueEnum>() -> Vec<String> {
    T::value_variants().iter().filter_map(T::to_possible_value).map(|value| value.get_name().to_owned()).collect()
}

fn not_among(text: &str, names: &[String]) -> anyhow::Error {
    anyhow!("`{text}` is not one of {}", names.join(", "))
}

/// The name that `word` was most likely meant to be, if any is close.
pub fn nearest<'a>(word: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    const MIN_SIMILARITY: f64 = 0.8;
    const MIN_SHARED_PREFIX: usize = 3;
    let word = word.to_lowercase();
    // A shared start comes first, or `llama` would be nearer to `ollama` than to `llama-server`.
    let likeness = |name: &str| {
        let start = word.chars().zip(name.chars()).take_while(|(a, b)| a == b).count();
        (if start >= MIN_SHARED_PREFIX { start } else { 0 }, strsim::jaro(&word, name))
    };
    let close = names.map(|name| (likeness(name), name)).filter(|&(likeness, _)| likeness >= (0, MIN_SIMILARITY));
    close.max_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::duration::parse as seconds;

    #[test]
    fn values_are_read_as_people_write_them() {
        assert_eq!(margin("Exact").unwrap(), Margin::Exact);
        assert_eq!(tokens("16K").unwrap(), 16384);
        assert_eq!([seconds("120"), seconds("120s"), seconds("2m")].map(Result::unwrap), [Duration::from_secs(120); 3]);
        assert_eq!(keeps("CTX, kv,").unwrap(), [Keep::Ctx, Keep::Kv]);
        assert_eq!(keeps("none").unwrap(), []);
        assert_eq!(cache_floor("Q4_0").unwrap(), CacheType::Q4_0);
    }

    #[test]
    fn numbers_out_of_range_are_refused() {
        for text in ["", "-1", "nan", "inf", "1e99", "99999999999999999999"] {
            assert!(margin(text).is_err() && tokens(text).is_err() && seconds(text).is_err(), "{text}");
        }
        assert!(margin("0.9").is_err() && margin("15").is_err() && tokens("0").is_err());
        assert!(gpu_sizes(&["1G"; MAX_GPUS + 1].join(","), None).is_err());
    }
}
