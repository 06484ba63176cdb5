//! What outlives a launch: claims on VRAM, running servers, generated presets, and learned shortfalls.
//!
//! State that is missing, damaged or unwritable never stops a launch.
//! A model's name is stored as it is given, so callers take any secret out of it first.

pub mod claims;
pub mod learned;
pub mod presets;
pub mod servers;

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files;
use crate::size::MIB;

const FILE_LIMIT: u64 = MIB;
/// Goes up only when an older release would misread a file. A new field does not count.
const VERSION: u32 = 1;

#[derive(Serialize, serde::Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let stored: Versioned<T> = serde_json::from_str(&files::read_text(path, FILE_LIMIT).ok()?).ok()?;
    (stored.version == VERSION).then_some(stored.content)
}

fn store(path: &Path, content: impl Serialize) -> anyhow::Result<()> {
    files::replace(path, &serde_json::to_vec_pretty(&Versioned { version: VERSION, content })?)
}
