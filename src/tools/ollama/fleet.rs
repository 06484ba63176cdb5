//! Several models under one set of settings, loaded one at a time.

use std::cell::RefCell;
use std::rc::Rc;

use super::runner::Runner;
use super::server::Server;
use crate::estimate::{GpuUse, RamUse, Usage, Workload};
use crate::plan::Margin;
use crate::request::{CacheType, ContextLever, Flash, Levers, Origin, Request, Settings};
use crate::tools::ggml::CONTEXT_STEP;

/// Its usage is that of the neediest model on each device, so settings that fit it fit every model.
struct Fleet {
    members: Vec<Rc<Runner>>,
    /// The value of `Settings::gpu_layers` that stands for all the layers of each.
    all_layers: u32,
    margin: Margin,
    /// The ladder tries every split and retraces its steps, and each answer costs a placement of every member.
    answers: RefCell<Vec<(Settings, Usage)>>,
}

/// The smaller cache types that every one of `runners` still loads with.
pub fn tolerated_caches(runners: &[Rc<Runner>]) -> Vec<CacheType> {
    let tolerated = |kind: &CacheType| runners.iter().all(|runner| runner.tolerates(*kind));
    [CacheType::Q8_0, CacheType::Q4_0].into_iter().filter(tolerated).collect()
}

/// A request to keep every member wholly on the GPU. Its layers are those of the first.
pub fn request(server: &Server, members: &[Rc<Runner>], caches: &[CacheType], margin: Margin) -> Request {
    let layers = members.first().map_or(0, |first| first.layers);
    let asked = Settings { gpu_layers: if server.gpus.is_empty() { 0 } else { layers }, ..server.settings.clone() };
    let flash_helps = members.iter().any(|member| member.supports_flash());
    let levers = Levers {
        split: asked.split.is_none(),
        flash: asked.flash == Flash::Auto && flash_helps,
        context: Some(ContextLever { origin: server.context_origin, divided: false, step: CONTEXT_STEP }),
        slots: Some(Origin::Typed),
        caches: if flash_helps { caches.to_vec() } else { Vec::new() },
        caches_need_flash: true,
        ..Levers::default()
    };
    Request {
        workload: Box::new(Fleet {
            members: members.to_vec(),
            all_layers: asked.gpu_layers,
            margin,
            answers: RefCell::default(),
        }),
        asked,
        levers,
        gpus: server.gpus.clone(),
        ram: server.ram,
        layers,
        rough: members.iter().find_map(|member| member.rough()),
    }
}

impl Workload for Fleet {
    fn usage(&self, settings: &Settings) -> Usage {
        // Ollama can be told to spread a model, but not how.
        let settings = Settings { split: settings.split.as_ref().map(|_| Vec::new()), ..settings.clone() };
        if let Some((_, usage)) = self.answers.borrow().iter().find(|(asked, _)| *asked == settings) {
            return usage.clone();
        }
        let usages = self.members.iter().map(|member| self.usage_of(member, &settings));
        let usage = usages.reduce(|one, other| self.worse(one, &other)).unwrap_or_default();
        self.answers.borrow_mut().push((settings, usage.clone()));
        usage
    }
}

impl Fleet {
    fn usage_of(&self, member: &Runner, settings: &Settings) -> Usage {
        let moved = self.all_layers.saturating_sub(settings.gpu_layers);
        let mut usage = member.place(settings, member.layers.saturating_sub(moved)).into_usage(member.least_headroom());
        if !member.keeps_margin.get() {
            usage.gpus.iter_mut().for_each(|used| used.file = 0);
        }
        usage
    }

    fn worse(&self, mut one: Usage, other: &Usage) -> Usage {
        for (ours, theirs) in one.gpus.iter_mut().zip(&other.gpus) {
            // One model may be neediest by the rule and another when itemised; the result answers for both.
            let itemised = ours.itemised().max(theirs.itemised());
            if self.need(theirs) > self.need(ours) {
                *ours = *theirs;
            }
            ours.compute += itemised - ours.itemised();
        }
        let (ours, theirs) = (one.ram, other.ram);
        one.ram =
            RamUse { resident: ours.resident.max(theirs.resident), mapped: ours.mapped.max(theirs.mapped), ..ours };
        one
    }

    fn need(&self, used: &GpuUse) -> u64 {
        match self.margin {
            Margin::Factor(factor) => {
                used.itemised().max(used.cache.saturating_add((used.file as f64 * factor) as u64))
            }
            Margin::Exact => used.itemised(),
        }
    }
}
