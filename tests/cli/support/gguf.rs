//! GGUF files with the shapes of well-known models and no weights in them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// A ggml type: its id, the elements in a block, and the bytes in a block.
#[derive(Clone, Copy, PartialEq)]
pub struct Type(pub u32, pub u64, pub u64);

pub const F32: Type = Type(0, 1, 4);
pub const F16: Type = Type(1, 1, 2);
pub const Q8_0: Type = Type(8, 32, 34);
pub const Q4_K: Type = Type(12, 256, 144);
pub const Q6_K: Type = Type(14, 256, 210);

/// A metadata value: its type id and its bytes.
#[derive(Clone)]
pub struct Value(pub u32, pub Vec<u8>);

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self(4, number.to_le_bytes().into())
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self(7, vec![flag.into()])
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self(8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat())
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        let items: Vec<Value> = items.into_iter().map(Into::into).collect();
        let mut bytes = [&items[0].0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
        bytes.extend(items.into_iter().flat_map(|item| item.1));
        Self(9, bytes)
    }
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub blocks: u32,
    pub embedding: u32,
    pub feed_forward: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head: u32,
    pub vocabulary: u32,
    pub context: u32,
}

impl Shape {
    /// In the order of the fields.
    pub fn of([blocks, embedding, feed_forward, heads, kv_heads, head, vocabulary, context]: [u32; 8]) -> Self {
        Self { blocks, embedding, feed_forward, heads, kv_heads, head, vocabulary, context }
    }
}

#[derive(Clone)]
pub struct Gguf {
    architecture: String,
    keys: BTreeMap<String, Value>,
    tensors: Vec<(String, Vec<u32>, Type)>,
}

/// The ready shapes match those of `tests/lab/models.py`, so the lab's measurements hold for them.
impl Gguf {
    /// Llama 3.1 8B Q4_K_M: 4.6 GiB, 33 layers, 128 KiB of cache a token, trained on 131072.
    pub fn llama_8b() -> Self {
        Self::llama_8b_in(Q4_K)
    }

    pub fn llama_8b_in(quant: Type) -> Self {
        Self::dense("llama", Shape::of([32, 4096, 14336, 32, 8, 128, 128_256, 131_072]), quant)
    }

    /// Llama 3.3 70B Q4_K_M: 39.6 GiB, 81 layers.
    pub fn llama_70b() -> Self {
        Self::dense("llama", Shape::of([80, 8192, 28672, 64, 8, 128, 128_256, 131_072]), Q4_K)
    }

    /// Qwen2.5 0.5B Q8_0: 0.5 GiB, 25 layers, tied output, trained on 32768.
    pub fn qwen_half_b() -> Self {
        Self::dense("qwen2", Shape::of([24, 896, 4864, 14, 2, 64, 151_936, 32768]), Q8_0).without("output.weight")
    }

    /// Qwen3 14B Q4_K_M: 8.4 GiB, 41 layers, trained on 40960.
    pub fn qwen_14b() -> Self {
        Self::dense("qwen3", Shape::of([40, 5120, 17408, 40, 8, 128, 151_936, 40960]), Q4_K)
    }

    /// Qwen3 30B-A3B Q4_K_M: 17.3 GiB, 49 layers, each with 128 experts.
    pub fn moe() -> Self {
        Self::dense("qwen3moe", Shape::of([48, 2048, 6144, 32, 4, 128, 151_936, 262_144]), Q4_K).experts(128, 8, 768)
    }

    /// Gemma 3 12B Q4_K_M: 6.8 GiB, 49 layers, of which five in six see 1024 tokens; tied output.
    pub fn sliding_window() -> Self {
        Self::dense("gemma3", Shape::of([48, 3840, 15360, 16, 8, 256, 262_208, 131_072]), Q4_K)
            .set("attention.sliding_window", 1024)
            .without("output.weight")
            .tensor("token_embd.weight", &[3840, 262_208], Q6_K)
    }

    /// Close to Qwen3-Next 80B Q4_K_M: 45 GiB, 49 layers with experts, of which three in four are recurrent.
    pub fn hybrid() -> Self {
        Self::dense("qwen3next", Shape::of([48, 2048, 5120, 16, 2, 256, 151_936, 262_144]), Q4_K)
            .experts(512, 10, 512)
            .set("ssm.conv_kernel", 4)
            .set("ssm.state_size", 128)
            .set("ssm.group_count", 16)
            .set("ssm.time_step_rank", 32)
            .set("ssm.inner_size", 4096)
    }

    /// Close to Gemma 3's F16 vision projector: 0.8 GiB.
    pub fn projector() -> Self {
        let mut file = Self::new("clip")
            .key("general.type", "mmproj")
            .set("projector_type", "gemma3")
            .set("has_vision_encoder", true)
            .set("vision.image_size", 896)
            .set("vision.patch_size", 14)
            .set("vision.embedding_length", 1152)
            .set("vision.feed_forward_length", 4304)
            .set("vision.block_count", 27)
            .set("vision.attention.head_count", 16)
            .tensor("v.position_embd.weight", &[1152, 4096], F32)
            .tensor("mm.input_projection.weight", &[3840, 1152], F16);
        for i in 0..27 {
            for name in ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"] {
                let rows = if name.starts_with("ffn") { 4304 } else { 1152 };
                file = file.tensor(&format!("v.blk.{i}.{name}.weight"), &[1152, rows], F16);
            }
        }
        file
    }
}

impl Gguf {
    pub fn new(architecture: &str) -> Self {
        let empty = Self { architecture: architecture.into(), keys: BTreeMap::new(), tensors: Vec::new() };
        empty.key("general.architecture", architecture)
    }

    /// A plain transformer with a four-word tokenizer. `Q4_K` is mixed with `Q6_K` as in Q4_K_M.
    pub fn dense(architecture: &str, shape: Shape, quant: Type) -> Self {
        let Shape { blocks, embedding: e, feed_forward: f, heads, kv_heads, head, vocabulary, context } = shape;
        let fine = if quant == Q4_K { Q6_K } else { quant };
        let mut file = Self::new(architecture)
            .set("block_count", blocks)
            .set("context_length", context)
            .set("embedding_length", e)
            .set("feed_forward_length", f)
            .set("attention.head_count", heads)
            .set("attention.head_count_kv", kv_heads)
            .key("tokenizer.ggml.model", "gpt2")
            .key("tokenizer.ggml.tokens", vec!["a", "b", "<s>", "</s>"])
            .tensor("token_embd.weight", &[e, vocabulary], quant)
            .tensor("output_norm.weight", &[e], F32)
            .tensor("output.weight", &[e, vocabulary], fine);
        if head * heads != e {
            file = file.set("attention.key_length", head).set("attention.value_length", head);
        }
        for i in 0..blocks {
            let finer = i < blocks / 8 || i >= 7 * blocks / 8 || (i - blocks / 8) % 3 == 2;
            let mixed = if finer { fine } else { quant };
            let weights: [(_, &[u32], _); 9] = [
                ("attn_norm", &[e], F32),
                ("ffn_norm", &[e], F32),
                ("attn_q", &[e, heads * head], quant),
                ("attn_k", &[e, kv_heads * head], quant),
                ("attn_v", &[e, kv_heads * head], mixed),
                ("attn_output", &[heads * head, e], quant),
                ("ffn_gate", &[e, f], quant),
                ("ffn_up", &[e, f], quant),
                ("ffn_down", &[f, e], mixed),
            ];
            file.tensors
                .extend(weights.map(|(name, size, kind)| (format!("blk.{i}.{name}.weight"), size.into(), kind)));
        }
        file
    }

    /// Turns each block's feed-forward weights into `count` experts of this width.
    pub fn experts(mut self, count: u32, used: u32, width: u32) -> Self {
        let mut routers = Vec::new();
        for (name, size, _) in &mut self.tensors {
            if name.ends_with("ffn_down.weight") {
                routers.push((name.replace("down", "gate_inp"), vec![size[1], count], F32));
                *size = vec![width, size[1], count];
            } else if name.ends_with("ffn_up.weight") || name.ends_with("ffn_gate.weight") {
                *size = vec![size[0], width, count];
            } else {
                continue;
            }
            *name = name.replace(".weight", "_exps.weight");
        }
        self.tensors.extend(routers);
        self.set("expert_count", count).set("expert_used_count", used).set("expert_feed_forward_length", width)
    }

    /// Sets a key under the architecture's name.
    pub fn set(self, key: &str, value: impl Into<Value>) -> Self {
        let key = format!("{}.{key}", self.architecture);
        self.key(&key, value)
    }

    pub fn key(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.keys.insert(key.into(), value.into());
        self
    }

    /// Adds a tensor, or replaces the one of that name.
    pub fn tensor(self, name: &str, size: &[u32], kind: Type) -> Self {
        let mut file = self.without(name);
        file.tensors.push((name.into(), size.into(), kind));
        file
    }

    /// Removes the key or tensor with this full name.
    pub fn without(mut self, name: &str) -> Self {
        self.keys.remove(name);
        self.tensors.retain(|tensor| tensor.0 != name);
        self
    }

    pub fn header(&self) -> Vec<u8> {
        self.encode().0
    }

    /// The size of the whole file.
    pub fn size(&self) -> u64 {
        self.encode().1
    }

    /// Writes the whole file, with a hole for its weights.
    pub fn write(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.write_header(path);
        File::options().write(true).open(&path).unwrap().set_len(self.size()).unwrap();
        path
    }

    /// Writes what an interrupted download would leave.
    pub fn write_header(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, self.header()).unwrap();
        path.into()
    }

    /// Only the first shard keeps the metadata.
    pub fn shards(&self, count: u16) -> Vec<Self> {
        let short = |number: u16| Value(2, number.to_le_bytes().into());
        let shard = |(tensors, index): (&[_], u16)| {
            let keys = if index == 0 { self.keys.clone() } else { BTreeMap::new() };
            Self { architecture: self.architecture.clone(), keys, tensors: tensors.to_vec() }
                .key("split.no", short(index))
                .key("split.count", short(count))
                .key("split.tensors.count", self.tensors.len() as u32)
        };
        self.tensors.chunks(self.tensors.len().div_ceil(count.into())).zip(0..).map(shard).collect()
    }

    /// Writes `STEM-00001-of-0000N.gguf` and its siblings, and returns the first.
    pub fn write_shards(&self, stem: impl AsRef<Path>, count: u16) -> PathBuf {
        let path = |number| format!("{}-{number:05}-of-{count:05}.gguf", stem.as_ref().display());
        for (shard, number) in self.shards(count).iter().zip(1..) {
            shard.write(path(number));
        }
        path(1).into()
    }

    fn encode(&self) -> (Vec<u8>, u64) {
        let mut out = b"GGUF\x03\0\0\0".to_vec();
        out.extend([self.tensors.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes()).concat());
        for (key, Value(kind, bytes)) in &self.keys {
            out.extend([&Value::from(key.as_str()).1[..], &kind.to_le_bytes(), bytes].concat());
        }
        let mut offset = 0u64;
        for (name, size, Type(id, block, block_bytes)) in &self.tensors {
            let size = size.iter().map(|&length| u64::from(length));
            out.extend(Value::from(name.as_str()).1);
            out.extend((size.len() as u32).to_le_bytes());
            out.extend(size.clone().flat_map(u64::to_le_bytes));
            out.extend([&id.to_le_bytes()[..], &offset.to_le_bytes()].concat());
            offset += (size.product::<u64>() / block * block_bytes).next_multiple_of(32);
        }
        let size = (out.len() as u64).next_multiple_of(32) + offset;
        (out, size)
    }
}
