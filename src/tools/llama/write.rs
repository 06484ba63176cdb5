//! Writes a plan into the command line. Every argument that the plan does not concern keeps its bytes and place.

use std::ops::Range;
use std::rc::Rc;

use super::args::{Args, Place};
use super::build::Build;
use super::flags::Role;
use super::remarks::{self, Weaknesses};
use super::settings::Slots;
use crate::command::{CommandLine, Edits};
use crate::model::Model;
use crate::note::Note;
use crate::plan::{Change, Knob, Plan};
use crate::request::{AllowedChanges, CacheType, CacheTypes, Settings};
use crate::size::MIB;
use crate::tools::{Rewrite, Writer};

pub struct LlamaWriter {
    pub typed: CommandLine,
    pub args: Args,
    pub build: Build,
    pub asked: Settings,
    pub slots: Slots,
    pub weaknesses: Weaknesses,
    pub allowed: AllowedChanges,
    /// The GPUs that `-ts` covers.
    pub own_gpus: usize,
    /// What `-dev` calls each of the request's GPUs, and under `-sm none` the place of the model's.
    pub gpu_names: Vec<String>,
    pub only_gpu: Option<usize>,
    /// What `CUDA_VISIBLE_DEVICES` calls them, where it can be set and tells them apart.
    pub gpu_ids: Option<Vec<String>>,
    pub has_draft: bool,
    pub model: Rc<Model>,
    /// An override sends tensors to a GPU, so a typed `-ncmoe` must keep its precedence over it.
    pub overrides_compete: bool,
}

enum Edit {
    /// Gives a flag this value, in place of every earlier one.
    Set(Role, String),
    /// Adds a flag that accumulates.
    Add(Role, String),
    Switch(Role, bool),
    Variable(&'static str, String),
}

impl Writer for LlamaWriter {
    fn remarks(&self, settings: &Settings) -> Vec<Note> {
        remarks::on_settings(settings, &self.weaknesses, self.allowed.useful_context)
    }

    fn in_full(&self) -> Option<CommandLine> {
        let mut edits = Vec::new();
        if self.asked.cache != CacheTypes::both(CacheType::F16) {
            edits.extend([Role::CacheKey, Role::CacheValue].map(|role| set(role, CacheType::F16.name)));
        }
        if self.model.is_embedding {
            edits.push(Edit::Switch(Role::Embeddings, true));
            // With no cache, an input must fit one batch (`can_split` in tools/server/server-context.cpp).
            if !self.model.blocks.iter().any(|block| block.caches) {
                edits.extend([Role::Batch, Role::MicroBatch].map(|role| set(role, self.model.trained_context)));
            }
        }
        let mut editor = Editor { writer: self, edits: Edits::of(&self.typed), variables: Vec::new() };
        let is_changed = edits.into_iter().filter_map(|edit| editor.apply(edit)).count() > 0;
        is_changed.then(|| editor.edits.finish(self.typed.args.len()))
    }

    fn write(&self, plan: &Plan) -> Rewrite {
        let mut editor = Editor { writer: self, edits: Edits::of(&self.typed), variables: Vec::new() };
        let spell = |change| {
            let words = self.edits(change, plan).into_iter().filter_map(|edit| editor.apply(edit));
            words.collect::<Vec<_>>().join(" ")
        };
        let spellings = plan.changes.iter().map(spell).collect();
        let mut command = editor.edits.finish(self.typed.args.len());
        command.env.extend(editor.variables.into_iter().map(|(name, value)| (name.into(), value.map(Into::into))));
        Rewrite { command, spellings, notes: Vec::new() }
    }
}

impl LlamaWriter {
    fn edits(&self, change: &Change, plan: &Plan) -> Vec<Edit> {
        match change {
            Change::Setting(knob) => self.setting(*knob, &plan.settings),
            Change::Pin => {
                let is_open = self.allowed.fitter.as_ref().is_some_and(|fitter| fitter.places_layers);
                let layers =
                    (is_open && !plan.turns(Knob::Layers)).then(|| set(Role::Layers, plan.settings.gpu_layers));
                self.pinned_context(plan).into_iter().chain(layers).collect()
            }
            Change::Handover(margins) => {
                self.pinned_context(plan).into_iter().chain(self.fit_target(margins)).collect()
            }
            Change::Headroom { .. } => Vec::new(),
        }
    }

    fn setting(&self, knob: Knob, settings: &Settings) -> Vec<Edit> {
        match knob {
            Knob::Split => vec![self.split(settings)],
            Knob::Flash => vec![Edit::Switch(Role::Flash, true)],
            Knob::Cache => {
                let flash = (settings.flash != self.asked.flash).then_some(Edit::Switch(Role::Flash, true));
                let CacheTypes { key, value } = settings.cache;
                [set(Role::CacheKey, key.name), set(Role::CacheValue, value.name)].into_iter().chain(flash).collect()
            }
            Knob::ExpertCache => vec![set(Role::ExpertCache, settings.expert_cache_mib)],
            Knob::Experts => vec![self.experts(settings.cpu_experts)],
            Knob::FeedForward => vec![self.leading_blocks(Role::FeedForward, settings.cpu_feed_forward)],
            Knob::DraftCache => {
                [Role::DraftCacheKey, Role::DraftCacheValue].map(|role| set(role, CacheType::Q8_0.name)).into()
            }
            Knob::Draft => vec![set(Role::DraftDevices, "none"), set(Role::DraftLayers, 0)],
            Knob::Gpus => self.gpus(settings),
            Knob::PromptCache => vec![set(Role::PromptCache, settings.prompt_cache_mib)],
            Knob::Checkpoints => vec![set(Role::Checkpoints, settings.checkpoints)],
            Knob::Batch => vec![set(Role::MicroBatch, settings.batch)],
            Knob::Context => vec![set(Role::Context, settings.context)],
            Knob::Projector => vec![Edit::Switch(Role::ProjectorOnGpu, false)],
            Knob::Slots => {
                let unified = self.slots.need_unifying(settings.slots).then_some(Edit::Switch(Role::Unified, true));
                [set(Role::Slots, settings.slots)].into_iter().chain(unified).collect()
            }
            Knob::Layers => vec![set(Role::Layers, settings.gpu_layers)],
            Knob::CacheToRam => vec![Edit::Switch(Role::CacheOnGpu, false)],
            Knob::Share | Knob::LoadedModels | Knob::Graphs | Knob::Offload => Vec::new(),
        }
    }

    fn experts(&self, blocks: u32) -> Edit {
        if self.build.with_role(Role::Experts).is_none() {
            let numbers: Vec<_> = (0..blocks).map(|block| block.to_string()).collect();
            return Edit::Add(Role::Override, format!(r"blk\.({})\.ffn_(up|down|gate)_exps=CPU", numbers.join("|")));
        }
        self.leading_blocks(Role::Experts, blocks)
    }

    fn leading_blocks(&self, role: Role, blocks: u32) -> Edit {
        if self.overrides_compete { Edit::Add(role, blocks.to_string()) } else { set(role, blocks) }
    }

    fn split(&self, settings: &Settings) -> Edit {
        set(Role::Split, list(settings.unused_gpus.others(settings.split.iter().flatten().take(self.own_gpus))))
    }

    /// Recent builds open even a GPU that `-dev` leaves out, for its name or for pinned RAM, so it is best hidden.
    /// Flags that count GPUs count only those that are left.
    fn gpus(&self, settings: &Settings) -> Vec<Edit> {
        let unused = settings.unused_gpus;
        let left = unused.others(&self.gpu_names).count();
        let names = match &self.gpu_ids {
            _ if left == 0 => "none".into(),
            Some(_) => list((0..left).map(|gpu| format!("CUDA{gpu}"))),
            None => list(unused.others(&self.gpu_names)),
        };
        let ids = self.gpu_ids.as_ref().map(|ids| if left == 0 { "-1".into() } else { list(unused.others(ids)) });
        let lists_devices = ids.is_none() || left == 0 || self.args.last(Role::Devices).is_some();
        let lists_for_draft = ids.is_none() && self.has_draft && settings.draft_on_gpu;
        let keeps_typed_split = left > 0 && settings.split.is_some() && settings.split == self.asked.split;
        let edits = [
            ids.map(|ids| Edit::Variable("CUDA_VISIBLE_DEVICES", ids)),
            lists_devices.then(|| set(Role::Devices, &names)),
            lists_for_draft.then(|| set(Role::DraftDevices, &names)),
            keeps_typed_split.then(|| self.split(settings)),
            self.only_gpu.filter(|&gpu| gpu > 0).map(|gpu| set(Role::MainGpu, unused.others(0..gpu).count())),
        ];
        edits.into_iter().flatten().collect()
    }

    /// The fitter would cut an open context to 4096 before it moved a single layer.
    fn pinned_context(&self, plan: &Plan) -> Option<Edit> {
        let is_open = self.allowed.fitter.as_ref()?.shortens_context && !plan.turns(Knob::Context);
        is_open.then(|| Edit::Set(Role::Context, plan.settings.context.to_string()))
    }

    fn fit_target(&self, margins: &[u64]) -> Option<Edit> {
        let takes_a_list = self.build.engine().fit_target_per_gpu && self.own_gpus > 1;
        let value = if takes_a_list {
            list(margins.iter().map(|bytes| bytes / MIB))
        } else {
            (margins.iter().max()? / MIB).to_string()
        };
        (margins != self.allowed.fitter.as_ref()?.margins).then_some(Edit::Set(Role::FitTarget, value))
    }
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

fn set(role: Role, value: impl ToString) -> Edit {
    Edit::Set(role, value.to_string())
}

struct Editor<'a> {
    writer: &'a LlamaWriter,
    edits: Edits<'a>,
    /// `None` unsets one that a written flag replaces.
    variables: Vec<(&'a str, Option<String>)>,
}

impl<'a> Editor<'a> {
    /// Returns the words written. A flag that this build lacks is never one of them.
    fn apply(&mut self, edit: Edit) -> Option<String> {
        let build = &self.writer.build;
        let (role, on, value, replaces) = match edit {
            Edit::Variable(name, value) => {
                let words = format!("{name}={value}");
                self.variables.push((name, Some(value)));
                return Some(words);
            }
            Edit::Set(role, value) => (role, true, Some(value), true),
            Edit::Add(role, value) => (role, true, Some(value), false),
            Edit::Switch(role, on) => {
                let takes_value = build.with_role(role).is_some_and(|flag| flag.values == 1);
                (role, on, takes_value.then(|| "on".to_owned()), true)
            }
        };
        let name = build.spelling(role, on)?;
        let (span, typed) = if replaces { self.remove(role).unzip() } else { (None, None) };
        // A value keeps the name that the user gave its flag.
        let name = typed.filter(|_| value.is_some()).unwrap_or(name);
        Some(self.edits.write(span, [name.to_owned()].into_iter().chain(value).collect()))
    }

    /// Removes a role from the arguments and the environment. Returns the place and name of its last argument.
    fn remove(&mut self, role: Role) -> Option<(Range<usize>, &'a str)> {
        let mut last = None;
        for given in self.writer.args.all(role) {
            match &given.place {
                Place::ConfigFile => {}
                Place::Variable => self.variables.push((&given.name, None)),
                Place::Arguments(span) => {
                    self.edits.write(Some(span.clone()), Vec::new());
                    last = Some((span.clone(), given.name.as_str()));
                }
            }
        }
        last
    }
}
