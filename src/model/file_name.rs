//! What the name of a model file tells: its place among the shards, and its quant.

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_names_its_siblings_with_as_many_digits() {
        assert_eq!(Shard::named("a/m-00001-of-00012.gguf").unwrap().sibling(12), "a/m-00012-of-00012.gguf");
        assert_eq!(Shard::named("model-1-of-000002.bin").unwrap().sibling(2), "model-2-of-000002.bin");
        assert!(["m.gguf", "best-of-3.gguf", "a-1-of-many.gguf"].iter().all(|name| Shard::named(name).is_none()));
    }
}
