//! Works out whether a tool died for lack of VRAM, and whose fault that was.

use nix::sys::signal::Signal;

use super::footprint::footprint;
use crate::guard::Judged;
use crate::launch::{Ending, Status};
use crate::size::MIB;
use crate::state::claims;
use crate::tools::Behaviour;

/// A failure shows only that the need was above what was free. The first retry leaves this much more, or a tenth of
/// the need, and the second twice that.
const LEAST_STEP: u64 = 512 * MIB;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// It said that it was out of memory, shortly before it failed.
    Said,
    /// llama-server can crash on a failed allocation before its message is written.
    CrashedWhileLoading,
}

pub enum Cause {
    /// Others took this many bytes after the plan was made.
    Displaced(u64),
    Underestimated {
        /// What to allow on top, for each GPU.
        shortfall: Vec<u64>,
        /// No estimate is out by half: where so much was to spare, a program that came and went is likelier.
        /// With `--vram`, so is a wrong figure.
        credible: bool,
    },
}

pub fn evidence(failed: &Judged, ending: &Ending, behaviour: Behaviour) -> Option<Evidence> {
    let crashed = matches!(ending.status.signal(), Some(Signal::SIGSEGV | Signal::SIGABRT | Signal::SIGBUS));
    let sent_away = ending.stop.is_some() || (ending.status.signal().is_some() && !crashed);
    // We never see a signal that goes to the tool's own pid, and a logged prompt can quote the phrase.
    let left_cleanly = ending.status == Status::Exited(0) && !behaviour.fails_with_zero;
    match ending.said_phrase {
        _ if sent_away || left_cleanly => None,
        true => Some(Evidence::Said),
        false => {
            (crashed && ending.lasted < claims::load_time(&footprint(failed))).then_some(Evidence::CrashedWhileLoading)
        }
    }
}

/// `fresh` is the same command, judged again now that the tool is gone. `retry` counts from 1.
pub fn cause(failed: &Judged, fresh: &Judged, evidence: Evidence, retry: u32) -> Option<Cause> {
    let (before, now) = (&failed.request.gpus, &fresh.request.gpus);
    let taken = before.iter().zip(now).map(|(before, now)| before.free.saturating_sub(now.free)).sum();
    if taken > 0 && footprint(failed).into_iter().zip(now).any(|(bytes, gpu)| bytes > gpu.free) {
        return Some(Cause::Displaced(taken));
    }
    (evidence == Evidence::Said && before.len() == now.len()).then(|| underestimate(failed, fresh, retry))?
}

/// The log does not always say which GPU ran out, so the one with least to spare is taken to be it.
fn underestimate(failed: &Judged, fresh: &Judged, retry: u32) -> Option<Cause> {
    let plan = failed.outcome.as_ref().ok()?;
    let needs: Vec<u64> = plan.usage.gpus.iter().enumerate().map(|(gpu, used)| failed.budget.need(gpu, used)).collect();
    // A tool that takes a share of the card never had more than that.
    let had = match plan.settings.share {
        Some(_) => footprint(failed),
        None => failed.request.gpus.iter().zip(&fresh.request.gpus).map(|(a, b)| a.free.min(b.free)).collect(),
    };
    let in_use = needs.iter().zip(had).filter(|&(&need, _)| need > 0);
    let (spare, need) = in_use.map(|(&need, had)| (had.saturating_sub(need), need)).min()?;
    let bytes = (spare + LEAST_STEP.max(need / 10) * u64::from(retry)).next_multiple_of(MIB);
    let shortfall = needs.iter().map(|&need| if need > 0 { bytes } else { 0 }).collect();
    let allowed_already = failed.budget.gpus.iter().map(|room| room.shortfall).max()?;
    let credible = spare + allowed_already <= need.saturating_sub(allowed_already) && failed.options.vram.is_none();
    Some(Cause::Underestimated { shortfall, credible })
}
