//! What will become of each model.

use std::rc::Rc;

use super::{Member, Selection, headroom};
use crate::plan::{Knob, Plan, highest};
use crate::request::{Settings, StoredModel};

/// Ollama's default before 0.6.7. A shorter context is not worth a suggestion.
const LEAST_USEFUL_CONTEXT: u64 = 2048;

pub struct Outlook {
    /// Whether this is under a plan. Otherwise it is under the settings as they are.
    pub is_planned: bool,
    /// The names of the models that the request stands for, and of all.
    pub planned: usize,
    pub installed: usize,
    /// The model for whose sake the others' context is shortened.
    pub limits_context: Option<Rc<StoredModel>>,
    /// The server may load the second beside the first, where it does not fit.
    pub crowded: Option<[Rc<StoredModel>; 2]>,
    /// For each model that is in some trouble.
    pub forecasts: Vec<Forecast>,
}

pub struct Forecast {
    pub model: Rc<StoredModel>,
    pub fate: Fate,
    /// The longest context of its own with which it would stay wholly on the GPU.
    pub longest_context: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    OutOfRam {
        need: u64,
        available: u64,
    },
    OutOfVram,
    Spills {
        gpu_layers: u32,
    },
    /// It is on the GPU, or in RAM where there is none, but not with the margin.
    Tight,
}

impl Selection<'_> {
    pub fn outlook(&self, applied: Option<&Plan>) -> Outlook {
        let settings = applied.map_or(&self.loads.asked, |plan| &plan.settings);
        let headroom = applied.and_then(Plan::headroom);
        let lost_margin = |member: &Member| member.wants_margin && !member.keeps_margin;
        let forecast = |member: &Member| {
            let fate = self.fate(member, settings, headroom.unwrap_or(member.headroom));
            let with_margin = Member { keeps_margin: member.wants_margin, ..member.clone() };
            let longest_context = (fate != Fate::Tight).then(|| self.longest_context(member, settings)).flatten();
            let is_trouble = fate != Fate::Tight || self.overflow(&with_margin, settings) > 0;
            is_trouble.then(|| Forecast { model: member.model.clone(), fate, longest_context })
        };
        let in_doubt = self.staying.iter().filter(|member| applied.is_none() || lost_margin(member));
        let names = |members: &[Member]| members.iter().map(|member| member.names.len()).sum::<usize>();
        let shortens = self.staying.len() > 1 && applied.is_some_and(|plan| plan.turns(Knob::Context));
        Outlook {
            is_planned: applied.is_some(),
            planned: names(if self.staying.is_empty() { &self.left_out[..1] } else { &self.staying }),
            installed: names(&self.staying) + names(&self.left_out),
            limits_context: shortens.then(|| self.staying[0].model.clone()),
            crowded: applied.and_then(|_| headroom::pairs(self, settings, headroom).crowded),
            forecasts: self.left_out.iter().chain(in_doubt).filter_map(forecast).collect(),
        }
    }

    fn fate(&self, member: &Member, settings: &Settings, headroom: u64) -> Fate {
        let gpus = &self.loads.gpus;
        let gpu_layers = member.most_layers(settings, |placement| placement.slack(gpus) >= Some(headroom));
        let placement = member.place(settings, gpu_layers);
        let need = placement.usage.ram.resident;
        match self.loads.ram.filter(|ram| need > ram.available) {
            Some(ram) => Fate::OutOfRam { need, available: ram.available },
            None if (member.forced || placement.most_overlooked() > headroom) && !placement.fits(gpus, 0) => {
                Fate::OutOfVram
            }
            None if gpu_layers < member.layers => Fate::Spills { gpu_layers },
            None => Fate::Tight,
        }
    }

    /// With the margin, unless only going without leaves any.
    fn longest_context(&self, member: &Member, settings: &Settings) -> Option<u64> {
        let (step, model) = (self.context_step(), Rc::new(StoredModel { own_context: None, ..(**member).clone() }));
        let longest = |keeps_margin| {
            let member = Member { model: model.clone(), keeps_margin, ..member.clone() };
            let fits = |&context: &u64| self.overflow(&member, &Settings { context, ..settings.clone() }) <= 0;
            let most = member.slot_context(&Settings { context: u64::MAX, ..settings.clone() }) / step;
            highest(most, |steps| Some(steps * step).filter(fits)).filter(|&context| context >= LEAST_USEFUL_CONTEXT)
        };
        longest(member.wants_margin).or_else(|| longest(false))
    }
}
