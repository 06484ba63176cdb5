//! What another plan for the same command would give back, in words.

use std::cmp::Ordering;

use super::{Judged, changes};
use crate::plan::{Knob, Plan};
use crate::request::{Origin, Usage};
use crate::size::Size;

const GAINS_NAMED: usize = 2;
/// What a user can lose beside weights on the GPU and context, dearest first.
const OTHER_LOSSES: [Knob; 11] = [
    Knob::Gpus,
    Knob::CacheToRam,
    Knob::Graphs,
    Knob::Slots,
    Knob::Draft,
    Knob::Projector,
    Knob::Batch,
    Knob::ExpertCache,
    Knob::Cache,
    Knob::DraftCache,
    Knob::LoadedModels,
];

pub struct Gain {
    pub text: String,
    /// Ranks the hints. 1 is no gain; twice the speed is worth as much as four times the context.
    pub worth: f64,
}

impl Gain {
    pub fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        Self { text: reword(self.text), ..self }
    }
}

/// `None` if `other` is better in nothing.
pub fn of(judged: &Judged, other: &Plan) -> Option<Gain> {
    let as_typed = other.changes.is_empty().then(|| "the command fits as typed".to_owned());
    let Ok(now) = &judged.outcome else {
        return Some(Gain { text: as_typed.unwrap_or("it can be made to fit".into()), worth: f64::INFINITY });
    };
    let mut text = as_typed.or_else(|| differences(judged, now, other))?;
    if other.usage.ram.weights != now.usage.ram.weights {
        text += &at_speed(judged, &other.usage);
    }
    Some(Gain { text, worth: worth(judged, now, other) })
}

/// The end of a sentence. It is empty where the speed cannot be known.
pub fn at_speed(judged: &Judged, usage: &Usage) -> String {
    judged.speed(usage).map(|speed| format!(", at about {} tokens/s", changes::speed(speed))).unwrap_or_default()
}

pub fn worth(judged: &Judged, now: &Plan, other: &Plan) -> f64 {
    // The floor is for a tool whose speed is not modelled: its time is 0 while no weights are in RAM.
    let seconds = |plan: &Plan| judged.budget.seconds(&judged.request, &plan.usage).max(1e-3);
    let context = |plan: &Plan| judged.request.slot_context(&plan.settings).max(1) as f64;
    let speed = if other.usage.ram.weights == now.usage.ram.weights { 1.0 } else { seconds(now) / seconds(other) };
    speed * (context(other) / context(now)).sqrt()
}

fn differences(judged: &Judged, now: &Plan, other: &Plan) -> Option<String> {
    let request = &judged.request;
    let (mut gains, mut losses) = (Vec::new(), Vec::new());

    let [was, then] = [now, other].map(|plan| Size(plan.usage.ram.weights));
    match then.0.cmp(&was.0) {
        Ordering::Less if other.usage.ram.per_token.weights == 0 => gains.push("it would all be on the GPU".into()),
        _ if then.to_string() == was.to_string() => {}
        Ordering::Less => gains.push(format!("{then} of weights would be in RAM, not {was}")),
        _ => losses.push(format!("{then} of weights in RAM")),
    }

    let [asked, was, then] = [&request.asked, &now.settings, &other.settings].map(|it| request.slot_context(it));
    match then.cmp(&was) {
        Ordering::Greater if then == asked => gains.push(format!("context would stay {asked}")),
        Ordering::Greater => gains.push(format!("context would be {then}, not {was}")),
        Ordering::Less => losses.push(format!("a context of {then}")),
        Ordering::Equal => {}
    }

    for knob in OTHER_LOSSES {
        let [was, then] = [now, other].map(|plan| changes::of_setting(knob, request, &plan.settings));
        let is_plural = matches!(knob, Knob::Slots | Knob::Gpus | Knob::Graphs | Knob::LoadedModels);
        let label = if is_plural { then.label.into() } else { format!("the {}", then.label) };
        let value = in_prose(&then.to);
        let is_untyped_slots = knob == Knob::Slots && request.allowed.slots == Some(Origin::Default);
        match knob.amount(&other.settings).cmp(&knob.amount(&now.settings)) {
            // Slots that nobody typed only fill what is left, and matter only where nothing else does.
            _ if is_untyped_slots && !gains.is_empty() => {}
            Ordering::Greater if !other.turns(knob) => gains.push(format!("{label} would stay {value}")),
            Ordering::Greater => gains.push(format!("{label} would be {value}, not {}", in_prose(&was.to))),
            Ordering::Less => losses.push(match knob {
                Knob::Slots if value == "1" => "1 slot".into(),
                Knob::Slots | Knob::Gpus | Knob::LoadedModels => format!("{value} {label}"),
                Knob::Batch | Knob::ExpertCache | Knob::Cache | Knob::DraftCache => format!("{label} at {value}"),
                _ => format!("{label} {value}"),
            }),
            Ordering::Equal => {}
        }
    }

    gains.truncate(GAINS_NAMED);
    let price = if losses.is_empty() { String::new() } else { format!(", with {}", losses.join(" and ")) };
    (!gains.is_empty()).then(|| gains.join(", and ") + &price)
}

fn in_prose(value: &str) -> String {
    match value {
        "GPU" | "CPU" => format!("on the {value}"),
        "RAM" => "in RAM".into(),
        _ => value.into(),
    }
}
