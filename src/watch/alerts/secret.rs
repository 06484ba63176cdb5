//! A token in the config, or where to find it.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::env::Env;
use crate::files;
use crate::secrets::HIDDEN;
use crate::size::KIB;

const FILE_LIMIT: u64 = 64 * KIB;

#[derive(Clone, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = r#"expected a string, { env = "NAME" } or { file = "PATH" }"#)]
pub enum Secret {
    Text(String),
    Variable { env: String },
    File { file: PathBuf },
}

impl Secret {
    pub fn path(&mut self) -> Option<&mut PathBuf> {
        if let Self::File { file } = self { Some(file) } else { None }
    }

    pub fn variable(&self) -> Option<&str> {
        if let Self::Variable { env } = self { Some(env) } else { None }
    }

    /// `key` names it in errors.
    pub fn reveal(&self, key: &str, env: &Env) -> Result<String> {
        let text = match self {
            Self::Text(text) => text.clone(),
            // The name is not repeated, in case the token was pasted in its place.
            Self::Variable { env: name } => {
                env.text(name).with_context(|| format!("the variable for `{key}` is not set"))?.into()
            }
            Self::File { file } => files::read_text(file, FILE_LIMIT)?,
        };
        ensure!(!text.trim().is_empty(), "`{key}` is empty");
        Ok(text.trim().into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}
