//! The grammar of Node's commander, for flags that take one value or none.
//!
//! Unlike argparse it knows no prefixes, lets short flags share a word, and takes any word for a value.

use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, bail, ensure};

use super::{Arity, Given, Grammar, Parsed};
use crate::command::CommandLine;
use crate::os;

impl Grammar {
    /// Parses the arguments after the first `skip`. An edit writes `-yc 1` as `-y -c 1`.
    pub fn parse_as_commander(&self, command: &CommandLine, skip: usize) -> Result<Parsed> {
        let mut command = command.clone();
        let (mut flags, mut positionals, mut index) = (Vec::new(), Vec::new(), skip);
        while let Some(word) = command.args.get(index).filter(|word| *word != "--") {
            let Some((spelling, mut joined)) = split(word) else {
                positionals.push(index);
                index += 1;
                continue;
            };
            let Some(flag) = self.flag(&spelling) else { bail!("`{spelling}` is not a flag that vramguard knows") };
            let mut values = Vec::new();
            if flag.arity != Arity::Zero {
                let value = joined.clone().or_else(|| command.args.get(index + 1).cloned());
                values.push(value.with_context(|| format!("`{spelling}` lacks a value"))?);
            } else if let Some(others) = joined.take() {
                ensure!(!spelling.starts_with("--"), "`{spelling}` takes no value");
                let others = [OsStr::new("-"), &others].into_iter().collect();
                command.args.splice(index..=index, [spelling.clone().into(), others]);
            }
            let span = index..index + 1 + if joined.is_some() { 0 } else { values.len() };
            index = span.end;
            flags.push(Given { flag, spelling, key: None, values, joined: joined.is_some(), span });
        }
        positionals.extend(index + 1..command.args.len());
        Ok(Parsed { command, flags, unknown: Vec::new(), positionals, end_of_flags: index })
    }
}

/// A flag's name, and the rest of its word. `None`: the word is not a flag.
fn split(word: &OsStr) -> Option<(String, Option<OsString>)> {
    let (name, rest) = match word.as_encoded_bytes() {
        long @ [b'-', b'-', ..] => {
            let mut parts = long.splitn(2, |&byte| byte == b'=');
            (parts.next()?, parts.next())
        }
        short @ [b'-', _, rest @ ..] => (&short[..2], Some(rest).filter(|rest| !rest.is_empty())),
        _ => return None,
    };
    Some((String::from_utf8_lossy(name).into(), rest.map(|rest| os::word(rest).into())))
}
