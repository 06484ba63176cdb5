//! What a load runs with: the command's flags, over the model's saved settings, over the app's defaults.

use anyhow::{Context, Result};

use super::home::{Home, Saved};
use crate::model::Model;
use crate::request::{CacheType, CacheTypes, Flash, MAX_BATCH, MAX_CONTEXT, MAX_SLOTS, Origin, Settings};
use crate::tools::argparse::Parsed;
use crate::tools::ggml::DEFAULT_BATCH;

/// The app's defaults where nothing is saved. The slots are documented; the context is assumed.
const DEFAULT_CONTEXT: u64 = 4096;
const DEFAULT_SLOTS: u64 = 4;

/// The settings, and whether the user chose the context.
pub fn asked(parsed: &Parsed, saved: &Saved, home: &Home, model: &Model) -> Result<(Settings, Origin)> {
    let number = |key| saved.get(key).as_u64();
    let chosen_context = typed(parsed, "--context-length", MAX_CONTEXT)?.or(number("contextLength"));
    let default_context = home.default_context.unwrap_or(DEFAULT_CONTEXT).min(model.trained_context);
    let slots = typed(parsed, "--parallel", MAX_SLOTS.into())?.or(number("numParallelSessions"));
    let batch =
        number("llama.physicalBatchSize").or(number("llama.evalBatchSize").map(|size| size.min(DEFAULT_BATCH.into())));
    let cache = |key| saved.get(key).as_str().and_then(CacheType::named).unwrap_or(CacheType::F16);
    let saved_ratio = saved.get("llama.acceleration.offloadRatio");
    let ratio = match parsed.last("--gpu").map(|given| given.values[0].to_string_lossy()) {
        Some(text) => Some(ratio(&text).with_context(|| format!("`--gpu {text}` is not off, max, or from 0 to 1"))?),
        None => saved_ratio.as_f64().or(saved_ratio.as_str().and_then(ratio)),
    };
    let experts = saved.get("numCpuExpertLayersRatio").as_f64().unwrap_or(0.0).clamp(0.0, 1.0);
    let settings = Settings {
        context: chosen_context.unwrap_or(default_context).clamp(1, MAX_CONTEXT),
        slots: slots.unwrap_or(DEFAULT_SLOTS).clamp(1, MAX_SLOTS.into()) as u32,
        cache: CacheTypes { key: cache("llama.kCacheQuantizationType"), value: cache("llama.vCacheQuantizationType") },
        flash: if saved.get("llama.flashAttention") == false { Flash::Off } else { Flash::Auto },
        batch: batch.unwrap_or(DEFAULT_BATCH.into()).clamp(1, MAX_BATCH.into()) as u32,
        // How the app rounds is not known, so each share is rounded towards more on the GPU.
        gpu_layers: ((ratio.unwrap_or(1.0) * f64::from(model.layers) - 1e-9).ceil() as u32).min(model.layers),
        cpu_experts: (experts * f64::from(model.expert_blocks)) as u32,
        cache_on_gpu: saved.get("offloadKVCacheToGpu") != false,
        ..Settings::default()
    };
    Ok((settings, if chosen_context.is_some() { Origin::Typed } else { Origin::Default }))
}

fn typed(parsed: &Parsed, flag: &str, most: u64) -> Result<Option<u64>> {
    let Some(given) = parsed.last(flag) else { return Ok(None) };
    let text = given.values[0].to_string_lossy();
    // JavaScript reads `1e5` and `4096.0` as whole numbers.
    let number = text.trim().parse::<f64>().ok().filter(|number| number.fract() == 0.0);
    let number = number.map(|number| number as u64).filter(|number| (1..=most).contains(number));
    number.map(Some).with_context(|| format!("`{} {text}` is not from 1 to {most}", given.spelling))
}

fn ratio(text: &str) -> Option<f64> {
    match text.trim().to_lowercase().as_str() {
        "off" => Some(0.0),
        "max" => Some(1.0),
        number => number.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)),
    }
}

/// A value of `--gpu` that gives no more than `on_gpu` layers, however the app rounds.
pub fn ratio_for(on_gpu: u32, layers: u32) -> String {
    match u64::from(on_gpu) * 1000 / u64::from(layers.max(1)) {
        0 => "off".into(),
        thousandths => (thousandths as f64 / 1000.0).to_string(),
    }
}
