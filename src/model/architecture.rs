//! What llama.cpp knows about each architecture that its files do not say. A new one is a new row.
//!
//! The rows follow `load_arch_hparams` in src/models/*.cpp and `create_memory` in src/llama-model.cpp, as of 1.0.0.
//! Where a header lists its windowed or recurrent blocks, the list wins over the row.

#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    /// Ollama's own names stand beside llama.cpp's.
    names: &'static str,
    /// With `None`, a window in the file is ignored.
    pub(super) windows: Option<Period>,
    pub(super) recurrent: Recurrent,
    pub(super) indexer: Indexer,
    /// Only this many leading blocks have a KV cache.
    pub(super) caching_blocks: u64,
    /// The engine appends a block of one head, which picks among adapters.
    pub(super) has_router_block: bool,
    /// Prediction blocks stay in the file unless the model drafts for itself.
    pub skips_prediction_blocks: bool,
    pub allows_flash: bool,
    /// It has an output matrix: its own, or else a copy of the token embeddings.
    pub has_head: bool,
    /// The formulas leave out a part of its compute buffer, and no key of the header gives that away.
    pub(super) rough: bool,
}

/// In each period one block sees everything, and the others only a sliding window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Period {
    /// With 0, every block is windowed.
    pub length: u64,
    /// The full block opens the period. Otherwise it closes it.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Recurrent {
    None,
    All,
    /// All, beside a KV cache.
    AllWithAttention,
    WithoutKvHeads,
    /// Each block has only one of attention, recurrence and a feed-forward network.
    WithoutKvHeadsOrFeedForward,
    /// All but the last in each `full_attention_interval`, which has this default.
    BetweenAttention(u64),
    /// As the header's keys suggest.
    Unknown,
}

/// What sparse attention keeps for each token, if the header describes an indexer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Indexer {
    /// This many vectors of the indexer's size: its key, and in some models a gate and a pooled key.
    Keys(u64),
    /// Its key, and a head of values that is allocated but never read (src/llama-kv-cache-msa.cpp).
    KeyAndValue,
    /// One row for each run of tokens, as `attention.compress_ratios` says (src/llama-kv-cache-dsv4.cpp).
    Compressed,
}

const fn plain(names: &'static str) -> Architecture {
    Architecture {
        names,
        windows: None,
        recurrent: Recurrent::None,
        indexer: Indexer::Keys(1),
        caching_blocks: u64::MAX,
        has_router_block: false,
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
    Architecture { windows: Some(period), ..plain(names) }
}

const fn recurrent(names: &'static str, recurrent: Recurrent) -> Architecture {
    Architecture { recurrent, ..plain(names) }
}

const FROM_FILE: WindowSize = WindowSize::FileOr(0);
/// No block is windowed unless the header says so.
const LISTED: Period = every(1, FROM_FILE);
const ALL_WINDOWED: Period = every(0, FROM_FILE);

const KNOWN: &[Architecture] = &[
    plain(
        "apertus arcee arctic baichuan bailingmoe bitnet bloom chameleon chatglm codeshell cogvlm command-r dbrx deci \
         deepseek deepseek2 deepseek2-ocr deepseek32 deepseekocr dots1 eagle3 ernie4_5 ernie4_5-moe exaone falcon \
         gemma glm-dsa glm4moelite glmocr gpt2 gptj gptneox granite granitemoe grovemoe hrm_text hunyuan-dense \
         hunyuan-moe hunyuan_vl hy_v3 hy_v4 internlm2 jais jais2 k2-horizon llama llama-embed maincoder minicpm \
         minicpm3 minimax-m2 mistral-large4 mistral3 mistral4 moshi mpt nanbeige nemotron olmo olmoe openelm orion \
         paddleocr pangu-embedded phi2 phi3 phimoe plamo plm pockettts qwen qwen2 qwen25vl qwen2moe qwen2vl qwen3 \
         qwen3moe qwen3tts qwen3vl qwen3vlmoe refact seed_oss sensenova_u1 smollm3 stablelm starcoder starcoder2 \
         talkie vllm-decision2 xing4_0 xverse",
    ),
    Architecture { skips_prediction_blocks: true, ..plain("bailingmoe2 glm4 glm4moe") },
    Architecture { allows_flash: false, ..plain("grok") },
    Architecture { has_router_block: true, ..plain("graniteswitch") },
    Architecture { indexer: Indexer::KeyAndValue, ..plain("minimax-m3") },
    // Cross-attention.
    Architecture { rough: true, ..plain("mllama t5 t5encoder") },
    // No cache.
    Architecture { caching_blocks: 0, ..plain("clef dream gemma-embedding gemma-embedding2 llada llada-moe rnd1") },
    Architecture {
        caching_blocks: 0,
        has_head: false,
        ..plain("bert eurobert jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert nomic-bert-moe")
    },
    Architecture { caching_blocks: 0, rough: true, ..plain("kokoro tiny-voca wavtokenizer-dec") },
    // A draft that reads its target's cache.
    Architecture { caching_blocks: 0, ..windowed("gemma4-assistant", LISTED) },
    // Sliding windows.
    windowed("gemma2", every(2, WindowSize::FileOr(4096))),
    windowed("gpt-oss gptoss", every(2, FROM_FILE)),
    windowed("gemma3", every(6, FROM_FILE)),
    Architecture { caching_blocks: 20, ..windowed("gemma3n", every(5, FROM_FILE)) },
    windowed("afmoe cohere2 limite mellum muse-glimmer olmo2 olmo3", every(4, FROM_FILE)),
    windowed("cohere2moe laguna", Period { full_first: true, ..every(4, FROM_FILE) }),
    Architecture { skips_prediction_blocks: true, ..windowed("exaone-moe", every(4, FROM_FILE)) },
    Architecture {
        skips_prediction_blocks: true,
        ..windowed("exaone4", Period { only_with_blocks: Some(64), ..every(4, WindowSize::FileOr(4096)) })
    },
    windowed("llama4", every(4, WindowSize::Fixed(8192))),
    windowed("plamo3", every(8, FROM_FILE)),
    windowed("ricursive", every(5, FROM_FILE)),
    windowed("smallthinker", Period { full_first: true, ..every(4, WindowSize::FixedIfSet(4096)) }),
    windowed(
        "beam dflash domynedge dots3note flint gemma4 granite_swa kolibri1 maion-coder maple mimo2 muse-spark \
         spark2_5 step35",
        LISTED,
    ),
    Architecture { indexer: Indexer::Compressed, ..windowed("deepseek4 deepseek41", ALL_WINDOWED) },
    // Recurrent state.
    recurrent("arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7", Recurrent::All),
    recurrent("falcon-h1 zaya1", Recurrent::AllWithAttention),
    Architecture { recurrent: Recurrent::AllWithAttention, rough: true, ..windowed("inkling2 inkling2_loop", LISTED) },
    recurrent("bailingmoe3 granitehybrid jamba kimi-linear lfm2moe metis16 plamo2", Recurrent::WithoutKvHeads),
    // Each block attends over the outputs of earlier ones, which stay in the compute buffer.
    Architecture { rough: true, ..recurrent("kimi-k3 kimi-k31", Recurrent::WithoutKvHeads) },
    Architecture { indexer: Indexer::Keys(3), ..recurrent("glm5-next", Recurrent::WithoutKvHeads) },
    Architecture { recurrent: Recurrent::WithoutKvHeads, ..windowed("lfm2", ALL_WINDOWED) },
    Architecture { recurrent: Recurrent::WithoutKvHeads, ..windowed("lfm3", LISTED) },
    recurrent("nemotron_h nemotron_h_moe nemotron_h_omni", Recurrent::WithoutKvHeadsOrFeedForward),
    recurrent("clover_moe qwen35 qwen35moe qwen3next zonos3", Recurrent::BetweenAttention(4)),
    Architecture { indexer: Indexer::Keys(2), ..recurrent("qwen4exp", Recurrent::BetweenAttention(4)) },
    // Linear attention scores a batch against itself.
    Architecture { rough: true, ..recurrent("minimax-01", Recurrent::BetweenAttention(8)) },
];

impl Architecture {
    pub(super) fn named(name: &str) -> Option<Self> {
        KNOWN.iter().find(|row| row.names.split(' ').any(|known| known == name)).copied()
    }
}

/// For an unknown architecture: the windows and the state that its header describes, and else a full cache.
impl Default for Architecture {
    fn default() -> Self {
        Self { recurrent: Recurrent::Unknown, ..windowed("", LISTED) }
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
