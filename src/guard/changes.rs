//! A plan's changes, in words.

use std::fmt;

use super::Judged;
use crate::plan::{self, Knob, Plan};
use crate::request::{CacheTypes, Flash, Request, Settings};
use crate::size::{MIB, Size};

#[derive(serde::Serialize)]
pub struct Change {
    /// The name for scripts; where `--keep` has one, the same.
    pub setting: &'static str,
    #[serde(skip)]
    pub label: &'static str,
    pub from: String,
    pub to: String,
    /// How it is written in the tool's terms.
    pub written: String,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} → {}", self.label, self.from, self.to)
    }
}

pub fn of(judged: &Judged) -> Vec<Change> {
    let Ok(plan) = &judged.outcome else { return Vec::new() };
    let with_spelling = |(change, written): (&plan::Change, &String)| Change {
        written: written.clone(),
        ..of_change(change, judged, plan)
    };
    plan.changes.iter().zip(&judged.rewrite.spellings).map(with_spelling).collect()
}

fn change(setting: &'static str, label: &'static str, from: impl ToString, to: impl ToString) -> Change {
    Change { setting, label, from: from.to_string(), to: to.to_string(), written: String::new() }
}

fn of_change(planned: &plan::Change, judged: &Judged, plan: &Plan) -> Change {
    match *planned {
        plan::Change::Setting(knob) => of_setting(knob, &judged.request, &plan.settings),
        plan::Change::Pin => change("pin", "placement", "auto-fit", "fixed"),
        plan::Change::Handover(_) => change("fitter", "placement", "all on GPU", "auto-fit"),
        plan::Change::Headroom { from, to } => {
            change(if to <= from { "pin" } else { "headroom" }, "VRAM left free", Size(from), Size(to))
        }
    }
}

pub(super) fn of_setting(knob: Knob, request: &Request, to: &Settings) -> Change {
    let from = &request.asked;
    let value = |setting, label, show: fn(&Settings) -> String| change(setting, label, show(from), show(to));
    match knob {
        Knob::Share => {
            value("share", "share of VRAM", |s| format!("{}%", (s.share.unwrap_or(100.0) * 100.0).round() / 100.0))
        }
        Knob::Split => value("split", "split", |s| s.split.as_deref().map_or("automatic".into(), split)),
        Knob::Flash => value("flash", "flash attention", |s| flash(s.flash).into()),
        Knob::LoadedModels => value("models", "models loaded", |s| s.loaded_models.to_string()),
        Knob::Cache => value("kv", "KV cache", |s| cache(s.cache)),
        Knob::ExpertCache => value("expert-cache", "expert cache", |s| mib(s.expert_cache_mib)),
        Knob::Experts => value("experts", "expert layers on CPU", |s| s.cpu_experts.to_string()),
        Knob::Batch => value("batch", "batch", |s| s.batch.to_string()),
        Knob::Context => value("ctx", "context", |s| s.context.to_string()),
        Knob::Projector => value("projector", "projector", |s| device(s.projector_on_gpu)),
        Knob::Draft => value("draft", "draft model", |s| device(s.draft_on_gpu)),
        Knob::DraftCache => {
            value("draft-kv", "draft's KV cache", |s| if s.small_draft_cache { "q8_0" } else { "f16" }.into())
        }
        Knob::FeedForward => value("feed-forward", "feed-forward layers on CPU", |s| s.cpu_feed_forward.to_string()),
        Knob::PromptCache => value("prompt-cache", "prompt cache", |s| mib(s.prompt_cache_mib)),
        Knob::Checkpoints => value("checkpoints", "checkpoints", |s| s.checkpoints.to_string()),
        Knob::Gpus => change("gpus", "GPUs in use", request.gpus.len(), to.unused_gpus.others(&request.gpus).count()),
        Knob::Graphs => value("graphs", "CUDA graphs", |s| if s.graphs { "on" } else { "off" }.into()),
        Knob::Slots => value("slots", "slots", |s| s.slots.to_string()),
        Knob::Layers => value("layers", "GPU layers", |s| s.gpu_layers.to_string()),
        Knob::CacheToRam => value("kv-place", "KV cache", |s| if s.cache_on_gpu { "GPU" } else { "RAM" }.into()),
        Knob::Offload => value("offload", "weights in RAM", |s| format!("{} GiB", s.offloaded_gib)),
    }
}

fn mib(count: u32) -> String {
    Size(u64::from(count) * MIB).to_string()
}

fn device(on_gpu: bool) -> String {
    if on_gpu { "GPU" } else { "CPU" }.into()
}

/// Tokens a second, with no more digits than a prediction deserves.
pub fn speed(tokens: f64) -> String {
    match tokens {
        ..2.95 => format!("{:.1}", tokens.max(0.1)),
        ..100.0 => format!("{tokens:.0}"),
        _ => format!("{:.0}", (tokens / 10.0).round() * 10.0),
    }
}

fn split(shares: &[f32]) -> String {
    shares.iter().map(f32::to_string).collect::<Vec<_>>().join(":")
}

fn flash(flash: Flash) -> &'static str {
    match flash {
        Flash::Off => "off",
        Flash::Auto => "auto",
        Flash::On => "on",
    }
}

pub fn cache(CacheTypes { key, value }: CacheTypes) -> String {
    if key == value { key.name.into() } else { format!("{}/{}", key.name, value.name) }
}
