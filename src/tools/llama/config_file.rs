//! The `config.ini` files that recent builds apply before the environment and the command line.

use std::path::PathBuf;

use anyhow::Result;

use crate::env::Env;
use crate::files;
use crate::size::MIB;

const SIZE_LIMIT: u64 = MIB;

/// Keys and values, weakest first.
pub fn read(env: &Env) -> Result<Vec<(String, String)>> {
    let folders = [Some(PathBuf::from("/etc")), env.config_home()];
    let mut entries = Vec::new();
    for path in folders.into_iter().flatten().map(|folder| folder.join("llama.cpp/config.ini")) {
        if path.exists() {
            entries.extend(parse(&files::read_text(&path, SIZE_LIMIT)?));
        }
    }
    Ok(entries)
}

/// Only `[*]` and the keys above any section apply to a server that is not a router.
pub fn parse(text: &str) -> Vec<(String, String)> {
    let mut entries = Vec::new();
    let mut applies = true;
    for line in text.lines().filter_map(|line| line.split([';', '#']).next()).map(str::trim) {
        if let Some(section) = line.strip_prefix('[') {
            applies = section.trim_end_matches(']').trim() == "*";
        } else if let Some((key, value)) = line.split_once('=').filter(|_| applies) {
            entries.push((key.trim().to_owned(), value.trim().to_owned()));
        }
    }
    entries
}
