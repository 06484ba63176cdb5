//! The `[watch]` section of the config.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use serde::Deserialize;

use super::alerts::{AlertCommand, Pushover, Telegram, Webhook};
use crate::duration;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// Watch during a launch.
    pub enabled: bool,
    pub alert_above: Percent,
    pub restart_above: Option<Percent>,
    pub stop_above: Option<Percent>,
    /// How long use must stay on one side of a threshold to count.
    pub sustain: Seconds,
    pub interval: Seconds,
    pub csv: Option<PathBuf>,
    pub pushover: Option<Pushover>,
    pub telegram: Option<Telegram>,
    pub webhook: Option<Webhook>,
    pub command: Option<AlertCommand>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: false,
            alert_above: Percent(90.0),
            restart_above: None,
            stop_above: None,
            sustain: Seconds(Duration::from_secs(30)),
            interval: Seconds(Duration::from_secs(1)),
            csv: None,
            pushover: None,
            telegram: None,
            webhook: None,
            command: None,
        }
    }
}

impl Config {
    /// The lowest threshold in force during a launch, as a share of a GPU's total memory.
    pub fn ceiling(&self) -> Option<f64> {
        let actions = [self.restart_above, self.stop_above].into_iter().flatten();
        self.enabled.then(|| actions.map(Percent::share).fold(self.alert_above.share(), f64::min))
    }

    /// The time between readings. Never so short that watching becomes a load of its own.
    pub fn period(&self) -> Duration {
        self.interval.0.max(Duration::from_millis(50))
    }
}

/// `90` and `"90%"` are both natural in a config file.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a number or a string")]
pub enum Scalar {
    Whole(i64),
    Fraction(f64),
    Text(String),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(number) => number.fmt(f),
            Self::Fraction(number) => number.fmt(f),
            Self::Text(text) => text.trim().fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Percent(f64);

impl Percent {
    pub fn share(self) -> f64 {
        self.0 / 100.0
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

impl FromStr for Percent {
    type Err = Error;

    /// `0.9` is refused: it is meant as 90%, and taken at its word would stop every server.
    fn from_str(text: &str) -> Result<Self> {
        let number = text.trim_end_matches('%').trim().parse().ok().filter(|&n| n > 1.0 && n <= 100.0);
        number.map(Self).with_context(|| format!("`{text}` is not a percentage above 1 and up to 100, such as 90"))
    }
}

impl TryFrom<Scalar> for Percent {
    type Error = Error;

    fn try_from(value: Scalar) -> Result<Self> {
        value.to_string().parse()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Seconds(pub Duration);

impl FromStr for Seconds {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        duration::parse(text).map(Self)
    }
}

impl TryFrom<Scalar> for Seconds {
    type Error = Error;

    fn try_from(value: Scalar) -> Result<Self> {
        value.to_string().parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_is_the_lowest_threshold_while_watching_is_on() {
        let ceiling = |text| toml::from_str::<Config>(text).unwrap().ceiling();
        assert_eq!(ceiling("stop-above = 80"), None);
        assert_eq!(ceiling("enabled = true"), Some(0.9));
        assert_eq!(ceiling("enabled = true\nalert-above = 97.5\nrestart-above = '95 %'"), Some(0.95));
    }

    #[test]
    fn values_out_of_range_are_refused() {
        for text in ["stop-above = 0.9", "stop-above = 101", "alert-above = nan", "sustain = -1", "interval = inf"] {
            assert!(toml::from_str::<Config>(text).is_err(), "{text}");
        }
    }
}
