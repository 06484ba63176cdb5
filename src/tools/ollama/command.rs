//! Which subcommand a command line is.

use crate::command::CommandLine;

/// The flags of `run` whose value may be the next word. Flags may also come before the subcommand.
const VALUE_FLAGS: [&str; 9] =
    ["--keepalive", "--format", "--dimensions", "--width", "--height", "--steps", "--seed", "--negative", "--runner"];

/// With one of these, Ollama prints something and exits.
const PRINTING_FLAGS: [&str; 4] = ["-h", "--help", "-v", "--version"];

#[derive(Debug, PartialEq, Eq)]
pub enum Subcommand<'a> {
    Serve,
    Run(&'a str),
    /// Loads no model.
    Other,
}

impl<'a> Subcommand<'a> {
    pub fn of(command: &'a CommandLine) -> Self {
        let mut words = command.args.iter().map(|word| word.to_str().unwrap_or_default());
        let mut positionals = Vec::new();
        while let Some(word) = words.next() {
            match word {
                "--" => positionals.extend(words.by_ref()),
                _ if PRINTING_FLAGS.contains(&word) => return Self::Other,
                _ if VALUE_FLAGS.contains(&word) => _ = words.next(),
                _ if word.starts_with('-') => {}
                _ => positionals.push(word),
            }
        }
        match positionals[..] {
            ["serve" | "start"] => Self::Serve,
            ["run", model, ..] => Self::Run(model),
            _ => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_and_their_values_are_not_taken_for_the_model() {
        for (line, expected) in [
            ("ollama serve", Subcommand::Serve),
            ("ollama start", Subcommand::Serve),
            ("ollama run m why is the sky blue", Subcommand::Run("m")),
            ("ollama --verbose run --keepalive 5m --format=json --think m", Subcommand::Run("m")),
            ("ollama run --runner llamacpp m", Subcommand::Run("m")),
            ("ollama run -- m --help", Subcommand::Run("m")),
            ("ollama run m --help", Subcommand::Other),
            ("ollama serve -h", Subcommand::Other),
            ("ollama serve now", Subcommand::Other),
            ("ollama run", Subcommand::Other),
            ("ollama help run", Subcommand::Other),
            ("ollama runner --model m", Subcommand::Other),
            ("ollama", Subcommand::Other),
        ] {
            assert_eq!(Subcommand::of(&CommandLine::new(line.split(' '))), expected, "{line}");
        }
    }
}
