//! A failing verdict as a GitHub Actions annotation.

use super::Verdict;
use super::summary::{self, Occasion};
use crate::guard::{Named, Place};
use crate::terminal::plain;

/// The runner reads workflow commands from stderr too, which leaves stdout to the JSON.
pub fn line(result: &Named) -> Option<String> {
    let verdict = match Verdict::of(&result.judgement) {
        Verdict::Fits => return None,
        Verdict::Adjusted => "fits only after changes",
        Verdict::Refused => "cannot be made to fit",
        Verdict::Unknown => "cannot tell",
    };
    let (name, place) = match &result.place {
        Some(Place { file, line }) => {
            let file = escaped(&file.strip_prefix(".").unwrap_or(file).to_string_lossy());
            (result.name.as_str(), format!("file={},line={line},", file.replace(':', "%3A").replace(',', "%2C")))
        }
        None => (result.typed.name(), String::new()),
    };
    let lines: Vec<_> = summary::lines(name, &result.judgement, Occasion::Check).iter().map(|it| escaped(it)).collect();
    Some(format!("::error {place}title=vramguard%3A {verdict}::{}\n", lines.join("%0A")))
}

fn escaped(text: &str) -> String {
    plain(text).replace('%', "%25")
}
