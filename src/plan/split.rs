//! Rung 1: dividing the layers among several GPUs, in their order.

use super::ways::is_clearly_faster;
use super::{Planner, highest};
use crate::request::{Settings, Usage};
use crate::size::MIB;

/// Headroom is evened out to within this.
const SLACK_STEP: u64 = 64 * MIB;

/// A split that fits. Each GPU takes a run of layers, so if any split fits, the one that fills each GPU in turn does.
pub(super) fn rebalance(planner: Planner, settings: Settings) -> Option<(Settings, Usage)> {
    with_slack(planner, settings, &|_| 0, &mut |settings| planner.usage(settings))
}

/// The same, leaving `slack(gpu)` bytes free on every GPU that gets layers.
fn with_slack(
    planner: Planner,
    mut settings: Settings,
    slack: &dyn Fn(usize) -> u64,
    usage_of: &mut dyn FnMut(&Settings) -> Usage,
) -> Option<(Settings, Usage)> {
    let Planner { request, budget, .. } = planner;
    // A typed share of 0 keeps layers off that GPU.
    let wanted = |gpu: &usize| request.asked.split.as_ref().is_none_or(|shares| shares[*gpu] > 0.0);
    let usable: Vec<usize> = settings.unused_gpus.others(0..request.gpus.len()).filter(wanted).collect();
    if !planner.may_rebalance() || usable.len() < 2 || settings.gpu_layers == 0 {
        return None;
    }
    let has_room = |gpu: usize, usage: &Usage| {
        budget.need(gpu, &usage.gpus[gpu]).saturating_add(slack(gpu)) <= budget.gpus[gpu].limit
    };
    let mut counts = vec![0.0; request.gpus.len()];
    let mut left = u64::from(settings.gpu_layers);
    for pair in usable.windows(2) {
        let (gpu, next) = (pair[0], pair[1]);
        let mut divide = |taken: u64| {
            (counts[gpu], counts[next]) = (taken as f32, (left - taken) as f32);
            settings.split = Some(counts.clone());
            (taken == 0 || has_room(gpu, &usage_of(&settings))).then_some(taken)
        };
        let taken = highest(left, &mut divide)?;
        left -= taken;
        (counts[gpu], counts[next]) = (taken as f32, left as f32);
    }
    settings.split = Some(counts);
    let usage = usage_of(&settings);
    let last_has_room = left == 0 || has_room(*usable.last()?, &usage);
    (last_has_room && budget.gpus_hold(&usage)).then_some((settings, usage))
}

/// A split of ours fills the first GPUs to the brim. This replaces it by the one that leaves each the most room, unless
/// filling the fastest first is clearly faster.
pub(super) fn even_out(planner: Planner, settings: Settings) -> Settings {
    if settings.split == planner.request.asked.split {
        return settings;
    }
    let Some(even) = with_most_room(planner, &settings, |_| true) else { return settings };
    let is_faster = |(_, usage): &(_, Usage)| is_clearly_faster(planner.seconds(usage), planner.seconds(&even.1));
    fastest_first(planner, &settings).filter(is_faster).unwrap_or(even).0
}

/// The split that puts the least on the slower cards. `None` if all are equally fast.
pub(super) fn fastest_first(planner: Planner, settings: &Settings) -> Option<(Settings, Usage)> {
    let gpus = &planner.request.gpus;
    let best = gpus.iter().map(|gpu| gpu.bandwidth).max().flatten();
    let is_slower = |gpu: usize| gpus[gpu].bandwidth < best;
    (0..gpus.len()).any(is_slower).then(|| with_most_room(planner, settings, is_slower))?
}

/// The split that leaves the most room on the GPUs that `wants_room` picks.
fn with_most_room(
    planner: Planner,
    settings: &Settings,
    wants_room: impl Fn(usize) -> bool,
) -> Option<(Settings, Usage)> {
    let largest = planner.budget.gpus.iter().map(|room| room.limit).max().unwrap_or(0);
    // Only the split differs from one try to the next, and most splits come up again and again.
    let mut known: Vec<(Option<Vec<f32>>, Usage)> = Vec::new();
    let mut usage_of = |settings: &Settings| {
        let place = known.iter().position(|(split, _)| *split == settings.split).unwrap_or_else(|| {
            known.push((settings.split.clone(), planner.usage(settings)));
            known.len() - 1
        });
        known[place].1.clone()
    };
    highest(largest / SLACK_STEP, |steps| {
        let slack = |gpu| if wants_room(gpu) { steps * SLACK_STEP } else { 0 };
        with_slack(planner, settings.clone(), &slack, &mut usage_of)
            .filter(|(_, usage)| planner.budget.ram_holds(usage))
    })
}
