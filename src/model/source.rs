//! Where a model file lies: on disk, or behind a URL.

use std::fmt;
use std::io::Read;
use std::path::PathBuf;

use anyhow::Result;

use crate::files;

#[derive(Clone, Debug)]
pub enum Source {
    File(PathBuf),
}

/// A file, from its first byte. A remote one is fetched in ranges, only as far as it is read.
pub struct Opened {
    pub reader: Box<dyn Read>,
    pub length: u64,
}

impl Source {
    pub fn open(&self) -> Result<Opened> {
        let Self::File(path) = self;
        let file = files::open(path)?;
        Ok(Opened { length: file.metadata()?.len(), reader: Box::new(file) })
    }

    pub fn file_name(&self) -> String {
        let Self::File(path) = self;
        path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Another file in the same folder.
    pub fn sibling(&self, name: &str) -> Self {
        let Self::File(path) = self;
        Self::File(path.with_file_name(name))
    }

    pub fn path(&self) -> Option<&std::path::Path> {
        let Self::File(path) = self;
        Some(path)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::File(path) = self;
        path.display().fmt(f)
    }
}
