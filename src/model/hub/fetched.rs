//! What was already fetched, so that a launch that waits or retries does not ask again.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

#[derive(Default)]
pub struct Fetched {
    pub starts: ByUrl<Start>,
    pub existence: ByUrl<bool>,
    pub listings: ByUrl<Vec<(String, u64)>>,
}

/// A file as far as it has been read.
#[derive(Clone, Default)]
pub struct Start {
    pub bytes: Vec<u8>,
    /// Of the whole file.
    pub length: u64,
}

#[derive(Default)]
pub struct ByUrl<T>(Mutex<HashMap<String, T>>);

impl<T: Clone> ByUrl<T> {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<String, T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A failure is not remembered.
    pub fn get_or_fetch(&self, url: &str, fetch: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(known) = self.lock().get(url) {
            return Ok(known.clone());
        }
        let answer = fetch()?;
        self.lock().insert(url.into(), answer.clone());
        Ok(answer)
    }
}
