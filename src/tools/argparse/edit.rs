//! Changes some flags of a command, and leaves every other byte alone.

use super::{Arity, Given, Parsed};
use crate::command::{CommandLine, Edits};

/// Each method returns the words that it wrote, for the report.
pub struct Editor<'a> {
    parsed: &'a Parsed,
    edits: Edits<'a>,
}

impl<'a> Editor<'a> {
    pub(super) fn new(parsed: &'a Parsed) -> Self {
        Self { parsed, edits: Edits::of(&parsed.command) }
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
        self.edits.write(None, words.into_iter().map(Into::into).collect())
    }

    pub fn finish(self) -> CommandLine {
        self.edits.finish(self.parsed.end_of_flags)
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
        self.edits.write(Some(given.span.clone()), words)
    }
}
