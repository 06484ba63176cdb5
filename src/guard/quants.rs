//! The hint about a smaller file of the same model.

use std::collections::BTreeMap;
use std::path::Path;

use super::Judged;
use crate::model::file_name::{gguf_stem, without_quant};
use crate::plan::{Keep, Knob};
use crate::request::{GpuUse, Settings, Usage};
use crate::size::{MIB, Size};

/// No quant is smaller than this part of another: the extremes are about 1.6 and 16 bits a weight.
const SMALLEST_RATIO: f64 = 0.1;
/// Naming a size is no help where only the roughest quants would reach it.
const USEFUL_RATIO: f64 = 0.45;
const MOST_FILES: usize = 4096;

pub fn hint(judged: &Judged) -> Option<String> {
    let file = judged.job.file.as_deref()?;
    let goals = goals(judged);
    let (own, siblings) = goals.first().map(|_| family(file))?;
    let own = own? as f64;
    let ratio = |settings| largest_ratio(judged, &judged.request.workload.usage(settings));
    let in_folder = goals.iter().find_map(|(settings, goal)| {
        let plausible = (own * SMALLEST_RATIO) as u64..=(own * ratio(settings)?) as u64;
        let fitting = siblings.iter().filter(|(_, bytes)| plausible.contains(bytes));
        let (name, bytes) = fitting.max_by_key(|(_, bytes)| *bytes)?;
        Some(format!("{name} ({}), in the same folder, would {goal}", Size(*bytes)))
    });
    in_folder.or_else(|| {
        let (settings, goal) = goals.first()?;
        let ratio = ratio(settings).filter(|&ratio| ratio >= USEFUL_RATIO)?;
        Some(format!("a quant of at most {} would {goal}", Size((own * ratio) as u64)))
    })
}

/// Settings with the dear changes undone, best first, and what each means.
fn goals(judged: &Judged) -> Vec<(Settings, &'static str)> {
    let (request, policy) = (&judged.request, &judged.options.policy);
    let Ok(plan) = &judged.outcome else { return vec![(request.asked.clone(), "fit as typed")] };
    let undone = |knobs: &[Knob]| {
        knobs.iter().fold(plan.settings.clone(), |settings, knob| knob.taken_from(&request.asked, &settings))
    };
    if !plan.moves_weights() {
        let shortened = plan.turns(Knob::Context);
        return shortened.then(|| (undone(&[Knob::Context]), "keep the full context")).into_iter().collect();
    }
    let whole = undone(&[Knob::Layers, Knob::Experts]);
    let least = policy.min_context.saturating_mul(request.context_parts(&whole));
    let shorter = (least < whole.context && !policy.keeps(Keep::Ctx))
        .then(|| (Settings { context: least, ..whole.clone() }, "stay wholly on the GPU, with a shorter context"));
    [(whole, "stay wholly on the GPU")].into_iter().chain(shorter).collect()
}

/// The largest part of today's weights that fits, in whole percents.
fn largest_ratio(judged: &Judged, usage: &Usage) -> Option<f64> {
    let fits = |ratio: &f64| {
        let scale = |bytes| (bytes as f64 * ratio) as u64;
        let lighter =
            usage.gpus.iter().map(|used| GpuUse { weights: scale(used.weights), file: scale(used.file), ..*used });
        judged.budget.gpus_hold(&Usage { gpus: lighter.collect(), ram: usage.ram })
    };
    (1..=100).rev().map(|percent| f64::from(percent) / 100.0).find(fits).filter(|&ratio| ratio < 1.0)
}

/// The size of `file` with its shards, and the first file and size of each other quant of the same model beside it.
fn family(file: &Path) -> (Option<u64>, Vec<(String, u64)>) {
    let own_name = file.file_name().unwrap_or_default().to_string_lossy();
    let own_stem = gguf_stem(&own_name).unwrap_or(&own_name);
    let model = without_quant(own_stem);

    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut quants: BTreeMap<String, (String, u64)> = BTreeMap::new();
    for entry in folder.read_dir().into_iter().flatten().flatten().take(MOST_FILES) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(stem) = gguf_stem(&name).filter(|stem| without_quant(stem) == model) {
            let (first, bytes) = quants.entry(stem.into()).or_insert((name.clone(), 0));
            *first = name.min(first.clone());
            *bytes += entry.path().metadata().map_or(0, |file| file.len());
        }
    }
    // A header with no weights behind it says nothing by its size.
    let own = quants.remove(own_stem).map(|(_, bytes)| bytes).filter(|&bytes| bytes > 64 * MIB);
    (own, quants.into_values().collect())
}
