//! A parser's flags, and which of them a word names.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, bail};

use crate::os;

/// How many values a flag takes: argparse's `nargs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    Zero,
    One,
    Two,
    /// `?`
    Optional,
    /// `*`
    Any,
    /// `+`
    Several,
}

impl Arity {
    pub(super) fn bounds(self) -> (usize, usize) {
        match self {
            Self::Zero => (0, 0),
            Self::One => (1, 1),
            Self::Two => (2, 2),
            Self::Optional => (0, 1),
            Self::Any => (0, usize::MAX),
            Self::Several => (1, usize::MAX),
        }
    }
}

/// Flags by arity. White space separates flags, and `|` a flag's names: `"--ctx-size|-c --port"`.
pub type Table = &'static [(Arity, &'static str)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flag {
    names: &'static str,
    pub arity: Arity,
}

impl Flag {
    pub(super) const UNKNOWN: Self = Self { names: "", arity: Arity::Any };

    /// The first of its names in the table.
    pub fn name(self) -> &'static str {
        self.names().next().unwrap_or_default()
    }

    pub fn is(self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    fn names(self) -> impl Iterator<Item = &'static str> {
        self.names.split('|')
    }
}

#[derive(Clone, Debug)]
pub struct Grammar {
    flags: Vec<Flag>,
    loose: bool,
}

pub(super) enum Token {
    Word,
    Flag(Spelled),
}

pub(super) struct Spelled {
    pub flag: Flag,
    pub spelling: String,
    pub key: Option<String>,
    pub joined: Option<OsString>,
}

impl Grammar {
    pub fn new(table: Table) -> Self {
        Self { flags: flags(table).collect(), loose: false }
    }

    /// Adds flags. Each replaces any that shares a name with it.
    pub fn with(mut self, table: Table) -> Self {
        for flag in flags(table) {
            self.flags.retain(|old| !flag.names().any(|name| old.is(name)));
            self.flags.push(flag);
        }
        self
    }

    /// Drops the flags that have one of these names, which white space separates.
    pub fn without(mut self, names: &str) -> Self {
        self.flags.retain(|flag| !names.split_whitespace().any(|name| flag.is(name)));
        self
    }

    /// As vLLM's parser: `_` is `-` in a long name, and `--name.key VALUE` sets one key of a JSON value.
    pub fn loose(self) -> Self {
        Self { loose: true, ..self }
    }

    /// The flag with exactly this name or alias.
    pub fn flag(&self, name: &str) -> Option<Flag> {
        self.flags.iter().copied().find(|flag| flag.is(name))
    }

    /// Follows argparse's order: an exact name, a prefix or a joined value, a negative number, an unknown flag.
    pub(super) fn classify(&self, word: &OsStr) -> Result<Token> {
        let bytes = word.as_encoded_bytes();
        if bytes.len() < 2 || bytes[0] != b'-' || is_negative_number(bytes) {
            return Ok(Token::Word);
        }
        let mut parts = bytes.splitn(2, |&byte| byte == b'=');
        let spelling = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        let joined = parts.next().map(|value| os::word(value).to_owned());
        let (name, key) = self.name_and_key(&spelling);
        let is_long = name.starts_with("--");

        let mut matches = Vec::from_iter(self.flag(&name));
        let mut short = None;
        if matches.is_empty() {
            if is_long || joined.is_none() {
                matches.extend(self.starting_with(&name));
            }
            short = str::from_utf8(&bytes[..2]).ok().and_then(|letter| self.flag(letter));
        }
        let flag = match (&matches[..], short) {
            ([], None) if bytes.contains(&b' ') => return Ok(Token::Word),
            ([], None) => Flag::UNKNOWN,
            ([flag], None) => *flag,
            ([], Some(flag)) => {
                let joined = Some(os::word(&bytes[2..]).to_owned());
                return Ok(Token::Flag(Spelled { flag, spelling: spelling[..2].into(), key: None, joined }));
            }
            _ => bail!("`{spelling}` could mean several flags"),
        };
        Ok(Token::Flag(Spelled { flag, spelling, key, joined }))
    }

    fn name_and_key(&self, spelling: &str) -> (String, Option<String>) {
        if !self.loose {
            return (spelling.into(), None);
        }
        let (name, key) = spelling.split_once('.').map_or((spelling, None), |(name, key)| (name, Some(key.into())));
        (if name.starts_with("--") { name.replace('_', "-") } else { name.into() }, key)
    }

    /// A flag comes once for each matching name, since argparse finds even two aliases of one flag ambiguous.
    fn starting_with(&self, prefix: &str) -> impl Iterator<Item = Flag> {
        let matching = move |&flag: &Flag| flag.names().filter(move |name| name.starts_with(prefix)).map(move |_| flag);
        self.flags.iter().flat_map(matching)
    }
}

fn flags(table: Table) -> impl Iterator<Item = Flag> {
    table.iter().flat_map(|&(arity, flags)| flags.split_whitespace().map(move |names| Flag { names, arity }))
}

/// `-1`, `-1.5` or `-.5`.
fn is_negative_number(word: &[u8]) -> bool {
    let mut parts = word[1..].splitn(2, |&byte| byte == b'.');
    word.last().is_some_and(u8::is_ascii_digit) && parts.all(|part| part.iter().all(u8::is_ascii_digit))
}
