//! A model from the server's listing of its keys and tensors, for when its file is out of reach.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::model::Model;
use crate::model::gguf::{self, Tensor, Value};

/// What Ollama calls the IQ types, and the largest of them.
const UNNAMED_TYPE: (&str, &str) = ("unknown", "IQ4_NL");

pub type Keys = serde_json::Map<String, Json>;

#[derive(Debug, Deserialize)]
pub struct ListedTensor {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    shape: Vec<u64>,
}

pub fn model(keys: &Keys, listed: &[ListedTensor]) -> Result<Model> {
    let is_unnamed = |tensor: &ListedTensor| tensor.kind == UNNAMED_TYPE.0;
    let tensor = |tensor: &ListedTensor| {
        Tensor::listed(&tensor.name, if is_unnamed(tensor) { UNNAMED_TYPE.1 } else { &tensor.kind }, &tensor.shape)
    };
    let mut model = describe(keys, listed.iter().map(tensor).collect::<Result<_>>()?)?;
    // Lists of a value for each block come back empty.
    let is_lost = |value: &Json| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    let lacks_lists = keys.iter().any(|(key, value)| key.contains(".attention.") && is_lost(value));
    let all_tensors = keys.get("split.tensors.count").and_then(Json::as_u64).unwrap_or(0);
    ensure!(all_tensors <= listed.len() as u64, "its files are out of reach, and the server describes only one shard");
    if lacks_lists || listed.iter().any(is_unnamed) {
        model.doubt.get_or_insert_with(|| "its file is out of reach, and the server describes it only in part".into());
    }
    Ok(model)
}

/// Of a projector only the count of parameters is listed. They are f16 in nearly all.
pub fn projector(keys: &Keys) -> Result<Model> {
    let parameters = keys.get("general.parameter_count").and_then(Json::as_u64).unwrap_or(0);
    describe(keys, vec![Tensor::listed("v.weight", "F16", &[parameters])?])
}

fn describe(keys: &Keys, tensors: Vec<Tensor>) -> Result<Model> {
    gguf::from_listing(keys.iter().filter_map(|(key, json)| Some((key.clone(), value(json)?))), tensors)
}

/// `None` for what no estimate reads, such as fractions and lists of text.
fn value(json: &Json) -> Option<Value> {
    let number = |json: &Json| json.as_u64().or(json.as_bool().map(u64::from));
    match json {
        Json::String(text) => Some(Value::Text(text.clone())),
        Json::Array(items) if !items.is_empty() => {
            items.iter().map(|item| number(item)?.try_into().ok()).collect::<Option<_>>().map(Value::Numbers)
        }
        _ => number(json).map(Value::Number),
    }
}
