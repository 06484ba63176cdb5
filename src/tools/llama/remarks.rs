//! Traps in a command that the ladder may not mend, since the user asked for them.

use super::args::Args;
use super::flags::Role;
use crate::estimate::ggml::Load;
use crate::note::Note;
use crate::request::{Flash, Settings};

pub fn on_command(args: &Args, load: &Load, asked: &Settings) -> Vec<Note> {
    let mut notes = Vec::new();
    if !load.gpus.is_empty() && asked.gpu_layers == 0 && args.last(Role::Layers).is_none() {
        notes.push(Note::Warning("this build runs on the CPU unless it is given layers; add `-ngl 99`".into()));
    }
    let is_cut_short = |text: &str| text.trim().parse::<i64>().is_err();
    if let Some(given) = args.last(Role::Context).filter(|given| given.text().is_ok_and(is_cut_short)) {
        let tokens = asked.context;
        notes.push(Note::Warning(format!("llama-server reads {given} as {tokens} tokens; write the number out")));
    }
    if let Some(given) = args.last(Role::Flash).filter(|_| asked.flash == Flash::Off && load.supports_flash()) {
        notes.push(Note::Hint(format!("{given} costs memory, and rules out a smaller KV cache")));
    }
    notes
}

/// On the settings that it will run with.
pub fn on_settings(settings: &Settings, useful_context: Option<u64>) -> Vec<Note> {
    let mut notes = Vec::new();
    if settings.flash == Flash::Off && settings.cache.value.is_quantised() {
        notes.push(Note::Warning("llama-server will not start with a quantised V cache and no flash attention".into()));
    } else if settings.gpu_layers > 0 && settings.cache.key != settings.cache.value && settings.flash != Flash::Off {
        let text = "most builds run attention on the CPU, many times slower, when `-ctk` and `-ctv` differ";
        notes.push(Note::Warning(text.into()));
    }
    if let Some(useful) = useful_context.filter(|&useful| settings.context > useful) {
        let cap = "llama-server caps each request at the length that the model was trained for";
        notes.push(Note::Warning(format!("{cap}, so none gains from a context above {useful}")));
    }
    notes
}
