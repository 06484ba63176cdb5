//! What would lose less. Each hint is a plan made again under other circumstances.

use super::{Judged, changes, quants};
use crate::machine::Holder;
use crate::note::Note;
use crate::plan::{Change, Knob, Margin, Outcome, Terms};
use crate::request::Capacity;
use crate::size::{MIB, Size};

/// Smaller holders are a desktop's own, and not worth closing.
const NOTABLE_HOLDER: u64 = 128 * MIB;
const HOLDERS_NAMED: usize = 3;

pub fn all(judged: &Judged) -> Vec<Note> {
    let mut notes: Vec<_> = ram_warnings(judged).into_iter().collect();
    notes.extend(capacity(judged).map(Note::Info));
    notes.extend(judged.request.rough.iter().map(|why| Note::Info(format!("the estimate is rough: {why}"))));
    if costs_something(&judged.outcome) {
        let hints = [holders(judged), exact_margin(judged), quants::hint(judged), kept_settings(judged)];
        notes.extend(hints.into_iter().flatten().map(Note::Hint));
    }
    notes
}

fn is_free(change: &Change) -> bool {
    matches!(change, Change::Pin | Change::Headroom { .. } | Change::Setting(Knob::Split | Knob::Flash))
}

fn costs_something(outcome: &Outcome) -> bool {
    !outcome.as_ref().is_ok_and(|plan| plan.changes.iter().all(is_free))
}

fn capacity(judged: &Judged) -> Option<String> {
    let (request, plan) = (&judged.request, judged.outcome.as_ref().ok().filter(|_| judged.rejection().is_none())?);
    let Capacity { pool_bytes, requests, tokens } = request.workload.capacity(&plan.settings, &request.gpus)?;
    let (pool, each) = (Size(*pool_bytes.iter().min()?), if pool_bytes.len() > 1 { " on each GPU" } else { "" });
    let (requests, context) = ((requests * 10.0).floor() / 10.0, plan.settings.context);
    Some(format!("a cache pool of {pool}{each} holds {tokens} tokens, or {requests:.1} requests of {context}"))
}

fn ram_warnings(judged: &Judged) -> Option<Note> {
    let usage = &judged.outcome.as_ref().ok()?.usage;
    let left = judged.budget.ram?.saturating_sub(judged.budget.ram_need(usage));
    let text = match left.checked_sub(usage.ram.mapped) {
        None => format!(
            "{} of weights stay on the CPU, but RAM has room for {}: expect it to wait for the disk",
            Size(usage.ram.mapped),
            Size(left)
        ),
        Some(left) if usage.ram.prompt_cache > left => {
            format!(
                "prompt caches may grow to {}, but RAM has room for {}; `--cache-ram` and `--ctx-checkpoints` limit them in llama-server",
                Size(usage.ram.prompt_cache),
                Size(left)
            )
        }
        Some(_) => return None,
    };
    Some(Note::Warning(text))
}

fn holders(judged: &Judged) -> Option<String> {
    // Where only a shortfall stands in the way, no other program is to blame.
    let by_estimate = || Terms { shortfall: Vec::new(), ..judged.terms.clone() }.decide(&judged.job.loads).outcome;
    if judged.terms.shortfall.iter().any(|&bytes| bytes > 0) && !costs_something(&by_estimate()) {
        return None;
    }
    let gpus = &judged.request.gpus;
    let held = |pid, gpu: usize| {
        gpus[gpu].holders.iter().filter(|holder| holder.pid == pid).filter_map(|holder| holder.bytes).sum::<u64>()
    };
    let in_all = |holder: &Holder| (0..gpus.len()).map(|gpu| held(holder.pid, gpu)).sum::<u64>();
    let mut holders: Vec<_> =
        gpus.iter().flat_map(|gpu| &gpu.holders).filter(|holder| in_all(holder) >= NOTABLE_HOLDER).collect();
    holders.sort_by_key(|holder| (std::cmp::Reverse(in_all(holder)), holder.pid));
    holders.dedup_by_key(|holder| holder.pid);

    let largest = holders.first()?;
    let freed = (0..gpus.len()).map(|gpu| held(largest.pid, gpu)).collect();
    let named = holders
        .iter()
        .take(HOLDERS_NAMED)
        .map(|holder| format!("{} (pid {}) holds {}", holder.name, holder.pid, Size(in_all(holder))));
    let subject = if holders.len() == 1 { "it" } else { &largest.name };
    let effect = match gain(judged, &Terms { freed, ..judged.terms.clone() }) {
        Some(gain) => format!("without {subject} {gain}"),
        None => format!("closing {subject} would not be enough"),
    };
    Some(format!("{}; {effect}", named.collect::<Vec<_>>().join(", ")))
}

fn exact_margin(judged: &Judged) -> Option<String> {
    let exact = judged.terms.with_policies(|policy| policy.margin = Margin::Exact);
    // The tool's own fitter knows nothing of the margin.
    let is_handed_over = |outcome: &Outcome| outcome.as_ref().is_ok_and(|plan| plan.handover().is_some());
    let matters = || !is_handed_over(&judged.outcome) || !is_handed_over(&exact.decide(&judged.job.loads).outcome);
    let gain = (judged.budget.margin != Margin::Exact && matters()).then(|| gain(judged, &exact))??;
    Some(format!("with `--margin exact` {gain}"))
}

fn kept_settings(judged: &Judged) -> Option<String> {
    let keeps_any = judged.terms.policies.iter().any(|policy| !policy.keep.is_empty());
    let would_fit = || judged.terms.with_policies(|policy| policy.keep.clear()).sketch(&judged.job.loads).is_ok();
    (judged.outcome.is_err() && keeps_any && would_fit()).then(|| "without `--keep` it can be made to fit".into())
}

/// What the user would get back under `terms`, if anything.
fn gain(judged: &Judged, terms: &Terms) -> Option<String> {
    // The ladder's own placement shows the gain even where the tool's fitter would take over.
    let better = terms.sketch(&judged.job.loads);
    if !costs_something(&better) {
        return Some("the command fits as typed".into());
    }
    let better = better.ok()?;
    let now = match &judged.outcome {
        Ok(plan) if plan.handover().is_some() => judged.terms.sketch(&judged.job.loads).ok()?,
        Ok(plan) => plan.clone(),
        Err(_) => return Some("it can be made to fit".into()),
    };
    // Only the dearest change counts: cheaper ones may trade against it.
    let knob =
        now.knobs().rfind(|knob| !matches!(knob, Knob::Split | Knob::Flash | Knob::Share | Knob::LoadedModels))?;
    let [was, then] = [&now, &better].map(|plan| changes::of_setting(knob, &judged.request.asked, &plan.settings));
    let gain = match better.turns(knob) {
        false if knob == Knob::Offload || knob == Knob::Layers => "every layer would stay on the GPU".into(),
        false if knob == Knob::Experts => "every expert would stay on the GPU".into(),
        false => format!("{} would stay {}", was.label, was.from),
        true => (then.to != was.to).then(|| format!("{} would be {}, not {}", was.label, then.to, was.to))?,
    };
    // Keeping the layers can cost context, which moving them had spared.
    let shortened = knob != Knob::Context && better.settings.context < now.settings.context;
    Some(if shortened { format!("{gain}, with a context of {}", better.settings.context) } else { gain })
}
