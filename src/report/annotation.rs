//! A failing verdict as a GitHub Actions annotation.

use super::Verdict;

/// The runner reads workflow commands from stderr too, which leaves stdout to the JSON.
pub fn line(verdict: Verdict, summary: &[String]) -> Option<String> {
    let title = match verdict {
        Verdict::Fits => return None,
        Verdict::Adjusted => "fits only after changes",
        Verdict::Refused => "cannot be made to fit",
        Verdict::Unknown => "cannot tell",
    };
    let lines: Vec<_> = summary.iter().map(|line| super::terminal::plain(line).replace('%', "%25")).collect();
    Some(format!("::error title=vramguard%3A {title}::{}\n", lines.join("%0A")))
}
