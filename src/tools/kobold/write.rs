//! Writes a plan as flags, each in the one spelling that wins over a config file. No file is ever changed.

use super::engine;
use super::options::Options;
use super::placer::{Autofit, Placer, USUAL_PADDING};
use crate::note::Note;
use crate::plan::{Knob, Plan};
use crate::request::{CacheType, Settings};
use crate::size::MIB;
use crate::tools::argparse::Editor;
use crate::tools::{Rewrite, Writer};

const PLACEMENT: [Knob; 3] = [Knob::Split, Knob::Experts, Knob::Layers];

pub struct KoboldWriter {
    pub options: Options,
    pub asked: Settings,
    pub placer: Placer,
    /// The context of one request, and the pool that parallel requests share.
    pub contexts: (u64, Option<u64>),
    /// Bytes on each GPU.
    pub free: Vec<u64>,
}

/// An option's key, and its values.
type Edit = (&'static str, Vec<String>);

impl Writer for KoboldWriter {
    fn amend(&self, plan: &mut Plan) {
        plan.settings.context = plan.settings.context.max(engine::least_context(&self.options));
        if plan.changes.contains(&Knob::Context) && plan.settings.context < self.contexts.0 {
            plan.settings.context = plan.settings.context.min(self.options.release.most_context());
        }
        let places = plan.changes.iter().any(|knob| PLACEMENT.contains(knob));
        match &self.placer {
            Placer::Guess(guess) if !places && !guess.takes_every_layer(&plan.settings) => plan.changes.push(Knob::Pin),
            Placer::Autofit(autofit) if autofit.is_forced => self.yield_to(autofit, plan),
            _ => {}
        }
    }

    fn write(&self, plan: &Plan) -> Rewrite {
        let mut editor = self.options.parsed.edit();
        let spell = |&knob: &Knob| {
            let words = self.edits(knob, plan).into_iter().filter_map(|edit| self.apply(&mut editor, edit));
            (knob, words.collect::<Vec<_>>().join(" "))
        };
        let spellings = plan.changes.iter().map(spell).collect();
        Rewrite { command: editor.finish(), spellings, notes: self.caveat(plan).into_iter().collect() }
    }
}

impl KoboldWriter {
    fn edits(&self, knob: Knob, plan: &Plan) -> Vec<Edit> {
        let settings = &plan.settings;
        let layers = set("gpulayers", settings.gpu_layers);
        // A split or experts turn the implicit autofit off, which would leave the count to the rule of thumb.
        let is_last_placement = PLACEMENT.iter().rfind(|knob| plan.changes.contains(knob)) == Some(&knob);
        let count = (is_last_placement && !matches!(self.placer, Placer::Command)).then(|| layers.clone());
        match (knob, &self.placer) {
            (Knob::Split, _) => {
                let shares = settings.split.iter().flatten().map(f32::to_string).collect();
                [("tensor_split", shares)].into_iter().chain(count).collect()
            }
            (Knob::Experts, _) => [set("moecpu", settings.cpu_experts)].into_iter().chain(count).collect(),
            (Knob::Flash, _) => vec![switch("flashattention")],
            (Knob::Cache, _) => {
                // Only the numbers mean the same to every release.
                let kind = set("quantkv", if settings.cache.key == CacheType::Q8_0 { 1 } else { 2 });
                [kind]
                    .into_iter()
                    .chain((settings.flash != self.asked.flash).then(|| switch("flashattention")))
                    .collect()
            }
            (Knob::Batch, _) => {
                let is_separate = self.options.count("ubatchsize", u32::MAX).is_ok_and(|size| size > 0);
                vec![set(if is_separate { "ubatchsize" } else { "batchsize" }, settings.batch)]
            }
            (Knob::Context, _) => {
                let typed = [("contextsize", Some(self.contexts.0)), ("paralleltotalcontext", self.contexts.1)];
                let longer = typed.into_iter().filter(|(_, tokens)| *tokens > Some(settings.context));
                longer.map(|(key, _)| set(key, settings.context)).collect()
            }
            (Knob::Projector, _) => vec![switch("mmprojcpu")],
            (Knob::CacheToRam, _) => vec![switch("lowvram")],
            (Knob::Fitter, Placer::Autofit(autofit)) => wider_padding(autofit, plan),
            (Knob::Pin, Placer::Autofit(autofit)) if autofit.is_forced => {
                vec![set("autofitpadding", self.spare(autofit, plan, 0) / MIB)]
            }
            (Knob::Layers | Knob::Pin, _) => vec![layers],
            _ => Vec::new(),
        }
    }

    /// Returns the words written. An option that this release lacks is never one of them.
    fn apply(&self, editor: &mut Editor, (key, values): Edit) -> Option<String> {
        Some(editor.spell_out(self.options.flag(key)?, values))
    }

    /// Nothing takes the placement from a forced autofit. All that can be set is the first GPU's padding, if that.
    fn yield_to(&self, autofit: &Autofit, plan: &mut Plan) {
        let first_is_cut = self.spare(autofit, plan, 0) < autofit.padding;
        let moves = plan.changes.iter().any(|knob| knob.moves_weights())
            || first_is_cut && !self.options.offers("autofitpadding")
            || (1..self.free.len()).any(|gpu| self.spare(autofit, plan, gpu) < USUAL_PADDING);
        plan.settings = PLACEMENT.iter().fold(plan.settings.clone(), |now, knob| knob.taken_from(&self.asked, &now));
        plan.changes.retain(|knob| !PLACEMENT.contains(knob) && ![Knob::Pin, Knob::Fitter].contains(knob));
        plan.changes.extend(if moves { Some(Knob::Fitter) } else { first_is_cut.then_some(Knob::Pin) });
        if moves && plan.fitter_margins.is_none() {
            plan.fitter_margins =
                Some(plan.usage.gpus.iter().map(|used| used.unseen_by_fitter + used.runtime).collect());
        }
    }

    /// The largest padding under which autofit keeps on a GPU what the plan puts there.
    fn spare(&self, autofit: &Autofit, plan: &Plan, gpu: usize) -> u64 {
        let used = plan.usage.gpus[gpu];
        let added = if gpu == 0 { autofit.added(&plan.settings) } else { 0 };
        self.free[gpu].saturating_sub(used.itemised().saturating_sub(used.unseen_by_fitter) + added)
    }

    fn caveat(&self, plan: &Plan) -> Option<Note> {
        let Placer::Autofit(Autofit { is_forced: true, .. }) = self.placer else { return None };
        let concerned = plan.changes.iter().any(|knob| [Knob::Pin, Knob::Fitter].contains(knob));
        let gpus = if self.options.offers("autofitpadding") { "each GPU but the first" } else { "each GPU" };
        (concerned && (self.free.len() > 1 || !self.options.offers("autofitpadding"))).then(|| {
            let origin = self.options.origin("autofit");
            Note::Hint(format!("{origin} leaves a fixed 1 GiB free on {gpus}; without it, vramguard sets the margins"))
        })
    }
}

/// A padding counts only beside an explicit `--autofit`.
fn wider_padding(autofit: &Autofit, plan: &Plan) -> Vec<Edit> {
    let margin = plan.fitter_margins.as_ref().map_or(0, |margins| margins[0]);
    let padding = margin.saturating_sub(autofit.added(&plan.settings));
    if padding <= autofit.padding {
        return Vec::new();
    }
    let forcing = (!autofit.is_forced).then(|| switch("autofit"));
    forcing.into_iter().chain([set("autofitpadding", padding.div_ceil(MIB))]).collect()
}

fn set(key: &'static str, value: impl ToString) -> Edit {
    (key, vec![value.to_string()])
}

fn switch(key: &'static str) -> Edit {
    (key, Vec::new())
}
