//! Lets one watcher tell of a condition that several see, such as a full card.
//!
//! Each condition has a file for each destination. Whoever locks it tells of the start, and whoever removes it tells
//! of the end. A lock dies with its process, so a watcher that is gone silences nobody. Where the file cannot be made,
//! every watcher tells.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::PathBuf;

use crate::cache::hash;
use crate::env::Env;
use crate::os;

pub struct Conditions {
    env: Env,
    /// Those that have begun, by key.
    files: HashMap<u64, (PathBuf, File)>,
}

impl Conditions {
    pub fn new(env: &Env) -> Self {
        Self { env: env.clone(), files: HashMap::new() }
    }

    /// Whether it falls to this watcher to tell `destination` that the condition has begun.
    pub fn begin(&mut self, condition: &str, destination: u64) -> bool {
        let key = hash((condition, destination));
        let Some(folder) = os::make_runtime_folder(&self.env) else { return true };
        let path = folder.join(format!("alert-{key:016x}"));
        let Ok(file) = File::create(&path) else { return true };
        let is_told = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        self.files.insert(key, (path, file));
        !is_told
    }

    /// The same for its end.
    pub fn end(&mut self, condition: &str, destination: u64) -> bool {
        let Some((path, _)) = self.files.remove(&hash((condition, destination))) else { return true };
        !fs::remove_file(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }
}
