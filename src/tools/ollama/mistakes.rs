//! Variables that fail or do nothing. Ollama at most mentions them in its log.

use super::release::Release;
use super::variables::{self, CACHE, CONTEXT, FIT_TARGET, FLASH, LOADED_MODELS, OVERHEAD, SLOTS, SPREAD};
use crate::env::Env;
use crate::note::Note;

/// Often recommended, but read by no release. Each comes with what does the job.
const NEVER_READ: [(&str, &str); 3] = [
    ("OLLAMA_NUM_CTX", "the server's OLLAMA_CONTEXT_LENGTH sets the context"),
    ("OLLAMA_NUM_GPU", "a Modelfile's num_gpu sets the layers"),
    ("OLLAMA_GPU_LAYERS", "a Modelfile's num_gpu sets the layers"),
];
const MEANT_AS_OFF: [&str; 6] = ["off", "no", "n", "false", "disable", "disabled"];

/// The mistakes in the server's environment. Variables that Ollama never reads are looked for in our `own` too.
pub fn warnings(release: Release, server: &Env, own: &Env) -> Vec<Note> {
    let is_set = |name| [server, own].iter().any(|env| variables::text(env, name).is_some());
    let invented = NEVER_READ.into_iter().filter(|(name, _)| is_set(name));
    let invented = invented.map(|(name, instead)| format!("Ollama does not read {name}; {instead}"));
    let numbers = [CONTEXT, SLOTS, LOADED_MODELS, OVERHEAD].map(|name| number(release, server, name));
    let switches = [FLASH, SPREAD].map(|name| switch(server, name));
    let values = numbers.into_iter().chain(switches).chain([cache(release, server)]).flatten();
    invented.chain(values).map(Note::Warning).collect()
}

fn number(release: Release, env: &Env, name: &str) -> Option<String> {
    let text = variables::text(env, name).filter(|text| text.bytes().any(|digit| digit != b'0'))?;
    if name == OVERHEAD && release.has_llama_server() {
        return Some(format!("Ollama {release} places layers without regard to {name}; {FIT_TARGET} does that job"));
    }
    variables::number(env, name).is_none().then(|| format!("Ollama ignores {name}={text}: it takes only digits"))
}

fn switch(env: &Env, name: &str) -> Option<String> {
    let text = variables::text(env, name).filter(|text| MEANT_AS_OFF.contains(&text.to_ascii_lowercase().as_str()))?;
    variables::switch(env, name)?.then(|| format!("Ollama takes {name}={text} for on; 0 turns it off"))
}

fn cache(release: Release, env: &Env) -> Option<String> {
    let text = variables::text(env, CACHE)?;
    let fault = match variables::cache_type(release, env) {
        None => "is not f16, q8_0 or q4_0".into(),
        Some(kind) if kind.is_quantised() && variables::switch(env, FLASH) == Some(false) => {
            format!("needs flash attention, which {FLASH} turns off")
        }
        Some(_) => return None,
    };
    let effect = if release.has_llama_server() { "models fail to load" } else { "the cache stays f16" };
    Some(format!("{CACHE}={text} {fault}; with it {effect}"))
}
