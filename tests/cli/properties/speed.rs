//! A plan that moves weights moves them in the fastest way, and following a hint gives what it promised.

use std::ffi::OsString;

use vramguard::internals::{CommandLine, Judged, Keep, Knob, Note, Origin, Plan, Settings, Size, speed_in_words};

use super::{Case, fits, require};

/// Tries every count of each kind of weights, with and without the projector, the draft and untyped slots.
pub fn check_no_way_is_faster(case: &Case, judged: &Judged, plan: &Plan) -> Result<(), String> {
    let (request, allowed) = (&judged.request, &judged.request.allowed);
    // A forced fitter, like Ollama, places the weights whatever it is told.
    if !plan.moves_weights() || judged.outlook.is_some() || allowed.fitter.as_ref().is_some_and(|it| it.is_forced) {
        return Ok(());
    }
    let may = |keep| !case.keep.contains(&keep);
    let unmoved = [Knob::Experts, Knob::FeedForward, Knob::Layers, Knob::Offload];
    let start = Knob::all_taken_from(&unmoved, &request.asked, &plan.settings);
    let mut lightest = Settings {
        projector_on_gpu: start.projector_on_gpu && !(allowed.projector && may(Keep::Projector)),
        draft_on_gpu: start.draft_on_gpu && !(allowed.draft && may(Keep::Draft)),
        expert_cache_mib: if may(Keep::Experts) { 0 } else { start.expert_cache_mib },
        ..start.clone()
    };
    if allowed.slots == Some(Origin::Default) && may(Keep::Slots) && request.context_parts(&start) == 1 {
        lightest.slots = 1;
    }
    let mut ways = Vec::new();
    for base in [start, lightest] {
        let experts = base.cpu_experts..=base.cpu_experts.max(if may(Keep::Experts) { allowed.experts } else { 0 });
        let dense = base.cpu_feed_forward..=if may(Keep::Layers) { allowed.feed_forward } else { 0 };
        let offloaded = base.offloaded_gib..=if may(Keep::Layers) { allowed.offload_gib } else { 0 };
        let all_parts = Settings { cpu_experts: *experts.end(), cpu_feed_forward: *dense.end(), ..base.clone() };
        ways.extend(experts.map(|cpu_experts| Settings { cpu_experts, ..base.clone() }));
        ways.extend(dense.map(|cpu_feed_forward| Settings { cpu_feed_forward, ..base.clone() }));
        ways.extend(offloaded.map(|offloaded_gib| Settings { offloaded_gib, ..base.clone() }));
        for gpu_layers in (0..base.gpu_layers).filter(|_| allowed.layers && may(Keep::Layers)) {
            ways.extend([&base, &all_parts].map(|from| Settings { gpu_layers, ..from.clone() }));
        }
    }
    let seconds = |settings: &Settings| judged.budget.seconds(request, &request.workload.usage(settings));
    let chosen = judged.budget.seconds(request, &plan.usage);
    let faster = ways.iter().find(|way| seconds(way) * 1.05 < chosen && fits(judged, way));
    require(
        faster.is_none(),
        &format!("no way is more than 5% faster: {:?} {faster:?}", faster.map(|way| chosen / seconds(way))),
    )
}

/// Follows each hint that names an option or flags. Returns how many there were.
pub fn check_hints(case: &Case, judged: &Judged) -> Result<usize, String> {
    let mut followed = 0;
    for note in &judged.notes {
        let (Note::Hint(hint) | Note::Advice(hint)) = note else { continue };
        let [before, words, promise] = hint.splitn(3, '`').collect::<Vec<_>>()[..] else { continue };
        let command = match (before, words.split_once(' ')) {
            ("with ", Some(("--margin", value))) => with_variable(&case.command, "VRAMGUARD_MARGIN", value),
            ("with ", Some(("--min-ctx", value))) => with_variable(&case.command, "VRAMGUARD_MIN_CTX", value),
            ("without ", None) if words == "--keep" => with_variable(&case.command, "VRAMGUARD_KEEP", "none"),
            _ if matches!(note, Note::Advice(_)) => with_flags(&case.command, words),
            _ => continue,
        };
        let then = case.judge(&command)?;
        require(is_kept(promise, &then), &format!("a hint is true: {hint}\n  {:?}", then.outcome))?;
        followed += 1;
    }
    Ok(followed)
}

/// Whether the report of a plan that the rule made worse says so.
pub fn check_margin_is_told(case: &Case, judged: &Judged, plan: &Plan) -> Result<(), String> {
    let exact = case.judge(&with_variable(&case.command, "VRAMGUARD_MARGIN", "exact"))?;
    let Ok(better) = &exact.outcome else { return Err("an exact margin refuses nothing more".into()) };
    let gains_context = exact.request.slot_context(&better.settings) > judged.request.slot_context(&plan.settings);
    let gains_weights = better.usage.ram.weights + (128 << 20) < plan.usage.ram.weights;
    let is_told = judged.notes.iter().any(|note| matches!(note, Note::Hint(hint) if hint.contains("--margin exact")));
    require(is_told || !(gains_context || gains_weights), "what the rule costs is told")
}

fn with_variable(command: &CommandLine, name: &str, value: &str) -> CommandLine {
    let mut command = command.clone();
    command.env.insert(name.into(), Some(value.into()));
    command
}

/// Each flag takes the place of the same one as typed, with its values.
fn with_flags(command: &CommandLine, words: &str) -> CommandLine {
    let is_flag = |word: &OsString| word.as_encoded_bytes().starts_with(b"-");
    let words: Vec<OsString> = words.split(' ').map(|word| word.trim_matches('\'').into()).collect();
    let (mut command, mut is_replaced) = (command.clone(), false);
    command.args.retain(|word| {
        is_replaced = if is_flag(word) { words.contains(word) } else { is_replaced };
        !is_replaced
    });
    command.args.extend(words);
    command
}

fn is_kept(promise: &str, then: &Judged) -> bool {
    let Ok(plan) = &then.outcome else { return false };
    let (settings, ram) = (&plan.settings, plan.usage.ram);
    let (context, speed) = (then.request.slot_context(settings), then.tokens_per_second().map(speed_in_words));
    let value_after = |start: &str, value: &dyn ToString| {
        promise.split_once(start).is_none_or(|(_, rest)| rest.split([',', ' ']).next() == Some(&value.to_string()))
    };
    let stated = |label: &str, value: &dyn ToString| {
        [" would be ", " would stay "].iter().all(|verb| value_after(&format!(" {label}{verb}"), value))
    };
    (!promise.contains("fits as typed") || plan.changes.is_empty())
        && (!promise.contains("all be on the GPU") || ram.per_token.weights == 0)
        && (!promise.contains(" of weights") || promise.contains(&format!("{} of weights", Size(ram.weights))))
        && stated("context", &context)
        && value_after("a context of ", &context)
        && stated("slots", &settings.slots)
        && stated("batch", &settings.batch)
        && value_after("at about ", &speed.unwrap_or_default())
}
