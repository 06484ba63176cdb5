//! One request that stands for several models, loaded one at a time.

use std::cell::RefCell;
use std::rc::Rc;

use super::Member;
use crate::plan::{Margin, Policy};
use crate::request::{ModelUse, RamUse, Request, Settings, SharedLoads, Usage, Workload};

/// Its usage is that of the neediest model on each device, so settings that fit it fit every model.
struct Neediest {
    members: Vec<Member>,
    /// The value of `Settings::gpu_layers` that stands for all the layers of each.
    all_layers: u32,
    margin: Margin,
    reserve: u64,
    /// The ladder tries every split and retraces its steps, and each answer costs a placement of every member.
    answers: RefCell<Vec<(Settings, Usage)>>,
}

/// A request to keep every member wholly on the GPU. Its layers are those of the first.
pub(super) fn request(loads: &SharedLoads, members: &[Member], policy: &Policy) -> Request {
    let Policy { margin, reserve, .. } = *policy;
    let layers = members[0].layers;
    let all_layers = if loads.gpus.is_empty() { 0 } else { layers };
    let mut allowed = loads.allowed.clone();
    if !members.iter().any(|member| member.supports_flash) {
        (allowed.flash, allowed.caches) = (false, Vec::new());
    }
    Request {
        asked: Settings { gpu_layers: all_layers, ..loads.asked.clone() },
        allowed,
        gpus: loads.gpus.clone(),
        ram: loads.ram,
        workload: Rc::new(Neediest {
            members: members.to_vec(),
            all_layers,
            margin,
            reserve,
            answers: RefCell::default(),
        }),
        layers,
        rough: members.iter().find_map(|member| Some(format!("{}: {}", member.name(), member.rough.as_ref()?))),
    }
}

impl Workload for Neediest {
    fn usage(&self, settings: &Settings) -> Usage {
        let settings = as_told(settings);
        if let Some((_, usage)) = self.answers.borrow().iter().find(|(asked, _)| *asked == settings) {
            return usage.clone();
        }
        let usages = self.members.iter().map(|member| self.usage_of(member, &settings));
        let mut usage = usages.reduce(|one, other| self.worse(one, &other)).unwrap_or_default();
        // Each model that is loaded has prompt caches of its own.
        let loaded = self.members.len().min(settings.loaded_models.max(1) as usize);
        usage.ram.prompt_cache = usage.ram.prompt_cache.saturating_mul(loaded as u64);
        self.answers.borrow_mut().push((settings, usage.clone()));
        usage
    }

    fn each_model(&self, settings: &Settings) -> Vec<ModelUse> {
        let settings = as_told(settings);
        let alone = |member: &Member| ModelUse {
            name: Some(member.name().into()),
            usage: self.usage_of(member, &settings),
            context: member.slot_context(&settings),
            gpu_layers: self.layers_of(member, &settings),
            layers: member.all_layers,
        };
        self.members.iter().map(alone).collect()
    }
}

/// The server can be told to spread a model, but not how.
fn as_told(settings: &Settings) -> Settings {
    Settings { split: settings.split.as_ref().map(|_| Vec::new()), ..settings.clone() }
}

impl Neediest {
    fn layers_of(&self, member: &Member, settings: &Settings) -> u32 {
        member.layers.saturating_sub(self.all_layers.saturating_sub(settings.gpu_layers))
    }

    fn usage_of(&self, member: &Member, settings: &Settings) -> Usage {
        // The reserve is free memory too, so it counts towards the headroom.
        let headroom = member.least_headroom.saturating_sub(self.reserve);
        let mut usage = member.place(settings, self.layers_of(member, settings)).into_usage(headroom);
        if member.keeps_margin || self.margin == Margin::Exact {
            return usage;
        }
        // The margin multiplies a GPU's share of the file, so a model with no share has no margin.
        usage.gpus.iter_mut().for_each(|used| used.file = 0);
        usage
    }

    fn worse(&self, mut one: Usage, other: &Usage) -> Usage {
        for (ours, theirs) in one.gpus.iter_mut().zip(&other.gpus) {
            // One model may be neediest by the rule and another when itemised; the result answers for both.
            let itemised = ours.itemised().max(theirs.itemised());
            if self.margin.need(theirs) > self.margin.need(ours) {
                *ours = *theirs;
            }
            ours.compute += itemised - ours.itemised();
        }
        let (ours, theirs) = (one.ram, other.ram);
        one.ram = RamUse {
            resident: ours.resident.max(theirs.resident),
            mapped: ours.mapped.max(theirs.mapped),
            prompt_cache: ours.prompt_cache.max(theirs.prompt_cache),
            ..std::cmp::max_by_key(ours, theirs, |ram| ram.weights)
        };
        one
    }
}
