//! Keeps keys, tokens and passwords out of whatever is printed or stored.

use std::ffi::OsString;
use std::path::Path;

use crate::command::CommandLine;

pub const HIDDEN: &str = "***";
/// argparse takes any unique prefix of a flag. Shorter ones than this are never unique.
const SHORTEST_PREFIX: usize = 5;
/// Flags in their own right, which only look like the start of a secret one.
const NOT_PREFIXES: [&str; 2] = ["--admin", "--agent"];

/// The command with its secrets replaced.
pub fn hidden(command: &CommandLine, secret_flags: &[&str]) -> CommandLine {
    let is_secret = |name: &str| {
        let name = name.replace('_', "-");
        let is_prefix = name.len() >= SHORTEST_PREFIX && !NOT_PREFIXES.contains(&name.as_str());
        let matches = |flag: &&str| **flag == name || (is_prefix && flag.starts_with(&name));
        secret_flags.iter().any(matches)
    };
    // How many words have followed a secret flag.
    let mut values_seen = None;
    let mut hide = |word: &OsString| {
        let text = word.to_string_lossy();
        // Some flags take a list of keys, which ends at the next flag or at a model's path.
        if let Some(seen) =
            values_seen.filter(|&seen| seen == 0 || !(text.starts_with('-') || Path::new(word).exists()))
        {
            values_seen = Some(seen + 1);
            return HIDDEN.into();
        }
        values_seen = is_secret(&text).then_some(0);
        match text.split_once('=') {
            Some((name, _)) if is_secret(name) => format!("{name}={HIDDEN}").into(),
            _ if text.contains("://") => url(&text).into(),
            _ => word.clone(),
        }
    };
    CommandLine { args: command.args.iter().map(&mut hide).collect(), ..command.clone() }
}

/// A URL without its password or query, where signed links keep their token.
pub fn url(url: &str) -> String {
    let (address, query) =
        url.split_once('?').map_or((url, String::new()), |(address, _)| (address, format!("?{HIDDEN}")));
    let Some((scheme, rest)) = address.split_once("://") else { return url.to_owned() };
    match rest[..rest.find('/').unwrap_or(rest.len())].rfind('@') {
        Some(at) => format!("{scheme}://{HIDDEN}{}{query}", &rest[at..]),
        None => format!("{address}{query}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(line: &str) -> String {
        let command = hidden(&CommandLine::new(line.split(' ')), &["--api-key", "-hft"]);
        command.words().map(|word| word.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn every_spelling_of_a_secret_is_hidden() {
        assert_eq!(shown("x --api-key -k1 -c 1 --api_key=k2 -hft k3"), "x --api-key *** -c 1 --api_key=*** -hft ***");
        assert_eq!(shown("x --api-k k1 k2 / --api-key-file keys"), "x --api-k *** *** / --api-key-file keys");
    }

    #[test]
    fn a_url_loses_its_password_and_query() {
        assert_eq!(shown("x -mu https://me:pw@host/a@b.gguf?token=t"), "x -mu https://***@host/a@b.gguf?***");
    }
}
