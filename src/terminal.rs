//! Writing to the terminal. A closed stream is no error, and nobody else's text can carry escape codes or secrets.

use std::fmt::Display;
use std::io::Write;

use anstyle::{AnsiColor, Style};

use crate::secrets;

pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// Control characters, and those that reverse the direction of text.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Hides secrets, and makes what could steer a terminal visible.
pub fn plain(text: impl Display) -> String {
    let mut shown = String::new();
    for c in secrets::text(&text.to_string()).chars() {
        match is_unsafe(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

/// One line on stderr, under our name, since it lands in the tool's log.
pub fn say(text: impl Display) {
    say_styled(format_args!("{BOLD}vramguard:{BOLD:#} {}\n", plain(text)));
}

/// Whole lines on stderr, with styles where it wants them. Foreign text must be `plain` already.
pub fn say_styled(text: impl Display) {
    let _ = anstream::stderr().write_all(secrets::text(&text.to_string()).as_bytes());
}

/// Writes to stdout, with styles only where it is a terminal that wants them. Foreign text must be `plain` already.
pub fn print(text: impl Display) {
    let _ = anstream::stdout().write_all(text.to_string().as_bytes());
}

/// Writes to stdout unfiltered, for what a program will read.
pub fn print_bytes(bytes: &[u8]) {
    let _ = std::io::stdout().write_all(bytes);
}

/// Hides the secrets in each string. JSON escapes the ASCII control characters itself; the others become escapes
/// that read back the same.
pub fn print_json(value: &impl serde::Serialize) {
    let json = serde_json::to_string_pretty(value).unwrap_or_default();
    let (mut rest, mut without_secrets) = (json.as_str(), String::new());
    while let Some(start) = rest.find('"') {
        let mut strings = serde_json::Deserializer::from_str(&rest[start..]).into_iter::<String>();
        let Some(Ok(string)) = strings.next() else { break };
        without_secrets += &format!("{}{}", &rest[..start], serde_json::Value::from(secrets::text(&string)));
        rest = &rest[start + strings.byte_offset()..];
    }
    let mut shown = String::new();
    for c in without_secrets.chars().chain(rest.chars()) {
        match c != '\n' && is_unsafe(c) {
            true => shown += &format!("\\u{:04x}", u32::from(c)),
            false => shown.push(c),
        }
    }
    print_bytes((shown + "\n").as_bytes());
}

/// `used` of `total` as a bar `width` cells wide, coloured by how full it is.
pub fn bar(used: u64, total: u64, width: usize) -> String {
    let share = used as f64 / total.max(1) as f64;
    let filled = ((share * width as f64).round() as usize).min(width);
    let style = match share {
        ..0.9 => GOOD,
        ..=1.0 => WARN,
        _ => BAD,
    };
    format!("[{style}{}{style:#}{}]", "█".repeat(filled), "░".repeat(width - filled))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_codes_and_line_breaks_become_text() {
        assert_eq!(plain("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
