//! Lengths of time as people write them.

use std::time::Duration;

use anyhow::{Context, Result};

const MAX_SECONDS: f64 = 7.0 * 24.0 * 3600.0;

/// `30`, `0.5`, `30s` or `2m`.
pub fn parse(text: &str) -> Result<Duration> {
    let (number, unit) = text.strip_suffix(['m', 'M']).map_or((text.trim_end_matches(['s', 'S']), 1.0), |n| (n, 60.0));
    let seconds = number.trim().parse::<f64>().ok().map(|number| number * unit);
    let seconds = seconds.filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).with_context(|| format!("`{text}` is not a number of seconds, up to a week"))
}
