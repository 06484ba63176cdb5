//! `vramguard fit`, as a table and as JSON.

use std::fmt::Write;

use serde_json::{Value, json};

use super::json::SCHEMA;
use crate::guard::capacity::Capacity;
use crate::guard::changes;
use crate::machine::{Gpu, Machine};
use crate::size::Size;
use crate::terminal::{BAD, BOLD, GOOD, WARN, plain};

pub struct Row {
    pub model: String,
    pub label: String,
    pub capacity: Capacity,
}

pub fn json(rows: &[Row], problems: &[String]) -> Value {
    let model = |Row { model, capacity, .. }: &Row| {
        let words = capacity.launch.iter().flat_map(|launch| launch.command.words_behind_env());
        json!({
            "model": model,
            "file_bytes": capacity.file_bytes,
            "max_context": { "f16": capacity.f16, "q8_0": capacity.q8_0 },
            "tokens_per_second": speed(capacity).map(|tokens| (tokens * 10.0).round() / 10.0),
            "cost": capacity.launch.as_ref().and_then(|launch| launch.cost.as_ref()),
            "command": Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned())),
        })
    };
    json!({ "schema": SCHEMA, "models": Vec::from_iter(rows.iter().map(model)), "notes": problems })
}

pub fn table(rows: &[Row], machine: &Machine, with_commands: bool) -> String {
    let is_unique = |row: &Row| rows.iter().filter(|other| other.label == row.label).count() == 1;
    let labels: Vec<_> = rows.iter().map(|row| plain(if is_unique(row) { &row.label } else { &row.model })).collect();
    let width = labels.iter().map(|label| label.chars().count()).fold("Model".len(), usize::max);
    let mut text = format!("{}\n\n", room(rows, machine));
    let _ = writeln!(text, "{BOLD}{:width$}  {:9}  {:>22}{BOLD:#}", "", "", "Longest context on GPU");
    let _ = writeln!(
        text,
        "{BOLD}{:width$}  {:>9}  {:>10}  {:>10}  {:>9}  Fits{BOLD:#}",
        "Model", "Size", "f16 cache", "q8_0 cache", "Tokens/s"
    );
    for (Row { capacity, .. }, label) in rows.iter().zip(labels) {
        let context = |tokens: Option<u64>| tokens.map_or("-".into(), |tokens| tokens.to_string());
        let speed = speed(capacity).map_or("-".into(), |tokens| format!("about {}", changes::speed(tokens)));
        let (size, f16, q8_0) = (Size(capacity.file_bytes), context(capacity.f16), context(capacity.q8_0));
        let _ = writeln!(text, "{label:width$}  {size:>9}  {f16:>10}  {q8_0:>10}  {speed:>9}  {}", verdict(capacity));
        if let Some(launch) = capacity.launch.as_ref().filter(|_| with_commands) {
            let _ = writeln!(text, "    {}", plain(String::from_utf8_lossy(&launch.command.shell_line())));
        }
    }
    if !with_commands {
        text += "\nAdd --verbose for the command to paste.\n";
    }
    text
}

fn speed(capacity: &Capacity) -> Option<f64> {
    capacity.launch.as_ref()?.tokens_per_second
}

/// A GPU that no model's tool would use is left out.
fn room(rows: &[Row], machine: &Machine) -> String {
    let is_used = |gpu: &&Gpu| rows.iter().flat_map(|row| &row.capacity.gpus).any(|used| used.id == gpu.id);
    let described = |gpu: &Gpu| format!("{} with {} free", plain(&gpu.name), Size(gpu.free));
    let each: Vec<_> = machine.gpus.iter().filter(is_used).map(described).collect();
    let counted = |same: &[String]| match same {
        [one] => one.clone(),
        _ => format!("{} × {} each", same.len(), same[0]),
    };
    let gpus: Vec<_> = each.chunk_by(PartialEq::eq).map(counted).collect();
    let gpus = if gpus.is_empty() { "No GPU".into() } else { gpus.join(", ") };
    machine.ram.map_or(gpus.clone(), |ram| format!("{gpus}; {} of RAM available", Size(ram.available)))
}

fn verdict(capacity: &Capacity) -> String {
    let (style, text) = match &capacity.launch {
        None => (BAD, capacity.ram_short.map_or("no".into(), |bytes| format!("no: RAM is {} short", Size(bytes)))),
        Some(launch) => match &launch.cost {
            Some(_) if capacity.gpus.is_empty() => (WARN, format!("on the CPU, at {}", launch.context)),
            Some(cost) => (WARN, format!("partly: at {}, {cost}", launch.context)),
            None if launch.context >= capacity.limit => (GOOD, "yes, at its full length".into()),
            None => (GOOD, "yes".into()),
        },
    };
    format!("{style}{text}{style:#}{}", if capacity.is_rough { " (a rough estimate)" } else { "" })
}
