//! Showing text that someone else chose.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};

/// Displays text with line breaks, terminal controls and invisible characters escaped, so that it
/// can neither steer a terminal nor pass for a line of ours.
pub struct Inert<T>(pub T);

impl<T: Display> Display for Inert<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut escaped = String::new();
        for c in self.0.to_string().chars() {
            match is_visible(c) {
                true => escaped.push(c),
                false => write!(escaped, "{}", c.escape_debug())?,
            }
        }
        f.pad(&escaped)
    }
}

/// The same JSON value, with the characters that JSON allows raw but terminals act on escaped.
/// `json` must be compact, so that such characters occur only inside its strings.
pub fn inert_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match is_visible(c) {
            true => escaped.push(c),
            false => {
                escaped.extend(c.encode_utf16(&mut [0; 2]).iter().map(|u| format!("\\u{u:04x}")))
            }
        }
    }
    escaped
}

/// The start of a client's text, for quoting back to it or in the log.
pub fn excerpt(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(128) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

fn is_visible(c: char) -> bool {
    matches!(c, ' '..='~') || c.escape_debug().len() == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\nb\u{9b}\u{202e}\x7f\u{e0041}";

    #[test]
    fn controls_are_spelt_out_and_ordinary_text_is_kept() {
        assert_eq!(Inert(HOSTILE).to_string(), r"a\u{1b}[2J\r\nb\u{9b}\u{202e}\u{7f}\u{e0041}");
        assert_eq!(format!("{:12}|", Inert("'k' \"é\" 金鑰")), "'k' \"é\" 金鑰  |");
    }

    #[test]
    fn json_keeps_its_value() {
        let json = inert_json(&serde_json::to_string(HOSTILE).unwrap());
        assert!(json.bytes().all(|byte| byte.is_ascii_graphic()), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }
}
