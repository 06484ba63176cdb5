//! Changes some flags of a command, and leaves every other byte alone.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::{Arity, Given, Parsed};
use crate::command::CommandLine;

/// Each method returns the words that it wrote, for the report.
pub struct Editor<'a> {
    parsed: &'a Parsed,
    /// By the index of the first word replaced: the index after the last, and the new words.
    replaced: BTreeMap<usize, (usize, Vec<String>)>,
    appended: Vec<String>,
}

impl<'a> Editor<'a> {
    pub(super) fn new(parsed: &'a Parsed) -> Self {
        Self { parsed, replaced: BTreeMap::new(), appended: Vec::new() }
    }

    /// Gives a flag one new value in the spelling that the user chose, or adds it as `name`.
    pub fn set(&mut self, name: &str, value: impl ToString) -> String {
        let value = value.to_string();
        match self.parsed.last(name) {
            Some(given) if given.joined => self.replace(given, vec![format!("{}={value}", given.spelling)]),
            Some(given) => self.set_words(name, vec![given.spelling.clone(), value]),
            None => self.append([name.into(), value]),
        }
    }

    /// Writes exactly `name` and then each value as its own word, in place of any spelling of that flag.
    pub fn spell_out(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> String {
        let values = values.into_iter().map(|value| value.to_string());
        self.set_words(name, std::iter::once(name.into()).chain(values).collect())
    }

    /// Adds words after the last flag, where they win over any earlier use.
    pub fn append(&mut self, words: impl IntoIterator<Item = impl Into<String>>) -> String {
        let start = self.appended.len();
        self.appended.extend(words.into_iter().map(Into::into));
        self.appended[start..].join(" ")
    }

    pub fn finish(self) -> CommandLine {
        let mut command = self.parsed.command.clone();
        let end = self.parsed.end_of_flags;
        command.args.splice(end..end, self.appended.into_iter().map(OsString::from));
        for (start, (end, words)) in self.replaced.into_iter().rev() {
            command.args.splice(start..end, words.into_iter().map(OsString::from));
        }
        command
    }

    fn set_words(&mut self, name: &str, words: Vec<String>) -> String {
        match self.parsed.last(name).filter(|given| !self.would_swallow_a_positional(given)) {
            Some(given) => self.replace(given, words),
            None => self.append(words),
        }
    }

    /// `--list=1 model` is a flag and a positional, but `--list 1 2 model` is one flag.
    fn would_swallow_a_positional(&self, given: &Given) -> bool {
        matches!(given.flag.arity, Arity::Any | Arity::Several) && self.parsed.positional_after(given).is_some()
    }

    fn replace(&mut self, given: &Given, words: Vec<String>) -> String {
        let shown = words.join(" ");
        self.replaced.insert(given.span.start, (given.span.end, words));
        shown
    }
}
