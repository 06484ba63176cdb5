//! A command line as llama-server reads it: config files, then `LLAMA_ARG_*`, then the arguments.

use std::ffi::{OsStr, OsString};
use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, bail, ensure};

use super::build::{Build, Flag};
use super::flags::{self, Role};
use crate::env::Env;

/// Every setting that has a role, weakest first.
pub struct Args {
    pub given: Vec<Given>,
}

#[derive(Clone, Debug)]
pub struct Given {
    pub role: Role,
    /// The flag, variable or key, as the user wrote it.
    pub name: String,
    /// The first value. A switch has `on` or `off`.
    pub value: OsString,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    ConfigFile,
    Variable,
    /// The flag and its values.
    Arguments(Range<usize>),
}

impl Args {
    /// Flags start at `arguments[first]`.
    pub fn parse(
        build: &Build,
        config: &[(String, String)],
        env: &Env,
        arguments: &[OsString],
        first: usize,
    ) -> Result<Self> {
        let mut args = Self { given: Vec::new() };
        config.iter().for_each(|(key, value)| args.add_config_entry(build, key, value));
        build.flags.iter().for_each(|flag| args.add_variables(flag, env));
        let mut at = first;
        while at < arguments.len() {
            at += args.add_argument(build, arguments, at)?;
        }
        Ok(args)
    }

    fn add_config_entry(&mut self, build: &Build, key: &str, value: &str) {
        if let Some((flag, name)) = build.flag_of_key(key) {
            self.add_text(flag, name, key, value.as_ref(), Place::ConfigFile);
        }
    }

    fn add_variables(&mut self, flag: &Flag, env: &Env) {
        let (Some(variable), Some(first_name)) = (&flag.env, flag.names.first()) else { return };
        if let Some(value) = env.get(variable) {
            self.add_text(flag, first_name, variable, value, Place::Variable);
        }
        // Set to anything, even 0, the negative variable of an on-and-off pair turns it off.
        let negative = variable.replacen("_ARG_", "_ARG_NO_", 1);
        if env.get(&negative).is_some() && is_pair(flag) {
            self.add_text(flag, first_name, &negative, "off".as_ref(), Place::Variable);
        }
    }

    /// Outside the arguments a switch has a value too, which says whether `flag_name` is meant or its opposite.
    fn add_text(&mut self, flag: &Flag, flag_name: &str, name: &str, text: &OsStr, place: Place) {
        let Some(known) = flag.known() else { return };
        let value = match (flag.values, boolean(text)) {
            (0, Some(meant)) if meant || is_pair(flag) => on_or_off(meant != known.turns_off(flag_name)),
            (0, _) => return,
            _ => text.to_owned(),
        };
        self.given.push(Given { role: known.role, name: name.to_owned(), value, place });
    }

    /// Returns how many arguments the flag at `at` takes up. What the build does not list is left for it to judge.
    fn add_argument(&mut self, build: &Build, arguments: &[OsString], at: usize) -> Result<usize> {
        let typed = arguments[at].to_string_lossy();
        let name = flag_name(&arguments[at]);
        let flag = build.flag(&name);
        let span = at..at + 1 + flag.map_or(0, |flag| flag.values);
        ensure!(span.end <= arguments.len(), "`{typed}` lacks its value");
        let known = flag.and_then(Flag::known);
        if let Some(role) = known.map(|known| known.role).or(flags::is_preset(&name).then_some(Role::Opaque)) {
            let switched = || on_or_off(!known.is_some_and(|known| known.turns_off(&name)));
            let value = arguments[span.clone()].get(1).cloned().unwrap_or_else(switched);
            self.given.push(Given { role, name: typed.into_owned(), value, place: Place::Arguments(span.clone()) });
        }
        Ok(span.len())
    }

    pub fn all(&self, role: Role) -> impl DoubleEndedIterator<Item = &Given> {
        self.given.iter().filter(move |given| given.role == role)
    }

    /// The occurrence that wins.
    pub fn last(&self, role: Role) -> Option<&Given> {
        self.all(role).next_back()
    }

    /// `None` when absent or empty, which llama-server treats alike.
    pub fn value(&self, role: Role) -> Option<&OsStr> {
        self.last(role).map(|given| given.value.as_os_str()).filter(|value| !value.is_empty())
    }

    pub fn text(&self, role: Role) -> Option<&str> {
        self.value(role)?.to_str()
    }

    pub fn number(&self, role: Role, allowed: RangeInclusive<i64>) -> Result<Option<i64>> {
        self.last(role).map(|given| given.number(allowed)).transpose()
    }

    pub fn is_on(&self, role: Role) -> Option<bool> {
        boolean(self.value(role)?)
    }
}

impl Given {
    /// As llama-server reads a number: the leading digits count and the rest is ignored, so `8k` is 8.
    pub fn number(&self, allowed: RangeInclusive<i64>) -> Result<i64> {
        let text = self.value.to_string_lossy();
        let text = text.trim_start();
        let end = text.char_indices().find(|&(at, c)| !(c.is_ascii_digit() || at == 0 && "+-".contains(c)));
        let digits = &text[..end.map_or(text.len(), |(at, _)| at)];
        let number: f64 = digits.parse().ok().with_context(|| format!("{self} is not a number"))?;
        match number as i64 {
            number if allowed.contains(&number) => Ok(number),
            number if number < *allowed.start() => bail!("{self} is below {}", allowed.start()),
            _ => bail!("{self} is above the limit of {}", allowed.end()),
        }
    }

    pub fn text(&self) -> Result<&str> {
        self.value.to_str().with_context(|| format!("{self} is not UTF-8"))
    }
}

impl std::fmt::Display for Given {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let joint = if matches!(self.place, Place::Arguments(_)) { ' ' } else { '=' };
        write!(f, "`{}{joint}{}`", self.name, self.value.to_string_lossy())?;
        if self.place == Place::ConfigFile { f.write_str(" in llama.cpp's config.ini") } else { Ok(()) }
    }
}

/// llama-server takes `--ctx_size` for `--ctx-size`.
pub fn flag_name(argument: &OsStr) -> String {
    let typed = argument.to_string_lossy();
    if typed.starts_with("--") { typed.replace('_', "-") } else { typed.into_owned() }
}

fn is_pair(flag: &Flag) -> bool {
    let off = |name: &String| flag.known().is_some_and(|known| known.turns_off(name));
    flag.names.iter().any(off) && !flag.names.iter().all(off)
}

pub fn boolean(text: &OsStr) -> Option<bool> {
    match text.to_str()? {
        "1" | "true" | "on" | "enabled" => Some(true),
        "0" | "false" | "off" | "disabled" => Some(false),
        _ => None,
    }
}

fn on_or_off(on: bool) -> OsString {
    if on { "on" } else { "off" }.into()
}
