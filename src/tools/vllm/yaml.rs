//! A `--config` file, turned into the flags that vLLM makes of it.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use crate::files;
use crate::size::{KIB, MIB, Size};

const MAX_BYTES: u64 = 256 * KIB;
const MAX_DEPTH: usize = 32;
/// The memory that its values may take, with every alias written out.
const MAX_EXPANDED: u64 = 16 * MIB;
/// About what a value costs in a map.
const VALUE_BYTES: u64 = 256;

pub(super) fn read(path: &Path, keeps_false: bool) -> Result<Vec<String>> {
    words(&files::read_text(path, MAX_BYTES)?, keeps_false).with_context(|| path.display().to_string())
}

/// `vllm serve` drops an entry that is false, where the older entry point turns the switch off.
pub fn words(text: &str, keeps_false: bool) -> Result<Vec<String>> {
    let mut reader = Reader { parser: Parser::new_from_str(text), anchors: HashMap::new(), expanded: 0 };
    let Some(Value::Object(entries)) = reader.next(0)? else { bail!("not a list of `flag: value` entries") };
    let mut words = Vec::new();
    for (key, value) in entries {
        match value {
            Value::Bool(true) => words.push(format!("--{key}")),
            Value::Bool(false) => words.extend(keeps_false.then(|| format!("--no-{key}"))),
            Value::Array(items) if items.is_empty() => {}
            Value::Array(items) => words.extend([format!("--{key}")].into_iter().chain(items.into_iter().map(word))),
            value => words.extend([format!("--{key}"), word(value)]),
        }
    }
    Ok(words)
}

fn word(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => "None".into(),
        other => other.to_string(),
    }
}

/// Builds values from the parser's events, since its own loader copies aliases without bound.
struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    /// Each with its share of `expanded`.
    anchors: HashMap<usize, (Value, u64)>,
    expanded: u64,
}

impl Reader<'_> {
    /// `None` at the end of a list, a map or the text.
    fn next(&mut self, depth: usize) -> Result<Option<Value>> {
        ensure!(depth <= MAX_DEPTH, "nested deeper than the limit of {MAX_DEPTH}");
        let before = self.expanded;
        let (value, anchor) = match self.parser.next_token().context("not valid YAML")?.0 {
            Event::StreamStart | Event::DocumentStart => return self.next(depth),
            Event::Scalar(text, style, anchor, _) => {
                self.charge(text.len() as u64)?;
                (if style == TScalarStyle::Plain { plain(text) } else { text.into() }, anchor)
            }
            Event::SequenceStart(anchor, _) => {
                (std::iter::from_fn(|| self.next(depth + 1).transpose()).collect::<Result<_>>()?, anchor)
            }
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?.into(), anchor),
            Event::Alias(anchor) => {
                let (value, bytes) =
                    self.anchors.get(&anchor).cloned().context("an alias lies inside its own anchor")?;
                self.charge(bytes)?;
                (value, 0)
            }
            _ => return Ok(None),
        };
        self.charge(VALUE_BYTES)?;
        if anchor > 0 {
            let bytes = self.expanded - before;
            self.charge(bytes)?;
            self.anchors.insert(anchor, (value.clone(), bytes));
        }
        Ok(Some(value))
    }

    fn map(&mut self, depth: usize) -> Result<Map<String, Value>> {
        let (mut inherited, mut own) = (Map::new(), Map::new());
        while let Some(key) = self.next(depth)? {
            match (word(key), self.next(depth)?.unwrap_or_default()) {
                (key, Value::Object(entries)) if key == "<<" => inherited.extend(entries),
                (key, value) => _ = own.insert(key, value),
            }
        }
        inherited.extend(own);
        Ok(inherited)
    }

    fn charge(&mut self, bytes: u64) -> Result<()> {
        self.expanded += bytes;
        ensure!(self.expanded <= MAX_EXPANDED, "its values expand past the limit of {}", Size(MAX_EXPANDED));
        Ok(())
    }
}

/// PyYAML reads YAML 1.1, where `yes` and `off` are booleans.
fn plain(text: String) -> Value {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => true.into(),
        "false" | "no" | "off" => false.into(),
        "" | "~" | "null" => Value::Null,
        _ => text.parse().map_or(text.into(), Value::Number),
    }
}
