//! Byte counts as people write and read them. Every unit is binary.

use std::fmt;

use anyhow::{Context, Result, ensure};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

/// Far above any machine, and low enough that sums of sizes cannot overflow.
pub const LARGEST: u64 = 1024 * TIB;

/// Reads `8G`, `8 GB`, `8gib`, `7.5G` or `8192M`. A bare number other than 0 is refused: `8` is never meant as bytes.
pub fn parse(text: &str) -> Result<u64> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let advice = || format!("`{text}` is not a size; write it as 8G, 7.5G or 512M");
    let number: f64 = number.trim().parse().ok().filter(|n| *n >= 0.0).with_context(advice)?;
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" if number == 0.0 => Some(1),
        "b" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(KIB),
        "m" | "mb" | "mi" | "mib" => Some(MIB),
        "g" | "gb" | "gi" | "gib" => Some(GIB),
        "t" | "tb" | "ti" | "tib" => Some(TIB),
        _ => None,
    };
    let bytes = (number * unit.with_context(advice)? as f64) as u64;
    ensure!(bytes <= LARGEST, "`{text}` is above the limit of 1024 TiB");
    Ok(bytes)
}

/// Displays as `4.6 GiB`, `512 MiB` or `16 KiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0.div_ceil(MIB) {
            1 if self.0 < MIB => format!("{} KiB", self.0.div_ceil(KIB)),
            mib @ ..1024 => format!("{mib} MiB"),
            _ => format!("{:.1} GiB", self.0 as f64 / GIB as f64),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in ["8G", "8GB", "8GiB", "8192M", " 8 gb ", "8.0Gi"] {
            assert_eq!(parse(text).unwrap(), 8 * GIB, "{text}");
        }
        assert_eq!(parse("0").unwrap(), 0);
    }

    #[test]
    fn a_size_without_a_unit_or_past_the_limit_is_refused() {
        for text in ["8", "", "G", "-1G", "8X", "nanG", "7,5G", "99999T"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_display_in_the_unit_that_suits_them() {
        let shown = [0, 1, 512 * MIB, GIB - 1, 4700 * MIB].map(|bytes| Size(bytes).to_string());
        assert_eq!(shown, ["0 MiB", "1 KiB", "512 MiB", "1.0 GiB", "4.6 GiB"]);
    }
}
