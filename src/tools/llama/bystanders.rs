//! Under `-sm none` the model stays on one GPU, but llama-server still makes a driver context on each of the others.

use crate::estimate::{GpuUse, Usage, Workload, runtime};
use crate::machine::Gpu;
use crate::request::{Request, Settings};

struct WithBystanders {
    model: Box<dyn Workload>,
    split: Option<Vec<f32>>,
    /// Each one's place among all the GPUs, in rising order, and its context.
    bystanders: Vec<(usize, u64)>,
}

/// Adds each GPU at its place, in rising order.
pub fn add(mut request: Request, gpus: Vec<(usize, Gpu)>) -> Request {
    if gpus.is_empty() {
        return request;
    }
    let bystanders = gpus.iter().map(|(place, gpu)| (*place, runtime::context(gpu))).collect();
    for (place, gpu) in gpus {
        request.gpus.insert(place, gpu);
        request.levers.fitter.iter_mut().for_each(|fitter| fitter.margins.insert(place, 0));
    }
    request.levers.split = false;
    let split = request.asked.split.take();
    Request { workload: Box::new(WithBystanders { model: request.workload, split, bystanders }), ..request }
}

impl Workload for WithBystanders {
    fn usage(&self, settings: &Settings) -> Usage {
        let mut usage = self.model.usage(&Settings { split: self.split.clone(), ..settings.clone() });
        for &(place, runtime) in &self.bystanders {
            usage.gpus.insert(place, GpuUse { runtime, ..GpuUse::default() });
        }
        usage
    }
}
