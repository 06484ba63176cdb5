//! What the name of a model file tells: its place among the shards, and its quant.

/// In the names of the draft heads that a repository ships, in the order that llama-server prefers them.
pub const HEAD_MARKS: [&str; 4] = ["mtp-", "dspark-", "dflash-", "eagle3-"];

/// A name such as `STEM-00002-of-00003.gguf`.
#[derive(Clone, Copy, Debug)]
pub struct Shard<'a> {
    pub stem: &'a str,
    pub number: u64,
    pub count: u64,
    digits: usize,
    /// The count as it is written, and the extension.
    ending: &'a str,
}

impl<'a> Shard<'a> {
    pub fn named(name: &'a str) -> Option<Self> {
        let (start, ending) = name.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let count = ending.split_once('.')?.0.parse().ok()?;
        Some(Self { stem, number: number.parse().ok()?, count, digits: number.len(), ending })
    }

    /// The name of another shard of the same model.
    pub fn sibling(&self, number: u64) -> String {
        format!("{}-{number:0digits$}-of-{}", self.stem, self.ending, digits = self.digits)
    }
}

/// A GGUF file's name without its extension and its shard's number. `None` for any other file.
pub fn gguf_stem(name: &str) -> Option<&str> {
    let (whole, _) = name.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))?;
    Some(Shard::named(name).map_or(whole, |shard| shard.stem))
}

/// What all quants of one model share: `qwen3-8b` for the stem `Qwen3-8B-UD-Q4_K_XL`.
pub fn without_quant(stem: &str) -> String {
    let mut name = stem.to_lowercase();
    let start = name.match_indices(['-', '.', '_']).map(|(at, _)| at).find(|at| is_quant(&name[at + 1..]));
    name.truncate(start.unwrap_or(name.len()));
    name
}

fn is_quant(text: &str) -> bool {
    // Publishers mark their own recipes so.
    let text = text.strip_prefix("ud-").or_else(|| text.strip_prefix("i1-")).unwrap_or(text);
    let mut parts = text.split('_');
    let is_suffix = |part: &str| (1..=3).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_alphanumeric());
    match parts.next().unwrap_or_default().as_bytes() {
        [b'q', bits] | [b'i' | b't', b'q', bits] => bits.is_ascii_digit() && parts.all(is_suffix),
        _ => matches!(text, "f16" | "bf16" | "f32" | "mxfp4" | "mxfp4_moe"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_names_its_siblings_with_as_many_digits() {
        assert_eq!(Shard::named("a/m-00001-of-00012.gguf").unwrap().sibling(12), "a/m-00012-of-00012.gguf");
        assert_eq!(Shard::named("model-1-of-000002.bin").unwrap().sibling(2), "model-2-of-000002.bin");
        assert!(["m.gguf", "best-of-3.gguf", "a-1-of-many.gguf"].iter().all(|name| Shard::named(name).is_none()));
    }

    #[test]
    fn quants_of_one_model_share_a_name() {
        for name in ["Q3-8B-UD-Q4_K_XL.gguf", "q3-8b.i1-IQ2_XXS.GGUF", "Q3-8B_BF16-00001-of-00002.gguf", "Q3-8B.gguf"] {
            assert_eq!(without_quant(gguf_stem(name).unwrap()), "q3-8b", "{name}");
        }
        assert_eq!(without_quant("m-Q4_K_M-tuned"), "m-q4_k_m-tuned");
        assert_eq!(gguf_stem("m-00001-of-00002.safetensors"), None);
    }
}
