//! The grammar of Python's argparse, which KoboldCpp and vLLM share, and of commander, for `lms`.

mod commander;
mod edit;
mod grammar;
pub mod python;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
pub use edit::Editor;
pub use grammar::{Arity, Flag, Grammar, Table};
use grammar::{Spelled, Token};

use crate::command::CommandLine;

/// A command, and what each of its words means.
#[derive(Clone, Debug)]
pub struct Parsed {
    command: CommandLine,
    /// In the order typed.
    pub flags: Vec<Given>,
    /// Flags that the grammar lacks. Their arity is unknown, so each holds all the words up to the next flag.
    pub unknown: Vec<Given>,
    /// Indices into the command's arguments.
    positionals: Vec<usize>,
    /// The index of `--`, or one past the last argument.
    end_of_flags: usize,
}

/// One use of a flag.
#[derive(Clone, Debug)]
pub struct Given {
    pub flag: Flag,
    /// As typed, without a joined value.
    pub spelling: String,
    /// What follows the first dot of a loose grammar's `--name.key.key`.
    pub key: Option<String>,
    pub values: Vec<OsString>,
    /// The value is in the flag's own word, as in `--name=value` or `-c4096`.
    pub joined: bool,
    /// Its words among the command's arguments.
    pub span: Range<usize>,
}

impl Given {
    /// The first value, if it is UTF-8.
    pub fn text(&self) -> Option<&str> {
        self.values.first()?.to_str()
    }
}

impl Grammar {
    /// Parses the arguments after the first `skip`. An error is one that argparse would exit with.
    pub fn parse(&self, command: &CommandLine, skip: usize) -> Result<Parsed> {
        let args = &command.args;
        let end_of_flags = (skip..args.len()).find(|&index| args[index] == "--").unwrap_or(args.len());
        let tokens = (skip..end_of_flags).map(|index| Ok((index, self.classify(&args[index])?)));
        let mut tokens = tokens.collect::<Result<Vec<_>>>()?.into_iter().peekable();

        let (mut flags, mut unknown, mut positionals) = (Vec::new(), Vec::new(), Vec::new());
        while let Some((index, token)) = tokens.next() {
            let Token::Flag(Spelled { flag, spelling, key, joined }) = token else {
                positionals.push(index);
                continue;
            };
            let (least, most) = if key.is_some() { Arity::One } else { flag.arity }.bounds();
            let separate = std::iter::from_fn(|| tokens.next_if(|(_, token)| matches!(token, Token::Word)));
            let span = index..index + 1 + separate.take(if joined.is_some() { 0 } else { most }).count();
            let values: Vec<_> = joined.iter().chain(&args[index + 1..span.end]).cloned().collect();
            ensure!(values.len() >= least, "`{spelling}` lacks a value");
            ensure!(values.len() <= most, "`{spelling}` takes no value");
            let list = if flag == Flag::UNKNOWN { &mut unknown } else { &mut flags };
            list.push(Given { flag, spelling, key, values, joined: joined.is_some(), span });
        }
        positionals.extend(end_of_flags + 1..args.len());
        Ok(Parsed { command: command.clone(), flags, unknown, positionals, end_of_flags })
    }
}

impl Parsed {
    /// Every use of the flag that has this name or alias.
    pub fn all(&self, name: &str) -> impl DoubleEndedIterator<Item = &Given> {
        self.flags.iter().filter(move |given| given.flag.is(name))
    }

    /// The use that wins.
    pub fn last(&self, name: &str) -> Option<&Given> {
        self.all(name).next_back()
    }

    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some()
    }

    pub fn positionals(&self) -> impl Iterator<Item = &OsStr> {
        self.positionals.iter().map(|&index| self.command.args[index].as_os_str())
    }

    /// The word right after a flag and its values, if that is a positional.
    pub fn positional_after(&self, given: &Given) -> Option<&OsStr> {
        self.positionals.contains(&given.span.end).then(|| self.command.args[given.span.end].as_os_str())
    }

    pub fn edit(&self) -> Editor<'_> {
        Editor::new(self)
    }
}

/// Python's `int()`, which allows surrounding spaces and `_` between digits.
pub fn integer(text: &str) -> Result<i64> {
    text.trim().replace('_', "").parse().ok().with_context(|| format!("`{text}` is not a whole number"))
}
