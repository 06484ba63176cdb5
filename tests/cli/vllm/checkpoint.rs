//! Checkpoints that are a header and a hole, and installations that are all name.

use std::fs::File;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::support::Sandbox;

pub fn fixture(name: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/vllm").join(name)).unwrap()
}

/// A `vllm` on `PATH` that does nothing.
pub fn install(sandbox: &Sandbox, version: &str) {
    sandbox.script("bin/vllm", "exit 0");
    sandbox.write(format!("lib/python3.12/site-packages/vllm-{version}.dist-info/METADATA"), "");
}

#[derive(Clone)]
pub struct Checkpoint {
    pub config: Value,
    /// Each with its name, type and shape.
    pub tensors: Vec<(String, &'static str, Vec<u64>)>,
}

impl Checkpoint {
    /// The families whose tensors `named` knows. Any other gets one of a single weight.
    pub const WITH_TENSORS: [&str; 8] =
        ["gemma3-27b", "qwen2", "qwen3-yarn", "llama-8b", "llama-awq", "llama-tied", "mistral", "qwen3-moe"];

    /// One of `configs.json`.
    pub fn named(name: &str) -> Self {
        let config = serde_json::from_str::<Value>(&fixture("configs.json")).unwrap()[name].take();
        let mut checkpoint = Self { config, tensors: Vec::new() };
        if Self::WITH_TENSORS.contains(&name) {
            checkpoint.add_tensors();
        } else {
            checkpoint.tensors.push(("model.norm.weight".into(), "BF16", vec![1]));
        }
        if checkpoint.config["quantization_config"]["quant_method"] == "awq" {
            checkpoint.quantise();
        }
        checkpoint
    }

    /// One of `logs/shapes.json`, which counts an average layer's weights by how GPUs share them.
    pub fn published(name: &str) -> Self {
        let shape = serde_json::from_str::<Value>(&fixture("logs/shapes.json")).unwrap()[name].take();
        let size = |key: &str| shape["config"][key].as_u64().unwrap();
        let mut tensors = Vec::new();
        let mut add = |name: &str, count: Option<u64>, bits: Option<f64>| {
            let stored = |count| bits.map_or(("BF16", count), |bits| ("U8", (count as f64 * bits / 8.0) as u64));
            tensors.extend(count.map(stored).map(|(dtype, length)| (format!("{name}.weight"), dtype, vec![1, length])));
        };
        let table = Some(size("vocab_size") * size("hidden_size"));
        add("model.embed_tokens", table, None);
        add("lm_head", table.filter(|_| shape["config"]["tie_word_embeddings"] != true), None);
        add("vision_tower", shape["vision"].as_u64(), None);
        let bits = shape["bits"].as_f64();
        for layer in 0..size("num_hidden_layers") {
            for (tensor, kind, bits) in [
                ("mlp.up_proj", "matrices", bits),
                ("self_attn.k_proj", "keys_and_values", bits),
                ("mlp.experts", "experts", shape["expert_bits"].as_f64()),
                ("mlp.gate", "whole", None),
            ] {
                add(&format!("model.layers.{layer}.{tensor}"), shape["layer"][kind].as_u64(), bits);
            }
        }
        Self { config: shape["config"].clone(), tensors }
    }

    fn add_tensors(&mut self) {
        let config = &self.config;
        let size = |key: &str| config[key].as_u64().unwrap_or(0);
        let dtype = if config["torch_dtype"] == "float32" { "F32" } else { "BF16" };
        let mut add = |name: &str, shape: &[u64]| self.tensors.push((format!("{name}.weight"), dtype, shape.into()));
        let (hidden, heads) = (size("hidden_size"), size("num_attention_heads"));
        let head = config["head_dim"].as_u64().unwrap_or(hidden / heads);
        add("model.embed_tokens", &[size("vocab_size"), hidden]);
        add("model.norm", &[hidden]);
        if config["tie_word_embeddings"] != true && config["model_type"] != "gemma3_text" {
            add("lm_head", &[size("vocab_size"), hidden]);
        }
        for layer in 0..size("num_hidden_layers") {
            let mut add = |name: &str, shape: &[u64]| add(&format!("model.layers.{layer}.{name}"), shape);
            add("input_layernorm", &[hidden]);
            add("post_attention_layernorm", &[hidden]);
            let shared = size("num_key_value_heads");
            for (name, heads) in [("q", heads), ("k", shared), ("v", shared), ("o", heads)] {
                add(&format!("self_attn.{name}_proj"), &[heads * head, hidden]);
            }
            let experts = size("num_experts");
            if experts > 0 {
                add("mlp.gate", &[experts, hidden]);
            }
            for name in ["gate", "up", "down"] {
                match experts {
                    0 => add(&format!("mlp.{name}_proj"), &[size("intermediate_size"), hidden]),
                    _ => add(&format!("mlp.experts.{name}_proj"), &[experts, size("moe_intermediate_size"), hidden]),
                }
            }
        }
    }

    /// AWQ packs eight weights into 32 bits, and has a zero and a scale for each 128.
    fn quantise(&mut self) {
        for (name, dtype, shape) in std::mem::take(&mut self.tensors) {
            match (name.strip_suffix("_proj.weight"), &shape[..]) {
                (Some(stem), &[outputs, inputs]) => self.tensors.extend([
                    (format!("{stem}_proj.qweight"), "I32", vec![inputs, outputs / 8]),
                    (format!("{stem}_proj.qzeros"), "I32", vec![inputs / 128, outputs / 8]),
                    (format!("{stem}_proj.scales"), "F16", vec![inputs / 128, outputs]),
                ]),
                _ => self.tensors.push((name, dtype, shape)),
            }
        }
    }

    /// Each file's name and content, and the length that it would have with its weights.
    pub fn files(&self, shards: usize) -> Vec<(String, Vec<u8>, u64)> {
        let text =
            |name: &str, value: &Value| (name.to_owned(), value.to_string().into(), value.to_string().len() as u64);
        let mut files = vec![text("config.json", &self.config)];
        let (mut weight_map, mut total) = (Map::new(), 0);
        for shard in 0..shards {
            let numbered = format!("model-{:05}-of-{shards:05}.safetensors", shard + 1);
            let file = if shards == 1 { "model.safetensors".into() } else { numbered };
            let (mut header, mut end) = (json!({"__metadata__": {"format": "pt"}}), 0);
            for (name, dtype, shape) in self.tensors.iter().skip(shard).step_by(shards) {
                let bits: u64 = dtype.trim_matches(char::is_alphabetic).parse().unwrap();
                let bytes = shape.iter().product::<u64>() * bits / 8;
                header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes]});
                weight_map.insert(name.clone(), file.clone().into());
                end += bytes;
            }
            let start = safetensors(&header.to_string());
            total += end;
            files.push((file, start.clone(), start.len() as u64 + end));
        }
        // Wrong, as DeepSeek V3's is.
        let index = json!({"metadata": {"total_size": 2 * total}, "weight_map": weight_map});
        files.extend((shards > 1).then(|| text("model.safetensors.index.json", &index)));
        files
    }

    pub fn write(&self, sandbox: &Sandbox, folder: &str) {
        self.write_shards(sandbox, folder, 1);
    }

    pub fn write_shards(&self, sandbox: &Sandbox, folder: &str, shards: usize) {
        for (name, content, length) in self.files(shards) {
            let path = sandbox.write(format!("{folder}/{name}"), content);
            File::options().write(true).open(path).unwrap().set_len(length).unwrap();
        }
    }
}

pub fn safetensors(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

/// What `check` says of a command as typed.
pub fn asked(sandbox: &Sandbox, gpus: usize, args: &str) -> Value {
    let run = sandbox.run(&format!("check --format json --vram {} vllm serve {args}", vec!["60G"; gpus].join(",")));
    let asked = run.json()["asked"].take();
    assert!(asked.is_object(), "{args}: {run}");
    asked
}

/// One field of each GPU in an estimate.
pub fn per_gpu(estimate: &Value, field: &str) -> Vec<u64> {
    estimate["gpus"].as_array().unwrap().iter().map(|gpu| gpu[field].as_u64().unwrap()).collect()
}

/// vLLM 0.33 on simulated cards, with Llama 3.1 8B in the folder `llama-8b`.
pub fn machine(cards: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with_cards(cards);
    install(&sandbox, "0.33.0");
    Checkpoint::named("llama-8b").write(&sandbox, "llama-8b");
    sandbox
}

/// The words that the guard writes for each change.
#[track_caller]
pub fn written(sandbox: &Sandbox, command: &str) -> String {
    let run = sandbox.run(&format!("check --format json {command}"));
    assert!(matches!(run.status, Some(0 | 1)), "{command}: {run}");
    let report = run.json();
    let words = report["changes"].as_array().unwrap().iter().map(|change| change["written"].as_str().unwrap());
    words.collect::<Vec<_>>().join(" ")
}
