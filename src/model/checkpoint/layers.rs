//! What each layer remembers of a sequence: keys and values, a state of fixed size, both or nothing.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Config, MAX_LAYERS, product};

pub(super) const HIDDEN: &str = "hidden_size n_embd d_model n_embed dim";
pub(super) const HEADS: &str = "num_attention_heads n_head n_heads num_heads decoder_attention_heads";
const KV_HEADS: &str = "num_key_value_heads n_head_kv num_kv_heads multi_query_group_num num_attention_groups n_kv_heads \
     attn_config.kv_n_heads";

/// What is read of a layer's own section.
const PER_LAYER: [&str; 2] = ["head_dim", "num_key_value_heads"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layer {
    pub attention: Option<Attention>,
    pub state: Option<State>,
    pub summaries: Option<Summaries>,
}

/// DeepSeek V4 keeps, beside a short window, one entry for each run of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summaries {
    pub tokens_each: u64,
    /// The elements of an entry, with those of the index that searches the entries.
    pub width: u64,
    /// The 32-bit elements that a token takes until its run is summarised.
    pub pending_width: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    pub reach: Reach,
    /// Key-value heads. Latent attention has one, so every GPU holds all of it.
    pub heads: u64,
    /// The elements that one head stores for one token.
    pub width: u64,
    pub latent: bool,
}

/// How far back a layer looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Full,
    Window(u64),
    /// To the start of the current chunk of this many tokens.
    Chunk(u64),
}

/// One sequence's state in a Mamba, linear-attention or convolution layer, in elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub convolution: u64,
    /// Mamba 2 also convolves this much for each of `groups`, which GPUs cannot share. Others have no groups.
    pub per_group: u64,
    pub groups: u64,
    pub recurrent: u64,
    /// The model asks for the recurrent part in 32 bits.
    pub precise: bool,
    pub mixer: Mixer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mixer {
    #[default]
    Mamba,
    Mamba2,
    GatedDelta,
    KimiDelta,
    Convolution,
}

#[derive(Clone, PartialEq, Eq)]
enum LayerKind {
    Full,
    Window,
    Chunk,
    Recurrent,
    /// Attention and a recurrent layer side by side.
    Both,
    FeedForward,
    Unknown(String),
}

/// The layers, and the name of any kind or key that had to be taken for plain attention.
pub(super) fn read(config: &Config) -> Result<(Vec<Layer>, Option<String>)> {
    let listed = config.list("layer_types layers_block_type").map(|kinds| kinds.len() as u64);
    let count = config.count("num_hidden_layers n_layer n_layers num_layers")?.or(listed);
    let count = count.context("`num_hidden_layers` is missing")?;
    ensure!((1..=MAX_LAYERS as u64).contains(&count), "{count} layers is outside the limits of 1 to {MAX_LAYERS}");
    let kinds = kinds(config, count)?;
    let own = config.per_layer();
    let layers = kinds.iter().enumerate().map(|(index, kind)| layer(config, own.get(&index), kind, index));
    let mut layers = layers.collect::<Result<Vec<_>>>()?;
    // Nemotron's pruned Llamas drop the attention of some blocks, and group the heads of each as they like.
    for (layer, block) in layers.iter_mut().zip(config.block_attention()) {
        let heads = (config.required(HEADS)? / block.count("n_heads_in_group")?.unwrap_or(1)).max(1);
        let attends = ["no_op", "replace_with_linear"].iter().all(|key| block.switch(key) != Some(true));
        layer.attention = layer.attention.filter(|_| attends).map(|attention| Attention { heads, ..attention });
    }
    // The last layers of some Gemmas read the caches of earlier ones.
    let sharing = config.count("num_kv_shared_layers")?.unwrap_or(0);
    layers[count.saturating_sub(sharing) as usize..].fill(Layer::default());
    let unknown =
        kinds.iter().find_map(|kind| if let LayerKind::Unknown(name) = kind { Some(name.clone()) } else { None });
    let unread = own.values().flat_map(Config::keys).find(|key| !PER_LAYER.contains(key));
    Ok((layers, unknown.or(unread.map(|_| "per_layer_config".into()))))
}

/// Families spell the pattern of their layers in many ways.
fn kinds(config: &Config, count: u64) -> Result<Vec<LayerKind>> {
    let each = |kind: &dyn Fn(u64) -> LayerKind| Ok((0..count).map(kind).collect());
    let full_if = |is_full: bool, other: LayerKind| if is_full { LayerKind::Full } else { other };
    let cycle = |pattern: Vec<LayerKind>| each(&|index| pattern[index as usize % pattern.len()].clone());
    let letters = config.word("hybrid_override_pattern sliding_window_pattern").filter(|word| !word.is_empty());

    if let Some(names) = config.list("layer_types layers_block_type").filter(|names| !names.is_empty()) {
        cycle(names.iter().take(MAX_LAYERS).map(|name| named(name.as_str().unwrap_or_default())).collect())
    } else if let Some(letters) = letters {
        cycle(letters.chars().take(MAX_LAYERS).map(|letter| named(&letter.to_string())).collect())
    } else if let Some(full) = config.list("attn_layer_indices full_attn_idxs") {
        each(&|index| full_if(holds(full, index), LayerKind::Recurrent))
    } else if let Some(full) = config.list("linear_attn_config.full_attn_layers") {
        each(&|index| full_if(holds(full, index + 1), LayerKind::Recurrent))
    } else if let Some(period) = config.count("attn_layer_period")? {
        let offset = config.count("attn_layer_offset")?.unwrap_or(0);
        each(&|index| full_if(index % period == offset, LayerKind::Recurrent))
    } else if let Some(period) = config.count("full_attention_interval")? {
        each(&|index| full_if((index + 1) % period == 0, LayerKind::Recurrent))
    } else if let Some(period) = config.count("sliding_window_pattern")? {
        each(&|index| full_if((index + 1) % period == 0, LayerKind::Window))
    } else if let Some(period) = config.count("no_rope_layer_interval")?.filter(|_| config.has("attention_chunk_size"))
    {
        each(&|index| full_if((index + 1) % period == 0, LayerKind::Chunk))
    } else if config.has("mamba_d_state state_size") {
        // Granite has attention only in the layers that it lists.
        let attends = config.has("num_attention_heads") && config.family() != "granitemoehybrid";
        cycle(vec![if attends { LayerKind::Both } else { LayerKind::Recurrent }])
    } else {
        // With any of these keys the window is off, or applies only to some layers.
        let partial = config.has("use_sliding_window max_window_layers hybrid_layer_pattern");
        cycle(vec![full_if(partial, LayerKind::Window)])
    }
}

fn holds(indices: &[Value], index: u64) -> bool {
    indices.iter().take(MAX_LAYERS).any(|listed| listed.as_u64() == Some(index))
}

fn named(name: &str) -> LayerKind {
    match name.to_ascii_lowercase().as_str() {
        "full_attention" | "attention" | "*" | "g" => LayerKind::Full,
        "sliding_attention" | "compressed_sparse_attention" | "heavily_compressed_attention" | "l" => LayerKind::Window,
        "chunked_attention" => LayerKind::Chunk,
        "linear_attention" | "mamba" | "conv" | "m" => LayerKind::Recurrent,
        "hybrid" => LayerKind::Both,
        "mlp" | "moe" | "-" | "e" => LayerKind::FeedForward,
        other => LayerKind::Unknown(other.chars().take(40).collect()),
    }
}

fn layer(config: &Config, own: Option<&Config>, kind: &LayerKind, index: usize) -> Result<Layer> {
    let window = config.count("sliding_window")?.filter(|_| config.switch("use_sliding_window") != Some(false));
    let reach = match kind {
        LayerKind::Full | LayerKind::Both | LayerKind::Unknown(_) => Some(Reach::Full),
        LayerKind::Window => Some(window.map_or(Reach::Full, Reach::Window)),
        LayerKind::Chunk => Some(config.count("attention_chunk_size")?.map_or(Reach::Full, Reach::Chunk)),
        LayerKind::Recurrent | LayerKind::FeedForward => None,
    };
    Ok(Layer {
        attention: reach.map(|reach| attention(config, own, reach)).transpose()?,
        state: matches!(kind, LayerKind::Recurrent | LayerKind::Both).then(|| state(config)).transpose()?,
        summaries: summaries(config, index)?,
    })
}

/// As `CompressorStateCache` in vLLM's `deepseek_v4/compressor.py` sizes them.
fn summaries(config: &Config, index: usize) -> Result<Option<Summaries>> {
    let of_layer = |key| config.list(key)?.get(index);
    let by_kind = || config.get("compress_rates")?.get(of_layer("layer_types")?.as_str()?);
    let ratio = of_layer("compress_ratios").or_else(by_kind).and_then(Value::as_u64);
    let Some(tokens_each) = ratio.filter(|&ratio| ratio > 1) else { return Ok(None) };
    // Only the short runs are searched through an index, and they overlap.
    let (index_width, overlap) = if tokens_each == 4 { (config.count("index_head_dim")?, 2) } else { (None, 1) };
    let width = config.required("head_dim")? + index_width.unwrap_or(0);
    // A value and its score.
    Ok(Some(Summaries { tokens_each, width, pending_width: 2 * overlap * width }))
}

fn attention(config: &Config, own: Option<&Config>, reach: Reach) -> Result<Attention> {
    let query_heads = config.required(HEADS)?;
    if let Some(rank) = config.count("kv_lora_rank")? {
        let positional = config.count("qk_rope_head_dim")?.unwrap_or(0);
        // vLLM expands this one family's latent vector into ordinary keys and values.
        if config.family() == "minicpm3" {
            let width = 2 * (config.required("qk_nope_head_dim")? + positional);
            return Ok(Attention { reach, heads: query_heads, width, latent: false });
        }
        return Ok(Attention { reach, heads: 1, width: rank + positional, latent: true });
    }
    // DeepSeek V4's one vector is both key and value.
    if config.has("compress_ratios compress_rates") {
        return Ok(Attention { reach, heads: 1, width: config.required("head_dim")?, latent: true });
    }
    let one_head =
        config.switch("multi_query") == Some(true) && config.switch("new_decoder_architecture") != Some(true);
    let mut heads = if one_head { 1 } else { config.count(KV_HEADS)?.unwrap_or(query_heads) };
    let stated = config.count("head_dim attention_head_dim kv_channels hidden_size_per_head")?;
    let mut key = stated.unwrap_or(config.required(HIDDEN)?.div_ceil(query_heads));
    // Gemma 4 shapes its full layers differently from its windowed ones.
    if reach == Reach::Full {
        key = config.count("global_head_dim")?.unwrap_or(key);
        if config.switch("attention_k_eq_v") == Some(true) {
            heads = config.count("num_global_key_value_heads")?.unwrap_or(heads);
        }
    }
    if let Some(own) = own {
        key = own.count("head_dim")?.unwrap_or(key);
        heads = own.count("num_key_value_heads")?.unwrap_or(heads);
    }
    Ok(Attention { reach, heads, width: key + config.count("v_head_dim")?.unwrap_or(key), latent: false })
}

/// A convolution remembers one input fewer than its kernel is long.
fn state(config: &Config) -> Result<State> {
    let kernel =
        "linear_conv_kernel_dim linear_attn_config.short_conv_kernel_size conv_L_cache mamba_d_conv conv_kernel";
    let past = config.count(kernel)?.unwrap_or(4) - 1;
    let dtype = config.word("mamba_ssm_dtype mamba_ssm_cache_dtype");
    let precise = dtype.map_or(config.family() == "nemotron_h", |name| name == "float32");
    let plain =
        |channels, recurrent| State { convolution: product([channels, past]), recurrent, precise, ..State::default() };

    if let Some(heads) = config.count("linear_num_value_heads")? {
        // Gated DeltaNet convolves queries, keys and values.
        let (key, value) = (config.required("linear_key_head_dim")?, config.required("linear_value_head_dim")?);
        let channels = 2 * key * config.required("linear_num_key_heads")? + value * heads;
        return Ok(State { mixer: Mixer::GatedDelta, ..plain(channels, product([heads, key, value])) });
    }
    if let Some(heads) = config.count("linear_attn_config.num_heads")? {
        let width = config.required("linear_attn_config.head_dim")?;
        return Ok(State {
            precise: true,
            mixer: Mixer::KimiDelta,
            ..plain(3 * heads * width, product([heads, width, width]))
        });
    }
    if config.has("conv_L_cache") {
        return Ok(State { mixer: Mixer::Convolution, ..plain(config.required("conv_dim hidden_size")?, 0) });
    }
    let size = config.required("mamba_d_state ssm_state_size state_size")?;
    let width = if config.word("mamba_d_head").as_deref() == Some("auto") {
        None
    } else {
        config.count("mamba_d_head mamba_head_dim")?
    };
    let heads = config.count("mamba_n_heads mamba_num_heads")?.zip(width);
    let expanded = config.required(HIDDEN)? * config.count("mamba_expand expand")?.unwrap_or(2);
    let channels = config.count("mamba_d_ssm")?.or(heads.map(|(heads, width)| heads * width)).unwrap_or(expanded);
    let groups = config.count("mamba_n_groups mamba_ngroups n_groups")?.unwrap_or(0);
    let mixer = if groups > 0 { Mixer::Mamba2 } else { Mixer::Mamba };
    Ok(State { mixer, groups, per_group: product([2, size, past]), ..plain(channels, product([channels, size])) })
}
