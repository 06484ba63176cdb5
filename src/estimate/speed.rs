//! How long one generated token takes: what it reads on each device, over that device's bandwidth, and a little for
//! each layer on a GPU. `docs/speed.md` gives the method and its errors.

use crate::machine::Gpu;
use crate::machine::cards::GB;
use crate::request::{Reads, Usage};

/// Two channels of DDR5-4000: the middle one of the three speeds that the published rows name.
pub const USUAL_RAM_BANDWIDTH: u64 = 64 * GB;
/// An RTX 3070's or a 5060 Ti's. It serves only to compare plans for a card of unknown speed.
const USUAL_GPU_BANDWIDTH: u64 = 448 * GB;

#[derive(Clone, Copy, Debug)]
pub struct SpeedModel {
    /// The fractions of the nominal bandwidth that are reached.
    pub gpu_efficiency: f64,
    pub ram_efficiency: f64,
    /// Seconds to launch one layer's kernels on a GPU.
    pub dense_layer: f64,
    pub expert_layer: f64,
}

impl SpeedModel {
    /// Fitted to `tests/fixtures/speed/published.jsonl`.
    pub const FITTED: Self =
        Self { gpu_efficiency: 0.75, ram_efficiency: 0.5, dense_layer: 15e-6, expert_layer: 68e-6 };

    /// Usual figures stand in for what is not known, so this can compare any two plans but is not for showing.
    pub fn seconds(self, usage: &Usage, gpus: &[Gpu], ram_bandwidth: Option<u64>) -> f64 {
        let reading = |reads: Reads, bandwidth: u64| (reads.weights as f64 + reads.cache as f64) / bandwidth as f64;
        let on_gpus = usage.gpus.iter().zip(gpus).map(|(used, gpu)| {
            let reads = used.per_token;
            reading(reads, gpu.bandwidth.unwrap_or(USUAL_GPU_BANDWIDTH)) / self.gpu_efficiency
                + f64::from(reads.dense_layers) * self.dense_layer
                + f64::from(reads.expert_layers) * self.expert_layer
        });
        let in_ram = reading(usage.ram.per_token, ram_bandwidth.unwrap_or(USUAL_RAM_BANDWIDTH)) / self.ram_efficiency;
        on_gpus.sum::<f64>() + in_ram
    }

    /// `None` where it cannot be known. Only beside a GPU of known speed may the RAM's be assumed.
    pub fn tokens_per_second(self, usage: &Usage, gpus: &[Gpu], ram_bandwidth: Option<u64>) -> Option<f64> {
        let working: Vec<_> = usage.gpus.iter().zip(gpus).filter(|(used, _)| used.per_token.weights > 0).collect();
        let is_known = match working.is_empty() {
            true => ram_bandwidth.is_some() && usage.ram.per_token.weights > 0,
            false => working.iter().all(|(_, gpu)| gpu.bandwidth.is_some()),
        };
        (is_known && usage.ram.per_token.tells_speed).then(|| 1.0 / self.seconds(usage, gpus, ram_bandwidth))
    }
}
