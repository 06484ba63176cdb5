//! A plan in, the server's environment out.

use std::rc::Rc;

use super::runner::Runner;
use super::server::Server;
use super::variables::{
    CACHE, CHECKPOINTS, CONTEXT, FIT_TARGET, FLASH, LOADED_MODELS, OVERHEAD, PROMPT_CACHE, SLOTS, SPREAD,
};
use super::{loads, remarks};
use crate::command::CommandLine;
use crate::note::Note;
use crate::plan::{Change, Knob, Outlook, Plan};
use crate::request::{CacheType, Origin, Settings};
use crate::size::MIB;
use crate::tools::{Job, Rewrite, Writer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// The command starts the server, so the changes are made.
    Server,
    /// The command is a client, so they are only named.
    Client {
        /// The context comes from the Modelfile or the client, and no variable overrides it.
        own_context: bool,
    },
}

pub struct OllamaWriter {
    pub typed: CommandLine,
    pub server: Rc<Server>,
    pub runners: Vec<Rc<Runner>>,
    pub audience: Audience,
}

type Assignment = (&'static str, String);

impl Writer for OllamaWriter {
    fn write(&self, plan: &Plan) -> Rewrite {
        let mut rewrite = Rewrite { command: self.typed.clone(), ..Rewrite::default() };
        let mut names_variables = false;
        for change in &plan.changes {
            if *change == Change::Setting(Knob::Context) && self.audience == (Audience::Client { own_context: true }) {
                rewrite.spellings.push(format!("PARAMETER num_ctx {}", plan.settings.context));
                continue;
            }
            let assignments = self.assignments(change, plan);
            names_variables |= !assignments.is_empty();
            let spelled: Vec<_> = assignments.iter().map(|(name, value)| format!("{name}={value}")).collect();
            rewrite.spellings.push(spelled.join(" "));
            if self.audience == Audience::Server {
                rewrite
                    .command
                    .env
                    .extend(assignments.into_iter().map(|(name, value)| (name.into(), Some(value.into()))));
            }
        }
        let was_automatic = self.server.release.has_llama_server() && self.server.context_origin == Origin::Default;
        if was_automatic && rewrite.command.env.contains_key(CONTEXT) {
            let text = format!("with {CONTEXT} set, Ollama no longer retries a failed load with a shorter context");
            rewrite.notes.push(Note::Info(text));
        }
        if names_variables && self.audience != Audience::Server {
            let text = "the server reads these variables at its start; `vramguard ollama serve` sets them";
            rewrite.notes.push(Note::Hint(text.into()));
        }
        if plan.widens_headroom() {
            let text = "with less left free, Ollama would put layers in VRAM that is reserved or needed";
            rewrite.notes.push(Note::Info(text.into()));
        }
        rewrite
    }

    fn in_full(&self) -> Option<CommandLine> {
        let mut command = self.typed.clone();
        command.env.insert(CACHE.into(), Some(CacheType::F16.name.into()));
        self.server.settings.cache.key.is_quantised().then_some(command)
    }

    fn remarks(&self, settings: &Settings) -> Vec<Note> {
        Vec::from_iter(remarks::on_flash(&self.runners, settings))
    }

    fn forecast(&self, outlook: &Outlook) -> Vec<Note> {
        remarks::on_models(outlook, &self.server, self.audience)
    }
}

impl OllamaWriter {
    pub fn into_job(self, model: String, notes: Vec<Note>) -> Job {
        let loads = loads::shared(&self.server, &self.runners, self.audience != Audience::Server);
        let file_bytes = self.runners[0].file_bytes();
        Job { loads, writer: Box::new(self), model, file: None, file_bytes, notes, ready_url: None }
    }

    fn assignments(&self, change: &Change, plan: &Plan) -> Vec<Assignment> {
        match *change {
            Change::Setting(knob) => self.setting(knob, &plan.settings),
            Change::Headroom { to, .. } if self.server.release.has_llama_server() => {
                vec![(FIT_TARGET, (to / MIB).to_string())]
            }
            Change::Headroom { to, .. } => {
                let holds_context = self.server.changes_tier(to) && !plan.turns(Knob::Context);
                let context = holds_context.then(|| (CONTEXT, plan.settings.context.to_string()));
                [(OVERHEAD, to.to_string())].into_iter().chain(context).collect()
            }
            // Ollama places the layers whatever it is told.
            Change::Pin | Change::Handover(_) => Vec::new(),
        }
    }

    fn setting(&self, knob: Knob, settings: &Settings) -> Vec<Assignment> {
        let flash = || (FLASH, "1".to_owned());
        match knob {
            Knob::Split => vec![(SPREAD, "1".to_owned())],
            Knob::Flash => vec![flash()],
            // Without flash attention, the cache of most models silently stays f16.
            Knob::Cache => {
                let flash = (settings.flash != self.server.settings.flash).then(flash);
                [(CACHE, settings.cache.key.name.to_owned())].into_iter().chain(flash).collect()
            }
            Knob::Context => vec![(CONTEXT, settings.context.to_string())],
            Knob::PromptCache => vec![(PROMPT_CACHE, settings.prompt_cache_mib.to_string())],
            Knob::Checkpoints => vec![(CHECKPOINTS, settings.checkpoints.to_string())],
            Knob::Slots => vec![(SLOTS, settings.slots.to_string())],
            Knob::LoadedModels => vec![(LOADED_MODELS, settings.loaded_models.to_string())],
            // The ladder turns only the knobs that the request allows.
            _ => Vec::new(),
        }
    }
}
