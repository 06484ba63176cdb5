//! Traps in a command that the ladder will not mend, since the user asked for them.

use super::args::Args;
use super::flags::Role;
use crate::estimate::ggml::Load;
use crate::note::Note;
use crate::request::{Flash, Settings};

pub fn on(args: &Args, load: &Load, asked: &Settings) -> Vec<Note> {
    let on_gpu = !load.gpus.is_empty();
    let mut notes = Vec::new();
    if on_gpu && asked.gpu_layers == 0 && args.last(Role::Layers).is_none() {
        notes.push(Note::Warning("this build runs on the CPU unless it is given layers; add `-ngl 99`".into()));
    }
    if let Some(given) = args.last(Role::Context).filter(|given| given.value.to_string_lossy().ends_with(['k', 'K'])) {
        notes.push(Note::Warning(format!(
            "llama-server reads {given} as {} tokens; write the number out",
            asked.context
        )));
    }
    if asked.flash == Flash::Off && asked.cache.value.is_quantised() {
        notes.push(Note::Warning("llama-server will not start with a quantised V cache and no flash attention".into()));
    } else if on_gpu && asked.cache.key != asked.cache.value && asked.flash != Flash::Off {
        let text = "most builds run attention on the CPU, many times slower, when `-ctk` and `-ctv` differ";
        notes.push(Note::Warning(text.into()));
    }
    if let Some(given) = args.last(Role::Flash).filter(|_| asked.flash == Flash::Off && load.supports_flash()) {
        notes.push(Note::Hint(format!("{given} costs memory, and rules out a smaller KV cache")));
    }
    notes
}
