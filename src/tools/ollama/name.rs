//! Model names: `[host/][namespace/]model[:tag]`.

use std::fmt;

const DEFAULT_HOST: &str = "registry.ollama.ai";
/// The same registry, as 0.40 writes it.
const DEFAULT_HOST_ALIAS: &str = "ollama.com";
const DEFAULT_NAMESPACE: &str = "library";
const DEFAULT_TAG: &str = "latest";

/// Compares as Ollama looks names up: without regard to case. Displays as `ollama list` shows it.
#[derive(Clone, Debug)]
pub struct Name {
    /// Host, namespace, model and tag.
    parts: [String; 4],
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.split_once("://").map_or(text, |(_, rest)| rest);
        let text = text.strip_suffix(":local").unwrap_or(text);
        let (path, tag) = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((text, DEFAULT_TAG));
        let mut from_right = path.rsplitn(3, '/');
        let model = from_right.next()?;
        let namespace = from_right.next().unwrap_or(DEFAULT_NAMESPACE);
        Self::from_parts([from_right.next().unwrap_or(DEFAULT_HOST), namespace, model, tag])
    }

    pub fn from_parts(mut parts: [&str; 4]) -> Option<Self> {
        if parts[0].eq_ignore_ascii_case(DEFAULT_HOST_ALIAS) {
            parts[0] = DEFAULT_HOST;
        }
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let is_valid = |part: &&str| part.starts_with(is_word) && part.chars().all(|c| is_word(c) || "-.:".contains(c));
        parts.iter().all(is_valid).then(|| Self { parts: parts.map(str::to_owned) })
    }

    /// The same for equal names, and their order.
    pub fn key(&self) -> [String; 4] {
        self.parts.each_ref().map(|part| part.to_ascii_lowercase())
    }

    /// Whether the two differ in no more than the tag.
    pub fn is_same_model(&self, other: &Self) -> bool {
        self.parts[..3].iter().zip(&other.parts).all(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs))
    }

    /// Whether Ollama's own servers run it.
    pub fn is_cloud(&self) -> bool {
        self.parts[3].rsplit('-').next().is_some_and(|last| last.eq_ignore_ascii_case("cloud"))
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.parts.iter().zip(&other.parts).all(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts.each_ref().map(String::as_str) {
            [DEFAULT_HOST, DEFAULT_NAMESPACE, model, tag] => write!(f, "{model}:{tag}"),
            [DEFAULT_HOST, namespace, model, tag] => write!(f, "{namespace}/{model}:{tag}"),
            [host, namespace, model, tag] => write!(f, "{host}/{namespace}/{model}:{tag}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_parts_get_the_defaults() {
        for (typed, shown) in [
            ("llama3.1", "llama3.1:latest"),
            ("https://registry.ollama.ai/library/qwen3:14b", "qwen3:14b"),
            ("ollama.com/library/qwen3:14b", "qwen3:14b"),
            ("qwen3:14b:local", "qwen3:14b"),
            ("me/model", "me/model:latest"),
            ("hf.co/Me/Repo-GGUF:Q4_K_M", "hf.co/Me/Repo-GGUF:Q4_K_M"),
            ("box:5000/me/model", "box:5000/me/model:latest"),
        ] {
            assert_eq!(Name::parse(typed).unwrap().to_string(), shown);
        }
    }

    #[test]
    fn case_does_not_matter() {
        assert_eq!(Name::parse("HF.co/me/repo:q4_k_m"), Name::parse("hf.co/Me/Repo:Q4_K_M"));
        assert_ne!(Name::parse("qwen3"), Name::parse("qwen3:14b"));
    }

    #[test]
    fn what_ollama_rejects_is_no_name() {
        for text in ["", "a:", "../a", "a/b/c/d", "a b", ".hidden", "é"] {
            assert_eq!(Name::parse(text), None, "{text}");
        }
    }

    #[test]
    fn cloud_models_are_known_by_their_tag() {
        let cloud = ["glm:cloud", "gpt-oss:120b-cloud", "gpt-oss:120b:cloud", "cloud", "a:soundcloud"];
        assert_eq!(cloud.map(|name| Name::parse(name).unwrap().is_cloud()), [true, true, true, false, false]);
    }
}
