//! Under `-sm none` the model stays on one GPU, but llama-server still makes a driver context on each of the others.

use std::rc::Rc;

use crate::estimate::runtime;
use crate::machine::Gpu;
use crate::request::{GpuSet, GpuUse, Request, Settings, Usage, Workload};

struct WithIdleGpus {
    model: Rc<dyn Workload>,
    split: Option<Vec<f32>>,
    /// Each one's place among all the GPUs, in rising order, and its context.
    idle_gpus: Vec<(usize, u64)>,
}

/// Adds each GPU at its place, in rising order.
pub fn add(mut request: Request, gpus: Vec<(usize, Gpu)>) -> Request {
    if gpus.is_empty() {
        return request;
    }
    let idle_gpus = gpus.iter().map(|(place, gpu)| (*place, runtime::context(gpu))).collect();
    for (place, gpu) in gpus {
        request.gpus.insert(place, gpu);
        request.allowed.fitter.iter_mut().for_each(|fitter| fitter.margins.insert(place, 0));
    }
    request.allowed.split = false;
    let split = request.asked.split.take();
    Request { workload: Rc::new(WithIdleGpus { model: request.workload, split, idle_gpus }), ..request }
}

impl Workload for WithIdleGpus {
    fn usage(&self, settings: &Settings) -> Usage {
        let mut usage =
            self.model.usage(&Settings { split: self.split.clone(), unused_gpus: GpuSet::NONE, ..settings.clone() });
        for &(place, runtime) in &self.idle_gpus {
            let runtime = if settings.unused_gpus.has(place) { 0 } else { runtime };
            usage.gpus.insert(place, GpuUse { runtime, ..GpuUse::default() });
        }
        usage
    }

    fn is_from_engine(&self) -> bool {
        self.model.is_from_engine()
    }
}
