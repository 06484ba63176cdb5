//! Everything that the user reads.

pub mod terminal;

use crate::guard::{Guard, Judged, Judgement};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// The lines that go before a launch, on stderr.
pub fn announce(_guard: &Guard, _judgement: &Judgement) {}

/// One plain line for each change, as in `context 32768 → 17408`. Free of secrets.
pub fn change_lines(_judged: &Judged) -> Vec<String> {
    Vec::new()
}
