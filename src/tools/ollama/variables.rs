//! The server's environment, read by Ollama's rules.

use super::release::Release;
use crate::env::Env;
use crate::request::CacheType;

pub const CONTEXT: &str = "OLLAMA_CONTEXT_LENGTH";
pub const SLOTS: &str = "OLLAMA_NUM_PARALLEL";
pub const CACHE: &str = "OLLAMA_KV_CACHE_TYPE";
pub const FLASH: &str = "OLLAMA_FLASH_ATTENTION";
pub const LOADED_MODELS: &str = "OLLAMA_MAX_LOADED_MODELS";
pub const SPREAD: &str = "OLLAMA_SCHED_SPREAD";
pub const INTEGRATED: &str = "OLLAMA_IGPU_ENABLE";
/// Headroom before 0.30, in bytes.
pub const OVERHEAD: &str = "OLLAMA_GPU_OVERHEAD";
/// Headroom from 0.30, in MiB.
pub const FIT_TARGET: &str = "LLAMA_ARG_FIT_TARGET";
pub const FIT: &str = "LLAMA_ARG_FIT";
/// Ollama passes its llama-server neither limit, so these reach it.
pub const PROMPT_CACHE: &str = "LLAMA_ARG_CACHE_RAM";
pub const CHECKPOINTS: &str = "LLAMA_ARG_CTX_CHECKPOINTS";
pub const HOST: &str = "OLLAMA_HOST";
pub const MODELS: &str = "OLLAMA_MODELS";

/// Without outer spaces and quotes. An empty value is no value.
pub fn text<'a>(env: &'a Env, name: &str) -> Option<&'a str> {
    Some(env.text(name)?.trim().trim_matches(['"', '\''])).filter(|text| !text.is_empty())
}

/// Zero, and anything but a plain decimal, leaves the default.
pub fn number(env: &Env, name: &str) -> Option<u64> {
    text(env, name).filter(|text| !text.starts_with('+'))?.parse().ok().filter(|number| *number > 0)
}

/// Every word that Go does not know as false is true, `off` and `no` included.
pub fn switch(env: &Env, name: &str) -> Option<bool> {
    text(env, name).map(|text| !["0", "f", "F", "false", "FALSE", "False"].contains(&text))
}

/// `None` too for a type that this release does not know.
pub fn cache_type(release: Release, env: &Env) -> Option<CacheType> {
    let named = CacheType::named(&text(env, CACHE)?.to_ascii_lowercase());
    named.filter(|kind| release.has_llama_server() || [CacheType::F16, CacheType::Q8_0, CacheType::Q4_0].contains(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_plain_decimals_in_any_quotes() {
        let read = |value| number(&Env::from_iter([("N", value)]), "N");
        assert_eq!([" 8192 ", "\"8192\"", "'8192'"].map(read), [Some(8192); 3]);
        assert_eq!(["8k", "0", "-1", "+1", "", "1.5"].map(read), [None; 6]);
    }

    #[test]
    fn off_means_on() {
        let read = |value| switch(&Env::from_iter([("S", value)]), "S");
        assert_eq!(
            ["0", "False", "1", "off", "''"].map(read),
            [Some(false), Some(false), Some(true), Some(true), None]
        );
    }
}
