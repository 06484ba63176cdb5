//! A router's verdict: each model is judged as a command of its own, and then how many can be loaded at once.

use anyhow::Result;

use super::{Circumstances, Guard, Judged, Judgement, Named};
use crate::command::CommandLine;
use crate::env::Env;
use crate::machine::Machine;
use crate::note::Note;
use crate::options::Options;
use crate::plan::{Keep, Tenant, most_together, smallest_together};
use crate::state::presets;
use crate::tools::{RoutedModel, Router, RouterRewrite, Tool};

pub struct JudgedRouter {
    pub models: Vec<Named>,
    /// How many models it would keep loaded, and how many it is to keep, where that changes.
    pub limit: Option<(usize, usize)>,
    /// With `--force`, the typed command.
    pub rewrite: RouterRewrite,
    pub notes: Vec<Note>,
    pub options: Options,
    /// What would run. Its preset is on disk only after `prepare`.
    pub command: CommandLine,
}

impl Guard<'_> {
    pub(super) fn judge_router(
        &self,
        tool: &'static Tool,
        router: Router,
        machine: &Machine,
        circumstances: &Circumstances,
    ) -> Result<JudgedRouter> {
        // The machine's notes are said once, and not for each model.
        let mut notes = [&machine.notes[..], &router.notes].concat();
        let machine = Machine { notes: Vec::new(), ..machine.clone() };
        let judge = |RoutedModel { name, command, job }| {
            let judged = job.map(|job| self.judge_job(tool, &command, Some(&name), job, &machine, circumstances));
            let judgement = judged.map_or_else(Judgement::Unknown, |judged| Judgement::Judged(Box::new(judged)));
            Named { name, typed: command, tool: Some(tool), judgement, place: None }
        };
        let models: Vec<_> = router.models.into_iter().map(judge).collect();
        let mut limit = router.most_loaded.and_then(|asked| Some((asked, safe_limit(&models, asked, &mut notes)?)));
        if let Some((_, most)) = limit.take_if(|_| self.options.force || self.options.policy.keeps(Keep::Models)) {
            let text =
                format!("only {most} of the models can be loaded at once; one more may fail, or lose its layers");
            notes.push(Note::Warning(text));
        }
        let changed = |model| planned(model).filter(|judged| !judged.fits_as_typed());
        let commands: Vec<_> = models.iter().map(|model| Some(&changed(model)?.rewrite.command)).collect();
        let mut rewrite = match self.options.force {
            true => RouterRewrite { command: self.typed.clone(), ..RouterRewrite::default() },
            false => router.writer.write(&commands, limit.map(|(_, most)| most))?,
        };
        notes.append(&mut rewrite.notes);
        let mut command = rewrite.command.clone();
        command.args.extend(rewrite.preset.iter().map(|text| presets::path(self.env, text).into()));
        Ok(JudgedRouter { models, limit, rewrite, notes, options: self.options.clone(), command })
    }
}

/// A model that will run as its plan says.
fn planned(model: &Named) -> Option<&Judged> {
    let Judgement::Judged(judged) = &model.judgement else { return None };
    (judged.outcome.is_ok() && (judged.is_binding() || judged.fits_as_typed())).then_some(judged)
}

/// A limit below `asked`, if one is needed. A model without a plan has no say in it.
fn safe_limit(models: &[Named], asked: usize, notes: &mut Vec<Note>) -> Option<usize> {
    let tenant = |judged: &Judged| Some(Tenant::new(&judged.request, &judged.budget, judged.outcome.as_ref().ok()?));
    let (names, tenants): (Vec<_>, Vec<_>) =
        models.iter().filter_map(|model| Some((model.name.as_str(), tenant(planned(model)?)?))).unzip();
    let tenants: Vec<_> = tenants.iter().collect();
    let most = Some(most_together(&tenants)).filter(|&most| most < tenants.len().min(asked))?;
    let smallest: Vec<_> = smallest_together(&tenants).into_iter().map(|index| names[index]).collect();
    if smallest.len() > most {
        let names = smallest.join(", ");
        notes.push(Note::Hint(format!(
            "{names} would fit together, but the limit counts models, not bytes; a router of only those would keep more"
        )));
    }
    Some(most)
}

impl JudgedRouter {
    /// Stores the preset, and returns the command to run.
    pub fn prepare(&self, env: &Env) -> Result<CommandLine> {
        let mut command = self.rewrite.command.clone();
        let path = self.rewrite.preset.as_deref().map(|text| presets::store(env, text)).transpose()?;
        command.args.extend(path.map(Into::into));
        Ok(command)
    }
}
