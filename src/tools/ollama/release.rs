//! What differs between Ollama's releases, from its source at each tag.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::size::GIB;
use crate::tools::{Host, probe};

const PROBE_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Release(u32, u32, u32);

const fn v0(minor: u32, patch: u32) -> Release {
    Release(0, minor, patch)
}

/// The llama.cpp build that each release on is closest to. From 0.30 it is in `LLAMA_CPP_VERSION`; that of 0.40 is a
/// value seen there after 0.33, and not read at its tag.
const BUILDS: [(Release, u32); 9] = [
    (v0(0, 0), 4800),
    (v0(7, 0), 5350),
    (v0(11, 5), 6150),
    (v0(12, 4), 6700),
    (v0(13, 4), 7400),
    (v0(30, 0), 9452),
    (v0(31, 2), 9888),
    (v0(33, 0), 10488),
    (v0(40, 0), 11803),
];

/// The default context by total VRAM, largest first (server/routes.go).
const TIERS: [(u64, u64); 2] = [(47 * GIB, 262_144), (23 * GIB, 32_768)];

/// Before 0.30, the architectures that run on Ollama's own engine: since when, and since when with flash attention
/// by default. It turns most `deepseek2` and large `bert` files down for their tokenizer, so they count as llama.cpp's.
const OWN_ENGINE: [(&[&str], Release, Option<Release>); 12] = [
    (&["gemma3n", "llama4", "mllama", "qwen25vl"], v0(6, 0), None),
    (&["gemma3"], v0(6, 0), Some(v0(12, 11))),
    (&["mistral3"], v0(6, 5), Some(v0(13, 5))),
    (&["gptoss", "gpt-oss"], v0(11, 0), Some(v0(11, 11))),
    (&["qwen3", "qwen3moe"], v0(12, 3), Some(v0(12, 4))),
    (&["qwen3vl", "qwen3vlmoe"], v0(12, 7), Some(v0(12, 11))),
    (&["deepseekocr", "nomic-bert"], v0(13, 5), None),
    (&["olmo3"], v0(13, 5), Some(v0(13, 5))),
    (&["glm4moelite", "glmocr", "lfm2", "qwen3next"], v0(15, 5), Some(v0(15, 5))),
    (
        &["lfm2moe", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni", "qwen35", "qwen35moe"],
        v0(17, 1),
        Some(v0(17, 1)),
    ),
    (&["gemma4"], v0(20, 0), Some(v0(24, 0))),
    (&["laguna"], v0(22, 1), None),
];

impl Release {
    pub const NEWEST: Self = v0(40, 0);
    /// Brought `OLLAMA_CONTEXT_LENGTH`.
    pub const OLDEST: Self = v0(5, 13);

    /// The version of the binary that `serve` would run.
    pub fn installed(host: &Host) -> Result<Self> {
        let executable = host.executable.context("Ollama is not installed")?;
        probe::cached(host.env, executable, "ollama", || {
            // `--version` asks the server first. Nothing can listen on port 0, so it names the binary instead.
            let mut command = Command::new(executable);
            let said = probe::output(command.arg("--version").env("OLLAMA_HOST", "127.0.0.1:0"), PROBE_DEADLINE)?;
            Ok(Self::parse(said.rsplit_once("version is").context("Ollama did not tell its version")?.1))
        })
    }

    pub fn stated(version: &str) -> Result<Self> {
        let mut numbers = version.trim_start_matches('v').split(['.', '-']).map(|number| number.parse().ok());
        let [major, minor, patch] = std::array::from_fn(|_| numbers.next().flatten());
        let release = major.zip(minor).map(|(major, minor)| Self(major, minor, patch.unwrap_or(0)));
        release.with_context(|| format!("`{version}` is not a release of Ollama, such as 0.17.0"))
    }

    /// A build from source calls itself 0.0.0. That, like anything unreadable, counts as the newest.
    pub fn parse(text: &str) -> Self {
        let mut numbers = text.trim().split(|c: char| !c.is_ascii_digit()).map(str::parse);
        match [numbers.next(), numbers.next(), numbers.next()] {
            [Some(Ok(major)), Some(Ok(minor)), Some(Ok(patch))] if (major, minor) > (0, 0) => Self(major, minor, patch),
            _ => Self::NEWEST,
        }
    }

    /// The second generation: every GGUF runs in a bundled llama-server, whose fitter places the layers.
    pub fn has_llama_server(self) -> bool {
        self >= v0(30, 0)
    }

    /// Its own engine measures a model before placing it, where it used to guess.
    pub fn measures(self) -> bool {
        self >= v0(11, 11)
    }

    /// Its llama.cpp runner turns flash attention on by itself.
    pub fn has_automatic_flash(self) -> bool {
        self >= v0(13, 4)
    }

    pub fn llama_build(self) -> u32 {
        BUILDS.iter().rfind(|(since, _)| self >= *since).map_or(0, |(_, build)| *build)
    }

    pub fn default_context(self, total_vram: u64) -> u64 {
        let tier = TIERS.iter().find(|(least, _)| total_vram >= *least && self >= v0(15, 5));
        tier.map_or(if self >= v0(6, 7) { 4096 } else { 2048 }, |(_, context)| *context)
    }

    /// If Ollama's own engine runs `architecture`: whether with flash attention by default.
    pub fn own_engine(self, architecture: &str) -> Option<bool> {
        let (_, since, flash_since) = OWN_ENGINE.iter().find(|(names, ..)| names.contains(&architecture))?;
        (self >= *since && !self.has_llama_server()).then(|| flash_since.is_some_and(|since| self >= since))
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_past_their_suffixes() {
        assert_eq!(Release::parse(" 0.17.0\n"), v0(17, 0));
        assert_eq!(Release::parse("0.12.4-rc6"), v0(12, 4));
        for text in ["0.0.0", "", "dev", "0.99999999999.1"] {
            assert_eq!(Release::parse(text), Release::NEWEST, "{text}");
        }
    }

    #[test]
    fn the_default_context_follows_the_release_and_the_cards() {
        let cases = [(v0(6, 6), 80), (v0(15, 4), 80), (v0(15, 5), 22), (v0(15, 5), 23), (Release::NEWEST, 47)];
        assert_eq!(cases.map(|(release, gib)| release.default_context(gib * GIB)), [2048, 4096, 4096, 32768, 262_144]);
    }
}
