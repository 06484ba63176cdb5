//! `.kcpps` and `.kcppt` files: one flat JSON object.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::options::{KEYS, OptionValue};
use crate::size::{KIB, MIB};

/// A template may carry a whole story, with pictures.
pub const FILE_LIMIT: u64 = 16 * MIB;
const VALUE_LIMIT: u64 = 256 * KIB;

/// Whether KoboldCpp takes this model's name for a config file.
pub fn is_named(word: &OsStr) -> bool {
    let name = word.to_string_lossy().to_lowercase();
    [".kcpps", ".kcppt"].iter().any(|ending| name.trim_end_matches("?download=true").ends_with(ending))
}

/// A place in `KEYS`. All the keys that do not matter are one key, so passwords and stories are never kept.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(from = "String")]
struct Key(Option<usize>);

impl From<String> for Key {
    fn from(name: String) -> Self {
        Self(KEYS.iter().position(|key| *key == name))
    }
}

pub fn parse(text: &str) -> Result<BTreeMap<&'static str, OptionValue>> {
    let object: BTreeMap<Key, &RawValue> = serde_json::from_str(text).context("not a JSON object")?;
    let known = object.into_iter().filter_map(|(key, json)| Some((KEYS[key.0?], json)));
    known.map(|(key, json)| Ok((key, value(json.get()).with_context(|| format!("\"{key}\""))?))).collect()
}

fn value(json: &str) -> Result<OptionValue> {
    ensure!(json.len() as u64 <= VALUE_LIMIT, "longer than the limit of {} KiB", VALUE_LIMIT / KIB);
    Ok(match serde_json::from_str(json)? {
        Json::Null | Json::Bool(false) => OptionValue::Off,
        Json::Bool(true) => OptionValue::On,
        Json::Array(items) => OptionValue::List(items.into_iter().map(word).collect::<Result<_>>()?),
        other => OptionValue::Word(word(other)?),
    })
}

fn word(json: Json) -> Result<OsString> {
    match json {
        Json::String(text) => Ok(text.into()),
        // As a float, `8192.0` is written `8192`.
        Json::Number(number) => Ok(number.as_f64().unwrap_or_default().to_string().into()),
        _ => bail!("neither a number nor text"),
    }
}
