//! A plan's changes, in words.

use std::fmt;

use crate::guard::Judged;
use crate::plan::{Knob, Plan};
use crate::request::{CacheTypes, Flash, Settings};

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
    let with_spelling = |mut change: Change, knob| {
        let spelled = judged.rewrite.spellings.iter().find(|(spelled, _)| *spelled == knob);
        change.written = spelled.map(|(_, words)| words.clone()).unwrap_or_default();
        change
    };
    plan.changes.iter().map(|&knob| with_spelling(describe(knob, judged, plan), knob)).collect()
}

pub fn describe(knob: Knob, judged: &Judged, plan: &Plan) -> Change {
    let change = |setting, label, from: &str, to: &str| Change {
        setting,
        label,
        from: from.into(),
        to: to.into(),
        written: String::new(),
    };
    let value = |setting, label, show: fn(&Settings) -> String| {
        change(setting, label, &show(&judged.job.request.asked), &show(&plan.settings))
    };
    match knob {
        Knob::Share => {
            value("share", "share of VRAM", |s| format!("{}%", (s.share.unwrap_or(100.0) * 100.0).round() / 100.0))
        }
        Knob::Split => value("split", "split", |s| s.split.as_deref().map_or("automatic".into(), split)),
        Knob::Flash => value("flash", "flash attention", |s| flash(s.flash).into()),
        Knob::LoadedModels => value("models", "models loaded", |s| s.loaded_models.to_string()),
        Knob::Cache => value("kv", "KV cache", |s| cache(s.cache)),
        Knob::Experts => value("experts", "expert layers on CPU", |s| s.cpu_experts.to_string()),
        Knob::Batch => value("batch", "batch", |s| s.batch.to_string()),
        Knob::Context => value("ctx", "context", |s| s.context.to_string()),
        Knob::Projector => change("projector", "projector", "GPU", "CPU"),
        Knob::Graphs => change("graphs", "CUDA graphs", "on", "off"),
        Knob::Slots => value("slots", "slots", |s| s.slots.to_string()),
        Knob::Layers => value("layers", "GPU layers", |s| s.gpu_layers.to_string()),
        Knob::CacheToRam => change("kv-place", "KV cache", "GPU", "RAM"),
        Knob::Offload => value("offload", "weights in RAM", |s| format!("{} GiB", s.offloaded_gib)),
        Knob::Headroom => change("headroom", "headroom", &format!("{}'s own", judged.tool.name), "wider"),
        Knob::Pin => change("pin", "auto-fit", "on", "held to this plan"),
        Knob::Fitter => change("fitter", "placement", "all on GPU", "auto-fit"),
    }
}

fn split(shares: &[f32]) -> String {
    shares.iter().map(f32::to_string).collect::<Vec<_>>().join(":")
}

pub fn flash(flash: Flash) -> &'static str {
    match flash {
        Flash::Off => "off",
        Flash::Auto => "auto",
        Flash::On => "on",
    }
}

pub fn cache(CacheTypes { key, value }: CacheTypes) -> String {
    if key == value { key.name.into() } else { format!("{}/{}", key.name, value.name) }
}
