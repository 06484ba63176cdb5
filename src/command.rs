//! A tool's command line, kept as bytes so that what is not edited goes out as it came in.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommandLine {
    /// As typed: a name or a path.
    pub program: OsString,
    pub args: Vec<OsString>,
    /// Differences from the inherited environment; `None` unsets a variable.
    pub env: BTreeMap<String, Option<OsString>>,
}

impl CommandLine {
    /// From the program and its arguments.
    pub fn new<W: Into<OsString>>(words: impl IntoIterator<Item = W>) -> Self {
        let mut words = words.into_iter().map(Into::into);
        Self { program: words.next().unwrap_or_default(), args: words.collect(), env: BTreeMap::new() }
    }

    /// The program's file name, without its folder.
    pub fn name(&self) -> &str {
        Path::new(&self.program).file_name().and_then(OsStr::to_str).unwrap_or_default()
    }

    pub fn words(&self) -> impl Iterator<Item = &OsStr> {
        std::iter::once(&self.program).chain(&self.args).map(OsString::as_os_str)
    }
}
