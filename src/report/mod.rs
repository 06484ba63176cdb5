//! A judgement as text and as JSON. It only prints.

pub mod annotation;
pub mod breakdown;
pub mod fit;
pub mod json;
mod placement;
pub mod results;
pub mod router;
mod subject;
pub mod summary;

use self::summary::Occasion;
use crate::guard::{Guard, Judged, Judgement, changes};
use crate::terminal;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// From best to worst. A script that lets `unknown` pass must still hear of a refusal beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Fits,
    Adjusted,
    Unknown,
    Refused,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fits => "fits",
            Self::Adjusted => "adjusted",
            Self::Unknown => "unknown",
            Self::Refused => "refused",
        }
    }

    pub fn of(judgement: &Judgement) -> Self {
        match judgement {
            Judgement::NoModel | Judgement::Loaded(_) => Self::Fits,
            Judgement::Unknown(_) => Self::Unknown,
            Judgement::Router(judged) => router::verdict(judged),
            Judgement::Judged(judged) if judged.rejection().is_some() => Self::Refused,
            Judgement::Judged(judged) if judged.fits_as_typed() => Self::Fits,
            Judgement::Judged(judged) if judged.outcome.is_ok() => Self::Adjusted,
            Judgement::Judged(_) => Self::Refused,
        }
    }
}

/// The lines that go before a launch, on stderr.
pub fn announce(guard: &Guard, judgement: &Judgement) {
    tell(guard, judgement, Occasion::Launch);
}

pub fn tell(guard: &Guard, judgement: &Judgement, occasion: Occasion) {
    if let Judgement::Judged(judged) = judgement
        && judged.options.verbose
    {
        terminal::say_styled(breakdown::tables(judged));
    }
    summary::lines(guard.typed.name(), judgement, occasion).iter().for_each(terminal::say);
}

/// One plain line for each change, as in `context 32768 → 17408`. Free of secrets.
pub fn change_lines(judged: &Judged) -> Vec<String> {
    changes::of(judged).iter().map(ToString::to_string).collect()
}
