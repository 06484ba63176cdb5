//! Ollama fills a GPU as far as it believes it can: with the layers of a model that spills, or with a second model.
//! Headroom and the count of loaded models keep that from going wrong.

use super::runner::Runner;
use super::selection::Selection;
use crate::request::Settings;
use crate::size::MIB;

/// Headroom is written in multiples of this.
const STEP: u64 = 16 * MIB;

/// The headroom to write, if that in force will not do. It never makes a model spill that was meant to stay.
pub fn needed(selection: &Selection, settings: &Settings) -> Option<u64> {
    let Selection { server, policy, staying, left_out, .. } = selection;
    let slack = |runner: &Runner| runner.place(settings, runner.layers).slack(&server.gpus).unwrap_or(0);
    let most = staying.iter().map(|runner| slack(runner)).min().unwrap_or(u64::MAX);
    if staying.iter().any(|runner| slack(runner) < runner.headroom()) {
        return Some(most / MIB * MIB);
    }
    let crowding = if is_crowded(selection, settings, None) { &staying[..] } else { &[] };
    let fillers: Vec<_> = left_out.iter().chain(crowding).collect();
    let wanted = |runner: &Runner| policy.reserve + overlooked(selection, runner, settings);
    let unmet = fillers.iter().filter(|runner| !runner.forced).map(|runner| (wanted(runner), runner.headroom()));
    // An overhead above the size of a card would wrap around in Ollama.
    let smallest_card = server.gpus.iter().map(|gpu| gpu.total).min()?;
    let affordable = |bytes: u64| Some(bytes.next_multiple_of(STEP)).filter(|bytes| *bytes <= most.min(smallest_card));
    let raised = unmet.filter(|(wanted, has)| wanted > has).filter_map(|(wanted, _)| affordable(wanted)).max()?;
    // One value serves all models, and should take nothing from any.
    Some(fillers.iter().map(|runner| runner.headroom().min(most)).fold(raised, u64::max))
}

/// What Ollama overlooks of a model with one more of its layers on the GPUs than really fits.
fn overlooked(selection: &Selection, runner: &Runner, settings: &Settings) -> u64 {
    let (gpus, reserve) = (&selection.server.gpus, selection.policy.reserve);
    let layers = runner.most_layers(settings, |placed| placed.fits(gpus, reserve) && placed.slack(gpus).is_some());
    let placement = runner.place(settings, runner.layers.min(layers + 1));
    (0..gpus.len()).map(|gpu| runner.overlooked(&placement, gpu)).max().unwrap_or(0)
}

/// Whether Ollama would load some model beside another where it does not fit. The GPUs count as one pool.
pub fn is_crowded(selection: &Selection, settings: &Settings, headroom: Option<u64>) -> bool {
    let Selection { server, policy, staying, .. } = selection;
    if settings.loaded_models < 2 || staying.len() < 2 {
        return false;
    }
    // For each model: what it leaves to a second, and the free memory at which it is admitted although it is short.
    let figures = staying.iter().map(|runner| {
        let whole = runner.place(settings, runner.layers);
        let headroom = headroom.unwrap_or(runner.headroom());
        let needs = whole.demanded_with(|gpu| headroom.max(runner.overlooked(&whole, gpu) + policy.reserve));
        let taken = whole.usage.gpus.iter().map(|used| used.itemised()).sum();
        let left = server.left_beside(taken, runner.booked(settings, &whole));
        (&runner.blob, left, runner.admitted_at(settings, &whole, headroom)..needs)
    });
    let figures: Vec<_> = figures.collect();
    figures
        .iter()
        .any(|(first, left, _)| figures.iter().any(|(second, _, short)| short.contains(left) && first != second))
}
