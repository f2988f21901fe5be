//! Names, and text that people supply.

use std::fmt;

/// The longest key name, policy name or fleet name.
const MAX_NAME_LENGTH: usize = 80;

/// The longest label, author, ticket or other free text, in bytes.
pub const MAX_TEXT_LENGTH: usize = 256;

/// Whether `name` may name a key, a policy or a fleet.
pub fn is_valid_name(name: &str) -> bool {
    is_name_prefix(name) && !name.is_empty() && !name.ends_with('-') && name != "_"
}

/// The prefix that a listing argument selects, or `None` if the argument is invalid.
/// A final `*` is optional.
pub fn listing_prefix(argument: &str) -> Option<&str> {
    let prefix = argument.strip_suffix('*').unwrap_or(argument);
    is_name_prefix(prefix).then_some(prefix)
}

pub(crate) fn is_name_prefix(prefix: &str) -> bool {
    prefix.len() <= MAX_NAME_LENGTH
        && !prefix.starts_with('-')
        && prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
}

/// Whether free text is safe to show to a signer: short, and with nothing that moves the cursor,
/// reverses the writing direction or hides.
pub(crate) fn is_plain_text(text: &str) -> bool {
    let deceives = |c: char| {
        c.is_control()
            || matches!(c, '\u{200b}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
    };
    text.len() <= MAX_TEXT_LENGTH && !text.contains(deceives)
}

/// A parser's message, which may repeat any amount of its input, made safe to print. The end is
/// kept because it gives the line.
pub(crate) fn escaped(message: &impl fmt::Display) -> String {
    let mut message = message.to_string();
    if message.len() > 2 * MAX_TEXT_LENGTH {
        let head = message.floor_char_boundary(MAX_TEXT_LENGTH);
        let tail = message.ceil_char_boundary(message.len() - MAX_TEXT_LENGTH);
        message.replace_range(head..tail, "…");
    }
    let escape =
        |c: char| if "\"'\\".contains(c) { c.into() } else { c.escape_debug().to_string() };
    message.chars().map(escape).collect()
}

/// The layout of every JSON file that this crate writes.
pub(crate) fn pretty_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).expect("our types have only text as map keys") + "\n"
}

/// Shows untrusted text in a message: quoted, escaped and cut short.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = &self.0[..self.0.floor_char_boundary(MAX_TEXT_LENGTH)];
        write!(f, "{shown:?}{}", if shown.len() < self.0.len() { "…" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_kes() {
        for name in ["a", "my-key", "_a", "__", "A_0", &"a".repeat(80)] {
            assert!(is_valid_name(name), "{name}");
        }
        for name in ["", "_", "-a", "a-", "a.b", "a/b", "a:b", "a*", "é", "a\n", &"a".repeat(81)] {
            assert!(!is_valid_name(name), "{name}");
        }
    }

    #[test]
    fn listings_take_a_prefix_with_or_without_a_star() {
        for (argument, prefix) in
            [("", ""), ("*", ""), ("abc", "abc"), ("abc*", "abc"), ("my-", "my-"), ("my-*", "my-")]
        {
            assert_eq!(listing_prefix(argument), Some(prefix));
        }
        for argument in ["**", "a*b", "-a", "a/", &"a".repeat(81)] {
            assert_eq!(listing_prefix(argument), None, "{argument}");
        }
    }

    #[test]
    fn quoted_text_is_inert_and_short() {
        assert_eq!(Quoted("a\u{1b}[2J\n\u{202e}").to_string(), r#""a\u{1b}[2J\n\u{202e}""#);
        assert!(Quoted(&"é".repeat(10_000)).to_string().len() < 300);
    }
}
