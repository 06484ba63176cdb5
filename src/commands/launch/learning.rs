//! What a finished load proves about the estimate.
//!
//! A failure proves little, and so does a smaller plan that works: another program may have come and gone. So the
//! figure comes from what the server that did load is measured to hold.

use super::footprint::estimated_footprint;
use super::observer::Seen;
use crate::guard::Judged;
use crate::size::{MIB, Size};
use crate::state::learned::{Learned, Shortfall};
use crate::terminal::say;

/// A driver rounds each allocation up to 2 MiB, and a load makes a few dozen.
const NOISE: u64 = 64 * MIB;

/// What a plan expected of one GPU, in bytes, before any shortfall.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    gpu: String,
    /// Without the margin, which no tool allocates.
    need: u64,
    cache: u64,
    late: u64,
    /// How much less compute memory the plan is estimated to take than the command as typed.
    compute_saved: u64,
    /// The shortfall that the plan allowed for on top.
    allowed: u64,
    /// The tool takes a share of the card whatever it needs, so what it holds says nothing of its need.
    is_share: bool,
}

impl Expected {
    pub fn of(judged: &Judged) -> Vec<Self> {
        let Ok(plan) = &judged.outcome else { return Vec::new() };
        let is_share = plan.settings.share.is_some();
        let on_gpu = |(index, footprint): (usize, u64)| {
            let used = &plan.usage.gpus[index];
            Self {
                gpu: judged.request.gpus[index].id.clone(),
                need: if is_share { used.itemised() } else { footprint },
                cache: used.cache,
                late: used.late,
                compute_saved: judged.as_typed.gpus[index].compute.saturating_sub(used.compute),
                allowed: judged.budget.gpus[index].shortfall(),
                is_share,
            }
        };
        estimated_footprint(judged).into_iter().enumerate().map(on_gpu).collect()
    }
}

/// An attempt that ran out of VRAM though its estimate fitted, on one GPU.
#[derive(Clone, Debug)]
pub struct Failed {
    pub expected: Expected,
    /// The memory that was there for it.
    pub had: u64,
    /// The card was followed up to the failure, and no other program was seen to cause it.
    pub was_observed: bool,
    /// The attempt before it failed with the same plan. So it was no program that passed between two readings either.
    pub is_repeat: bool,
}

impl Failed {
    pub fn has_plan_of(&self, other: &Self) -> bool {
        self.expected.need == other.expected.need
    }
}

/// Updates what is known after a load that worked. `failed` is the attempt before it, or empty.
pub fn conclude(learned: &Learned, loaded: &[Expected], failed: &[Failed], seen: &[Seen]) {
    let known = learned.recall();
    let mut revised = known.clone();
    // Where the tool holds nothing, the driver may just not name it.
    for (loaded, seen) in loaded.iter().zip(seen).filter(|(loaded, seen)| loaded.need > 0 && seen.held > 0) {
        let failed = failed.iter().find(|failed| failed.expected.gpu == loaded.gpu);
        let took = seen.peak.max(seen.held + loaded.late);
        match revise(known.get(&loaded.gpu).copied().unwrap_or_default(), loaded, took, failed) {
            shortfall if shortfall.bytes > NOISE => revised.insert(loaded.gpu.clone(), shortfall),
            _ => revised.remove(&loaded.gpu),
        };
    }
    if revised == known {
        return;
    }
    let [was, is] = [&known, &revised].map(|all| all.values().map(|shortfall| shortfall.bytes).max().unwrap_or(0));
    match learned.replace(&revised) {
        Err(error) => say(format!("warning: cannot save what this launch showed: {error:#}")),
        Ok(()) if is > was => say(format!(
            "note: later launches allow {} more than this model's estimate; `{}` undoes that",
            Size(is),
            learned.forget_command()
        )),
        Ok(()) if is == 0 => {
            say(format!("note: this launch did not need the {} learned earlier, so that is forgotten", Size(was)))
        }
        Ok(()) => {}
    }
}

fn revise(known: Shortfall, loaded: &Expected, took: u64, failed: Option<&Failed>) -> Shortfall {
    if loaded.is_share {
        return match failed {
            // An allowance larger than the whole estimate points to some other cause.
            Some(failed) if failed.was_observed && loaded.allowed <= failed.expected.need => {
                Shortfall { bytes: loaded.allowed, at_need: failed.expected.need }
            }
            None if loaded.allowed == 0 => Shortfall::default(),
            _ => known,
        };
    }
    let excess = took.saturating_sub(loaded.need);
    // A smaller launch may fall short by less, so it disproves a figure only by not falling short at all.
    let is_too_small_to_tell = excess > NOISE && loaded.need < known.at_need;
    let bytes = match failed {
        _ if excess <= known.bytes && is_too_small_to_tell => known.bytes,
        _ if excess <= known.bytes => excess,
        None => known.bytes,
        Some(failed) if failed.is_repeat => excess,
        // A smaller batch may have saved less than estimated, which says nothing against the command as typed.
        Some(_) => excess.saturating_sub(loaded.compute_saved).max(known.bytes),
    };
    let measured = if bytes == known.bytes { known } else { Shortfall { bytes, at_need: loaded.need } };
    let Some(Failed { expected, had, was_observed: true, is_repeat: true }) = failed else { return measured };
    // Nothing else explains the failure, so if this excess is too small to, it was larger with the larger cache.
    let spare = had.saturating_sub(expected.need);
    let grown = (excess as f64 * expected.cache as f64 / loaded.cache.max(1) as f64) as u64;
    match measured.bytes <= spare && grown > spare {
        true => Shortfall { bytes: grown.min(loaded.allowed), at_need: expected.need },
        false => measured,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In GiB: 4 of weights and this much cache.
    fn plan(cache: u64, allowed: u64) -> Expected {
        let need = (4 + cache) << 30;
        Expected { need, cache: cache << 30, allowed: allowed << 30, ..Expected::default() }
    }

    #[test]
    fn a_cache_twice_its_estimate_is_learned_in_full_only_from_a_repeated_failure() {
        let learned = |is_repeat| {
            let failed = Failed { expected: plan(4, 0), had: 11 << 30, was_observed: true, is_repeat };
            revise(Shortfall::default(), &plan(2, 5), 8 << 30, Some(&failed))
        };
        assert_eq!([false, true].map(|is_repeat| learned(is_repeat).bytes >> 30), [2, 4]);
        assert_eq!(
            revise(learned(true), &plan(2, 4), 8 << 30, None),
            learned(true),
            "a smaller launch disproves nothing"
        );
        assert_eq!(revise(learned(true), &plan(4, 4), 9 << 30, None).bytes, 1 << 30);
        assert_eq!(revise(learned(true), &plan(2, 4), 6 << 30, None).bytes, 0);
        assert_eq!(revise(learned(false), &plan(2, 2), 9 << 30, None), learned(false), "only a failure raises it");
    }

    #[test]
    fn a_saving_that_did_not_come_is_learned_only_from_a_repeated_failure() {
        let learned = |is_repeat| {
            let failed = Failed { expected: plan(2, 0), had: 7 << 30, was_observed: true, is_repeat };
            revise(Shortfall::default(), &Expected { compute_saved: 1 << 30, ..plan(2, 3) }, 9 << 30, Some(&failed))
        };
        assert_eq!([false, true].map(|is_repeat| learned(is_repeat).bytes >> 30), [2, 3]);
    }

    #[test]
    fn a_share_is_learned_from_an_observed_failure_and_disproved_by_a_launch_without_it() {
        let share = |cache, allowed| Expected { is_share: true, ..plan(cache, allowed) };
        let failed = |was_observed| Failed { expected: share(4, 0), had: 9 << 30, was_observed, is_repeat: false };
        let after = |observed| revise(Shortfall::default(), &share(2, 2), 9 << 30, Some(&failed(observed)));
        assert_eq!([false, true].map(|observed| after(observed).bytes >> 30), [0, 2]);
        assert_eq!([2, 0].map(|allowed| revise(after(true), &share(4, allowed), 9 << 30, None).bytes >> 30), [2, 0]);
    }
}
