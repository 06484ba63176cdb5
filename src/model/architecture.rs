//! What llama.cpp knows about each architecture that its files do not say. A new one is a new row.

#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    /// Ollama's own names stand beside llama.cpp's.
    names: &'static str,
    pub(super) windows: Windows,
    pub(super) recurrent: Recurrent,
    pub(super) state: State,
    /// Only this many leading blocks have a KV cache.
    pub(super) caching_blocks: u64,
    /// Prediction blocks stay in the file unless the model drafts for itself.
    pub skips_prediction_blocks: bool,
    pub allows_flash: bool,
    /// It has an output matrix: its own, or else a copy of the token embeddings.
    pub has_head: bool,
    /// The formulas leave out a part of its memory.
    pub(super) rough: bool,
}

/// Which blocks attend to a sliding window only.
#[derive(Clone, Copy, Debug)]
pub(super) enum Windows {
    /// A window in the file is ignored.
    None,
    Periodic(Period),
    /// The file lists them.
    Listed,
    All,
}

/// One block in each period sees everything.
#[derive(Clone, Copy, Debug)]
pub(super) struct Period {
    pub length: u64,
    /// That block opens the period. Otherwise it closes it.
    pub full_first: bool,
    pub size: WindowSize,
    /// The rule holds only for a model of this many blocks.
    pub only_with_blocks: Option<u64>,
}

/// A size of 0 in the file always means no window.
#[derive(Clone, Copy, Debug)]
pub(super) enum WindowSize {
    /// The file's, or this if it has none.
    FileOr(u64),
    /// This, whatever the file says.
    Fixed(u64),
    /// This, if the file has any.
    FixedIfSet(u64),
}

/// Which blocks keep a recurrent state.
#[derive(Clone, Copy, Debug)]
pub(super) enum Recurrent {
    None,
    All,
    /// All, beside a KV cache.
    AllWithAttention,
    WithoutKvHeads,
    WithoutKvHeadsOrFeedForward,
    /// All but the last in each `full_attention_interval`.
    BetweenAttention,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Mamba,
    DeltaNet,
    KimiDelta,
    ShortConvolution,
    Rwkv,
}

const fn plain(names: &'static str) -> Architecture {
    Architecture {
        names,
        windows: Windows::None,
        recurrent: Recurrent::None,
        state: State::Mamba,
        caching_blocks: u64::MAX,
        skips_prediction_blocks: false,
        allows_flash: true,
        has_head: true,
        rough: false,
    }
}

const fn every(length: u64, size: WindowSize) -> Period {
    Period { length, full_first: false, size, only_with_blocks: None }
}

const fn windowed(names: &'static str, period: Period) -> Architecture {
    Architecture { windows: Windows::Periodic(period), ..plain(names) }
}

const fn recurrent(names: &'static str, recurrent: Recurrent, state: State) -> Architecture {
    Architecture { recurrent, state, ..plain(names) }
}

const FROM_FILE: WindowSize = WindowSize::FileOr(0);

const KNOWN: &[Architecture] = &[
    plain(
        "apertus arcee arctic baichuan bailingmoe bitnet bloom chameleon chatglm codeshell cogvlm command-r dbrx deci \
         deepseek deepseek2 deepseek2-ocr deepseekocr dots1 ernie4_5 ernie4_5-moe exaone falcon gemma glm4 \
         glm4moelite glmocr gpt2 gptneox granite granitemoe grovemoe hunyuan-dense hunyuan-moe hunyuan_vl internlm2 \
         jais jais2 llama llama-embed maincoder minicpm minicpm3 minimax-m2 mistral3 mistral4 mpt nemotron olmo olmoe \
         openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plm qwen qwen2 qwen25vl qwen2moe qwen2vl qwen3 \
         qwen3moe qwen3vl qwen3vlmoe refact seed_oss smollm3 stablelm starcoder starcoder2 xverse",
    ),
    Architecture { skips_prediction_blocks: true, ..plain("bailingmoe2 glm4moe") },
    Architecture { allows_flash: false, ..plain("grok") },
    Architecture { caching_blocks: 0, ..plain("dream gemma-embedding llada llada-moe rnd1") },
    Architecture {
        caching_blocks: 0,
        has_head: false,
        ..plain("bert eurobert jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert nomic-bert-moe")
    },
    // Compressed caches, sparse-attention indexers and cross-attention.
    Architecture { rough: true, ..plain("deepseek32 deepseek4 glm-dsa mllama t5 t5encoder") },
    windowed("gemma2", every(2, WindowSize::FileOr(4096))),
    windowed("gpt-oss gptoss", every(2, FROM_FILE)),
    windowed("gemma3", every(6, FROM_FILE)),
    Architecture { caching_blocks: 20, ..windowed("gemma3n", every(5, FROM_FILE)) },
    windowed("afmoe cohere2 olmo2 olmo3", every(4, FROM_FILE)),
    Architecture { skips_prediction_blocks: true, ..windowed("exaone-moe", every(4, FROM_FILE)) },
    windowed("exaone4", Period { only_with_blocks: Some(64), ..every(4, WindowSize::FileOr(4096)) }),
    windowed("llama4", every(4, WindowSize::Fixed(8192))),
    windowed("plamo3", every(8, FROM_FILE)),
    windowed("smallthinker", Period { full_first: true, ..every(4, WindowSize::FixedIfSet(4096)) }),
    Architecture { windows: Windows::Listed, ..plain("gemma4 mimo2 step35") },
    recurrent("mamba mamba2", Recurrent::All, State::Mamba),
    recurrent("arwkv7 rwkv6 rwkv6qwen2 rwkv7", Recurrent::All, State::Rwkv),
    recurrent("falcon-h1", Recurrent::AllWithAttention, State::Mamba),
    recurrent("granitehybrid jamba plamo2", Recurrent::WithoutKvHeads, State::Mamba),
    recurrent("nemotron_h nemotron_h_moe nemotron_h_omni", Recurrent::WithoutKvHeadsOrFeedForward, State::Mamba),
    recurrent("qwen35 qwen35moe qwen3next", Recurrent::BetweenAttention, State::DeltaNet),
    recurrent("kimi-linear", Recurrent::WithoutKvHeads, State::KimiDelta),
    Architecture {
        windows: Windows::All,
        ..recurrent("lfm2 lfm2moe", Recurrent::WithoutKvHeads, State::ShortConvolution)
    },
];

impl Architecture {
    pub(super) fn named(name: &str) -> Option<Self> {
        KNOWN.iter().find(|row| row.names.split(' ').any(|known| known == name)).copied()
    }
}

/// For an unknown architecture: a full cache in each block that has KV heads, and any state that the file describes.
impl Default for Architecture {
    fn default() -> Self {
        recurrent("", Recurrent::AllWithAttention, State::Mamba)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_name_has_one_row() {
        let mut seen = HashSet::new();
        for name in KNOWN.iter().flat_map(|row| row.names.split(' ')) {
            assert!(!name.is_empty() && seen.insert(name), "{name:?}");
        }
    }
}
