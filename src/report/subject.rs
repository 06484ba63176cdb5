//! The model whose figures a line shows. Where several share the settings, their joint usage is no single one's.

use crate::guard::Judged;
use crate::request::{ModelUse, Settings, Usage};

/// The neediest on one GPU, or with `None` in RAM. `usage` is that of `settings`.
pub fn on_device(judged: &Judged, settings: &Settings, usage: &Usage, gpu: Option<usize>) -> ModelUse {
    neediest(judged, settings, usage, |usage| need_on(judged, usage, gpu))
}

/// The neediest on all GPUs together, or in RAM where there is none.
pub fn overall(judged: &Judged, settings: &Settings, usage: &Usage) -> ModelUse {
    let counts = |usage: &Usage| usage.uses_a_gpu() || usage.gpus.is_empty();
    neediest(judged, settings, usage, |usage| if counts(usage) { total_need(judged, usage) } else { 0 })
}

pub fn need_on(judged: &Judged, usage: &Usage, gpu: Option<usize>) -> u64 {
    gpu.map_or_else(|| judged.budget.ram_need(usage), |gpu| judged.budget.need(gpu, &usage.gpus[gpu]))
}

pub fn total_need(judged: &Judged, usage: &Usage) -> u64 {
    match usage.gpus.len() {
        _ if !usage.uses_a_gpu() => need_on(judged, usage, None),
        gpus => (0..gpus).map(|gpu| need_on(judged, usage, Some(gpu))).fold(0, u64::saturating_add),
    }
}

fn neediest(judged: &Judged, settings: &Settings, usage: &Usage, need: impl Fn(&Usage) -> u64) -> ModelUse {
    let request = &judged.request;
    let models = request.workload.each_model(settings);
    let is_only = models.len() == 1;
    match models.into_iter().rev().max_by_key(|model| need(&model.usage)) {
        // A plan that leaves the layers to a fitter has a usage that its settings do not tell.
        Some(model) if is_only => ModelUse { usage: usage.clone(), ..model },
        Some(model) => model,
        None => ModelUse {
            name: None,
            usage: usage.clone(),
            context: request.slot_context(settings),
            gpu_layers: settings.gpu_layers,
            layers: request.layers,
        },
    }
}
