//! The phrases that say what will run: where the weights are, what context a request gets, and how fast.

use crate::guard::{Judged, changes};
use crate::plan::{Knob, Plan};
use crate::request::{ModelUse, Request, Settings};
use crate::size::Size;

pub fn device(request: &Request, gpu: Option<usize>) -> String {
    match gpu {
        None => "RAM".into(),
        Some(index) if request.gpus.len() == 1 => request.gpus[index].name.clone(),
        Some(index) => format!("{} (#{index})", request.gpus[index].name),
    }
}

pub fn placement(request: &Request, settings: &Settings, model: &ModelUse) -> String {
    let (gpus, ram) = (&model.usage.gpus, model.usage.ram);
    let holding: Vec<_> = (0..gpus.len()).filter(|&gpu| gpus[gpu].weights > 0).collect();
    let gpus = match (gpus.len(), &holding[..]) {
        _ if !model.usage.uses_a_gpu() && ram.mapped == 0 => return "no GPU in use".into(),
        _ if !model.usage.uses_a_gpu() => {
            return format!("{} of weights mapped from disk, no GPU in use", Size(ram.mapped));
        }
        (1, _) | (_, []) => "the GPU".into(),
        (_, &[only]) => device(request, Some(only)),
        _ => format!("{} GPUs", holding.len()),
    };
    let (on_gpu, all, in_ram) = (model.gpu_layers, model.layers, Size(ram.weights));
    let is_draft_alone = !settings.draft_on_gpu && settings.cpu_experts + settings.cpu_feed_forward == 0;
    match (on_gpu < all, ram.per_token.weights > 0 && !is_draft_alone) {
        (true, _) => format!("{on_gpu} of {all} layers on {gpus}, {in_ram} of weights in RAM"),
        (false, true) => format!("{all} layers on {gpus}, but {in_ram} of their weights in RAM"),
        (false, false) => format!("all {all} layers on {gpus}"),
    }
}

pub fn context(judged: &Judged, settings: &Settings, model: &ModelUse) -> String {
    match judged.request.context_parts(settings) {
        1 => format!("context {}", model.context),
        slots => format!("context {} for each of {slots} slots", model.context),
    }
}

/// The end of a sentence about a plan that leaves weights in RAM. Otherwise it is empty.
pub fn speed(judged: &Judged, plan: &Plan, model: &ModelUse) -> String {
    let request = &judged.request;
    let Some(tokens) = judged.speed(&model.usage).filter(|_| model.usage.ram.per_token.weights > 0) else {
        return String::new();
    };
    let unmoved = Knob::all_taken_from(
        &[Knob::Experts, Knob::FeedForward, Knob::Layers, Knob::Gpus],
        &request.asked,
        &plan.settings,
    );
    let whole = plan.moves_weights().then(|| judged.speed(&request.workload.usage(&unmoved))).flatten();
    let whole = whole.map(|tokens| format!("; {} if it all fitted", changes::speed(tokens))).unwrap_or_default();
    format!(", at about {} tokens/s{whole}", changes::speed(tokens))
}
