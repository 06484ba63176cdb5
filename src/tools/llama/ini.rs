//! llama.cpp's dialect of INI (`common/preset.cpp`), for its `config.ini` and a router's presets.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use crate::size::MIB;

pub const SIZE_LIMIT: u64 = MIB;
/// The section that applies to every model.
pub const SHARED: &str = "*";
/// The section of the keys above any heading.
pub const UNNAMED: &str = "default";
const COMMENT: [char; 2] = [';', '#'];
const BLANK: [char; 2] = [' ', '\t'];

/// Sorted, as llama.cpp keeps them: of two keys for one flag, the later in the alphabet wins.
pub type Section = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Ini {
    pub sections: BTreeMap<String, Section>,
    /// A key or a heading is indented, which llama.cpp does not accept.
    pub is_indented: bool,
}

impl Ini {
    pub fn parse(text: &str) -> Result<Self> {
        let (mut ini, mut section) = (Self::default(), UNNAMED);
        for (index, whole) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
            let line = whole.trim_start_matches(BLANK);
            if !line.is_empty() && !line.starts_with(COMMENT) {
                ini.is_indented |= line.len() < whole.len();
                section = ini.add(section, line).with_context(|| format!("line {}", index + 1))?;
            }
        }
        Ok(ini)
    }

    /// Returns the section of the next line. No error quotes the line, which may hold a secret.
    fn add<'a>(&mut self, section: &'a str, line: &'a str) -> Result<&'a str> {
        if let Some(heading) = line.strip_prefix('[') {
            let (name, rest) = heading.trim_start_matches(BLANK).split_once(']').context("a `[` has no `]`")?;
            ensure!(is_name(name) && without_comment(rest).is_empty(), "a heading is `[NAME]` alone");
            // A second section of one name starts afresh.
            self.sections.insert(name.into(), Section::new());
            return Ok(name);
        }
        let Some((key, value)) = without_comment(line).split_once('=') else { bail!("expected `KEY = VALUE`") };
        let (key, value) = (key.trim_matches(BLANK), value.trim_matches(BLANK));
        ensure!(!key.starts_with('-'), "a key is a flag without its dashes");
        let is_key = key.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        ensure!(is_key, "expected `KEY = VALUE`");
        ensure!(is_text(value), "the value is not UTF-8 text");
        self.sections.entry(section.into()).or_default().insert(key.into(), value.into());
        Ok(section)
    }

    pub fn entries(&self, section: &str) -> impl Iterator<Item = (&String, &String)> + use<'_> {
        self.sections.get(section).into_iter().flatten()
    }
}

/// Only for names and values that pass `is_name` and `is_value`: the format has no way to escape anything.
impl fmt::Display for Ini {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, section) in &self.sections {
            writeln!(f, "\n[{name}]")?;
            section.iter().try_for_each(|(key, value)| writeln!(f, "{key} = {value}"))?;
        }
        Ok(())
    }
}

/// Whether a heading with this name reads back the same.
pub fn is_name(name: &str) -> bool {
    is_text(name) && !name.is_empty() && !name.starts_with(BLANK) && !name.contains(']')
}

/// Whether this value reads back the same.
pub fn is_value(value: &str) -> bool {
    is_text(value) && without_comment(value) == value
}

fn is_text(text: &str) -> bool {
    !text.contains(['\n', '\r', '\0', char::REPLACEMENT_CHARACTER])
}

fn without_comment(text: &str) -> &str {
    text.split(COMMENT).next().unwrap_or_default().trim_matches(BLANK)
}
