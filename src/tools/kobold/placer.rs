//! Who decides how many layers go to the GPU: the command, autofit, or KoboldCpp's rule of thumb.

use anyhow::Result;

use super::engine::{self, KoboldWorkload};
use super::options::Options;
use super::release::Release;
use super::side::{self, SideModels};
use crate::estimate::ggml::Load;
use crate::machine::Vendor;
use crate::request::{Fitter, Settings, USUAL_FIT_MARGIN, Workload};
use crate::size::{GIB, MIB};

pub enum Placer {
    Command,
    Autofit(Autofit),
    /// Left alone only where it is sure to put every layer on the GPU.
    RuleOfThumb(RuleOfThumb),
}

pub struct Autofit {
    /// `--autofit` is on, so a layer count would be discarded.
    pub is_forced: bool,
    /// What it leaves free on the first GPU, and whether that can be changed. The others' is fixed.
    pub padding: u64,
    takes_padding: bool,
    /// What KoboldCpp adds to the padding for side models, and for a projector on the GPU.
    side: u64,
    projector: u64,
    projector_stays_counted: bool,
}

#[derive(Clone, Copy)]
pub struct RuleOfThumb {
    /// The memory of the smallest GPU, less all that the rule sets aside.
    room: f64,
    file: f64,
    blocks: f64,
    kv_heads: f64,
    head_size: f64,
}

impl Placer {
    pub fn of(options: &Options, load: &Load, side: &SideModels) -> Result<Self> {
        let release = options.release;
        let is_forced = options.is_on("autofit");
        // On a Mac, and with `--usecpu`, KoboldCpp does not compute a layer count.
        let is_plain = load.gpus.iter().any(|gpu| gpu.vendor == Vendor::Apple) || options.is_on("usecpu");
        if load.gpus.is_empty() || !is_forced && (is_plain || engine::layers(options, "gpulayers")?.is_some()) {
            return Ok(Self::Command);
        }
        let projector = load.projector.as_ref().map_or(0, |projector| side::usual_allowance(projector.file_bytes));
        if !is_forced && !engine::autofits(options)? {
            return Ok(Self::RuleOfThumb(RuleOfThumb::new(load, side.set_aside + projector)));
        }
        // The implicit autofit ignores a padding.
        let padding = options.number("autofitpadding", 0..=u32::MAX.into())?.filter(|_| is_forced);
        Ok(Self::Autofit(Autofit {
            is_forced,
            padding: padding.map_or(USUAL_FIT_MARGIN, |mib| mib as u64 * MIB),
            takes_padding: options.offers("autofitpadding"),
            side: side.set_aside,
            projector,
            projector_stays_counted: release < Release::MEASURES_PROJECTOR,
        }))
    }

    pub fn rule_of_thumb(&self) -> Option<RuleOfThumb> {
        if let Self::RuleOfThumb(rule_of_thumb) = self { Some(*rule_of_thumb) } else { None }
    }

    /// Autofit as the ladder sees it.
    pub fn fitter(&mut self, engine: &KoboldWorkload, asked: &Settings) -> Option<Fitter> {
        let Self::Autofit(autofit) = self else { return None };
        let usage = |projector_on_gpu| engine.usage(&Settings { projector_on_gpu, ..asked.clone() });
        let with_projector = usage(true).gpus;
        if !autofit.projector_stays_counted {
            autofit.projector = with_projector[0].itemised().saturating_sub(usage(false).gpus[0].itemised());
        }
        let mut margins = vec![USUAL_FIT_MARGIN; with_projector.len()];
        let [with, without] =
            [true, false].map(|projector_on_gpu| autofit.added(&Settings { projector_on_gpu, ..asked.clone() }));
        margins[0] = autofit.padding + without;
        Some(Fitter {
            margins,
            projector_margin: with - without,
            margins_are_typed: false,
            adjustable_gpus: autofit.takes_padding.into(),
            places_layers: true,
            shortens_context: false,
            is_forced: autofit.is_forced,
        })
    }
}

impl Autofit {
    /// What KoboldCpp itself adds to the padding.
    pub fn added(&self, settings: &Settings) -> u64 {
        let projector = if settings.projector_on_gpu || self.projector_stays_counted { self.projector } else { 0 };
        (self.side + projector).next_multiple_of(MIB)
    }
}

/// `autoset_gpu_layers` in `koboldcpp.py`. Each factor is the most cautious that any release has had.
impl RuleOfThumb {
    fn new(load: &Load, set_aside: u64) -> Self {
        let free = load.gpus.iter().map(|gpu| gpu.free).min().unwrap_or(0);
        let blocks = &load.model.blocks;
        Self {
            room: free as f64 - set_aside as f64 - 1.5 * GIB as f64,
            file: load.model.file_bytes as f64,
            blocks: blocks.len() as f64,
            kv_heads: blocks.iter().map(|block| block.kv_heads).max().unwrap_or(0) as f64,
            head_size: blocks.iter().map(|block| block.key_size.max(block.value_size)).fold(128, u64::max) as f64,
        }
    }

    /// The rule ignores a quantised cache, sliding windows, and experts in RAM.
    pub fn takes_every_layer(&self, settings: &Settings) -> bool {
        let for_each_head = 4.0 * self.blocks * self.head_size * settings.context as f64;
        let compute = 1.55 * for_each_head * f64::from(settings.batch.max(512)) / 128.0;
        let model = self.file + 1.15 * for_each_head * self.kv_heads;
        (self.room - compute) / model * self.blocks >= self.blocks + 1.0
    }
}
