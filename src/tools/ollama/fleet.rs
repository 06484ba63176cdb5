//! Several models under one set of settings, loaded one at a time.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;

use super::runner::Runner;
use super::server::Server;
use crate::plan::Margin;
use crate::request::{
    AllowedChanges, Alone, CacheType, ContextLimits, Flash, Lineup, Origin, RamUse, Request, Settings, Usage, Workload,
};
use crate::tools::ggml::CONTEXT_STEP;

/// A model, and the terms on which it is planned for.
#[derive(Clone)]
pub struct Member {
    pub runner: Rc<Runner>,
    /// False for one that cannot leave the margin free.
    pub keeps_margin: bool,
}

impl Deref for Member {
    type Target = Runner;

    fn deref(&self) -> &Runner {
        &self.runner
    }
}

/// Its usage is that of the neediest model on each device, so settings that fit it fit every model.
struct Fleet {
    members: Vec<Member>,
    /// The names of all models, members or not.
    installed: usize,
    /// The value of `Settings::gpu_layers` that stands for all the layers of each.
    all_layers: u32,
    margin: Margin,
    /// The ladder tries every split and retraces its steps, and each answer costs a placement of every member.
    answers: RefCell<Vec<(Settings, Usage)>>,
}

/// The smaller cache types that every one of `runners` still loads with.
pub fn tolerated_caches(runners: &[Runner]) -> Vec<CacheType> {
    let tolerated = |kind: &CacheType| runners.iter().all(|runner| runner.tolerates(*kind));
    [CacheType::Q8_0, CacheType::Q4_0].into_iter().filter(tolerated).collect()
}

/// A request to keep every member wholly on the GPU. Its layers are those of the first.
pub fn request(server: &Server, members: &[Member], installed: usize, caches: &[CacheType], margin: Margin) -> Request {
    let layers = members.first().map_or(0, |first| first.layers);
    let asked = Settings { gpu_layers: if server.gpus.is_empty() { 0 } else { layers }, ..server.settings.clone() };
    let flash_helps = members.iter().any(|member| member.supports_flash());
    let allowed = AllowedChanges {
        split: asked.split.is_none(),
        flash: asked.flash == Flash::Auto && flash_helps,
        context: Some(ContextLimits { origin: server.context_origin, divided: false, step: CONTEXT_STEP }),
        slots: Some(Origin::Typed),
        caches: if flash_helps { caches.to_vec() } else { Vec::new() },
        caches_need_flash: true,
        ..AllowedChanges::default()
    };
    Request {
        workload: Box::new(Fleet {
            members: members.to_vec(),
            installed,
            all_layers: asked.gpu_layers,
            margin,
            answers: RefCell::default(),
        }),
        asked,
        allowed,
        gpus: server.gpus.clone(),
        ram: server.ram,
        layers,
        rough: members.iter().find_map(|member| member.rough()),
    }
}

impl Workload for Fleet {
    fn usage(&self, settings: &Settings) -> Usage {
        let settings = as_told(settings);
        if let Some((_, usage)) = self.answers.borrow().iter().find(|(asked, _)| *asked == settings) {
            return usage.clone();
        }
        let usages = self.members.iter().map(|member| self.usage_of(member, &settings));
        let usage = usages.reduce(|one, other| self.worse(one, &other)).unwrap_or_default();
        self.answers.borrow_mut().push((settings, usage.clone()));
        usage
    }

    fn lineup(&self, settings: &Settings) -> Option<Lineup> {
        let settings = as_told(settings);
        let alone = |member: &Member| Alone {
            name: Some(member.name.to_string()),
            usage: self.usage_of(member, &settings),
            context: member.slot_context(&settings),
            gpu_layers: self.layers_of(member, &settings),
            layers: member.shape.layers() as u32,
        };
        let planned = self.members.iter().map(|member| member.names().count()).sum();
        Some(Lineup { models: self.members.iter().map(alone).collect(), planned, installed: self.installed })
    }
}

/// Ollama can be told to spread a model, but not how.
fn as_told(settings: &Settings) -> Settings {
    Settings { split: settings.split.as_ref().map(|_| Vec::new()), ..settings.clone() }
}

impl Fleet {
    fn layers_of(&self, member: &Member, settings: &Settings) -> u32 {
        member.layers.saturating_sub(self.all_layers.saturating_sub(settings.gpu_layers))
    }

    fn usage_of(&self, member: &Member, settings: &Settings) -> Usage {
        let mut usage = member.place(settings, self.layers_of(member, settings)).into_usage(member.least_headroom());
        if !member.keeps_margin {
            usage.gpus.iter_mut().for_each(|used| used.file = 0);
        }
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
        one.ram =
            RamUse { resident: ours.resident.max(theirs.resident), mapped: ours.mapped.max(theirs.mapped), ..ours };
        one
    }
}
