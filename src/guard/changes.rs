//! A plan's changes, in words.

use std::fmt;

use super::Judged;
use crate::plan::{self, Knob, Plan};
use crate::request::{CacheTypes, Flash, Settings};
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
        plan::Change::Setting(knob) => of_setting(knob, &judged.request.asked, &plan.settings),
        plan::Change::Pin => change("pin", "placement", "auto-fit", "fixed"),
        plan::Change::Handover(_) => change("fitter", "placement", "all on GPU", "auto-fit"),
        plan::Change::Headroom { from, to } => {
            change(if to <= from { "pin" } else { "headroom" }, "VRAM left free", Size(from), Size(to))
        }
    }
}

pub(super) fn of_setting(knob: Knob, from: &Settings, to: &Settings) -> Change {
    let value = |setting, label, show: fn(&Settings) -> String| change(setting, label, show(from), show(to));
    match knob {
        Knob::Share => {
            value("share", "share of VRAM", |s| format!("{}%", (s.share.unwrap_or(100.0) * 100.0).round() / 100.0))
        }
        Knob::Split => value("split", "split", |s| s.split.as_deref().map_or("automatic".into(), split)),
        Knob::Flash => value("flash", "flash attention", |s| flash(s.flash).into()),
        Knob::LoadedModels => value("models", "models loaded", |s| s.loaded_models.to_string()),
        Knob::Cache => value("kv", "KV cache", |s| cache(s.cache)),
        Knob::ExpertCache => {
            value("expert-cache", "expert cache", |s| Size(u64::from(s.expert_cache_mib) * MIB).to_string())
        }
        Knob::Experts => value("experts", "expert layers on CPU", |s| s.cpu_experts.to_string()),
        Knob::Batch => value("batch", "batch", |s| s.batch.to_string()),
        Knob::Context => value("ctx", "context", |s| s.context.to_string()),
        Knob::Projector => change("projector", "projector", "GPU", "CPU"),
        Knob::Graphs => change("graphs", "CUDA graphs", "on", "off"),
        Knob::Slots => value("slots", "slots", |s| s.slots.to_string()),
        Knob::Layers => value("layers", "GPU layers", |s| s.gpu_layers.to_string()),
        Knob::CacheToRam => change("kv-place", "KV cache", "GPU", "RAM"),
        Knob::Offload => value("offload", "weights in RAM", |s| format!("{} GiB", s.offloaded_gib)),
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
