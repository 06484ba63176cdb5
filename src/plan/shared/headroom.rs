//! The server fills a GPU as far as it believes it can: with the layers of a model that spills, or with a second
//! model. Headroom and the count of loaded models keep that from going wrong.

use std::rc::Rc;

use super::{Member, Selection};
use crate::request::{Settings, StoredModel};
use crate::size::MIB;

/// Headroom is written in multiples of this, so that small changes in free memory give the same value.
const STEP: u64 = 16 * MIB;

/// The headroom to write, if that in force will not do. It never makes a model spill that was meant to stay.
pub(super) fn needed(selection: &Selection, settings: &Settings) -> Option<u64> {
    let Selection { loads, policy, staying, left_out, .. } = selection;
    let slack = |member: &Member| member.place(settings, member.layers).slack(&loads.gpus).unwrap_or(0);
    let most = staying.iter().map(slack).min().unwrap_or(u64::MAX);
    if staying.iter().any(|member| slack(member) < member.headroom) {
        return Some(most / MIB * MIB);
    }
    let crowding = if pairs(selection, settings, None).crowded.is_some() { &staying[..] } else { &[] };
    let fillers: Vec<_> = left_out.iter().chain(crowding).collect();
    let wanted = |member: &Member| policy.reserve + overlooked(selection, member, settings);
    let unmet = fillers.iter().filter(|member| !member.forced).map(|member| (wanted(member), member.headroom));
    // Headroom above the size of a card would wrap around in Ollama.
    let smallest_card = loads.gpus.iter().map(|gpu| gpu.total).min()?;
    let affordable = |bytes: u64| Some(bytes.next_multiple_of(STEP)).filter(|bytes| *bytes <= most.min(smallest_card));
    let raised = unmet.filter(|(wanted, has)| wanted > has).filter_map(|(wanted, _)| affordable(wanted)).max()?;
    // One value serves all models, and should take nothing from any.
    Some(fillers.iter().map(|member| member.headroom.min(most)).fold(raised, u64::max))
}

/// What the server overlooks of a model with one more of its layers on the GPUs than really fits.
fn overlooked(selection: &Selection, member: &Member, settings: &Settings) -> u64 {
    let (gpus, reserve) = (&selection.loads.gpus, selection.policy.reserve);
    let layers = member.most_layers(settings, |placed| placed.fits(gpus, reserve) && placed.slack(gpus).is_some());
    member.place(settings, member.layers.min(layers + 1)).most_overlooked()
}

/// How the models that stay get on when two are loaded. The GPUs count as one pool.
#[derive(Default)]
pub(super) struct Pairs {
    /// The server would load the second beside the first, where it does not fit.
    pub crowded: Option<[Rc<StoredModel>; 2]>,
    /// Some two really fit together.
    pub any_fits: bool,
}

pub(super) fn pairs(selection: &Selection, settings: &Settings, headroom: Option<u64>) -> Pairs {
    let Selection { policy, staying, .. } = selection;
    let mut pairs = Pairs::default();
    if settings.loaded_models < 2 || staying.len() < 2 {
        return pairs;
    }
    let figures = staying.iter().map(|member| {
        let (whole, own) = (member.place(settings, member.layers), member.settings(settings));
        let headroom = headroom.unwrap_or(member.headroom);
        let needs = whole.demanded_with(|gpu| headroom.max(whole.overlooked[gpu] + policy.reserve));
        let admitted_at = member.loader.admitted_at(&own, &whole, headroom);
        (&member.model, member.loader.leaves_free(&own, &whole), admitted_at, needs)
    });
    let figures: Vec<_> = figures.collect();
    for &(first, left, ..) in &figures {
        let admitted =
            figures.iter().filter(|(second, _, admitted_at, _)| first.file != second.file && left >= *admitted_at);
        for &(second, .., needs) in admitted {
            match left >= needs {
                true => pairs.any_fits = true,
                false => _ = pairs.crowded.get_or_insert_with(|| [first.clone(), second.clone()]),
            }
        }
    }
    pairs
}
