//! A segment of a rule, taken apart into the alternatives that its braces offer.
//!
//! A compiled glob says whether it matches a given text. This says whether any name could.

use std::iter;

use crate::fault::{MAX_ALTERNATIVES, RuleFault};
use crate::identity::Identity;
use crate::text::is_valid_name;

/// Those that are valid in the most places come first.
const NAME_CHARACTERS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_-";

/// A glob without braces.
pub(crate) struct Alternative {
    pub text: String,
    tokens: Vec<Token>,
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Star,
    Literal(u8),
    /// One bit for each ASCII character.
    OneOf(u128),
}

impl Alternative {
    /// Whatever reads one way and matches another is refused.
    pub fn all_of(segment: &str) -> Result<Vec<Self>, RuleFault> {
        // From here on, no brace or comma stands in a class.
        tokens(segment)?;
        let (mut open, mut done) = (vec![segment.to_owned()], Vec::new());
        while let Some(text) = open.pop() {
            match text.split_once('{') {
                Some((head, rest)) => {
                    let (choices, tail) = choices(rest)?;
                    open.extend(choices.iter().rev().map(|choice| [head, choice, tail].concat()));
                }
                None if done.len() == MAX_ALTERNATIVES => {
                    return Err(RuleFault::TooManyAlternatives);
                }
                None => done.push(Self { tokens: tokens(&text)?, text }),
            }
        }
        Ok(done)
    }

    pub fn matches(&self, word: &str) -> bool {
        matches(&self.tokens, word.as_bytes())
    }

    pub fn matches_some_name(&self) -> bool {
        [0, 1].into_iter().filter_map(|fill| self.example(fill)).any(|name| is_valid_name(&name))
    }

    pub fn matches_some_identity(&self) -> bool {
        let fixed = self.tokens.iter().filter(|&&token| token != Token::Star).count();
        let stars = self.tokens.len() - fixed;
        let is_digit = |c: char| c.is_ascii_digit() || ('a'..='f').contains(&c);
        let digits = 2 * size_of::<Identity>();
        (fixed == digits || (fixed < digits && stars > 0))
            && self.example(0).is_some_and(|example| example.chars().all(is_digit))
    }

    /// Whether it takes names of any length, and asks for no letter or digit in them.
    pub fn is_unspecific(&self) -> bool {
        let is_telling =
            |token: &Token| matches!(token, Token::Literal(c) if c.is_ascii_alphanumeric());
        self.tokens.contains(&Token::Star) && !self.tokens.iter().any(is_telling)
    }

    /// The match likeliest to be valid, with `fill` characters for each star.
    fn example(&self, fill: usize) -> Option<String> {
        let mut example = String::new();
        for &token in &self.tokens {
            match token {
                Token::Star => example.extend(iter::repeat_n('0', fill)),
                Token::Literal(c) => example.push(c.into()),
                Token::OneOf(_) => {
                    example.push((*NAME_CHARACTERS.iter().find(|&&c| token.takes(c))?).into())
                }
            }
        }
        Some(example)
    }
}

impl Token {
    fn takes(self, c: u8) -> bool {
        match self {
            Self::Star => true,
            Self::Literal(own) => own == c,
            Self::OneOf(set) => set >> c & 1 == 1,
        }
    }
}

/// Splits what follows an opening brace into its choices, and what follows the closing one.
fn choices(text: &str) -> Result<(Vec<&str>, &str), RuleFault> {
    let (mut choices, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, c) in text.char_indices() {
        match (c, depth) {
            (',', 0) => {
                choices.push(&text[start..at]);
                start = at + 1;
            }
            ('}', 0) if choices.is_empty() => break,
            ('}', 0) => {
                choices.push(&text[start..at]);
                return Ok((choices, &text[at + 1..]));
            }
            ('{', _) => depth += 1,
            ('}', _) => depth -= 1,
            _ => {}
        }
    }
    Err(RuleFault::NoChoice)
}

fn tokens(mut text: &str) -> Result<Vec<Token>, RuleFault> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        text = &text[first.len_utf8()..];
        tokens.push(match first {
            '*' => Token::Star,
            '?' => Token::OneOf(u128::MAX),
            '[' => {
                let list;
                (list, text) = text.split_once(']').unwrap_or((text, ""));
                Token::OneOf(class(list).ok_or_else(|| RuleFault::Class(list.to_owned()))?)
            }
            c if c.is_ascii_alphanumeric() || "_-{,}".contains(c) => Token::Literal(c as u8),
            stray => return Err(RuleFault::Character(stray)),
        });
    }
    tokens.dedup_by(|next, last| [*next, *last] == [Token::Star; 2]);
    Ok(tokens)
}

/// `None` for a list that was meant as words or numbers, such as `prod`, `1-10` or `10-20`.
fn class(list: &str) -> Option<u128> {
    let members = list.strip_prefix(['^', '!']).unwrap_or(list).as_bytes();
    if members.windows(3).any(spells_a_word) {
        return None;
    }
    let (mut rest, mut set) = (members, 0);
    while !rest.is_empty() {
        let is_at_an_end = rest.len() == 1 || rest.len() == members.len();
        let (low, high);
        (low, high, rest) = match *rest {
            [low, b'-', high, ..] if low < high && low != b'-' => (low, high, &rest[3..]),
            [one, ..] if one != b'-' || is_at_an_end => (one, one, &rest[1..]),
            _ => return None,
        };
        if ![low, high].iter().all(|end| NAME_CHARACTERS.contains(end)) {
            return None;
        }
        let range: u128 = (low..=high).map(|c| 1 << c).sum();
        set = (set & range == 0).then_some(set | range)?;
    }
    (set != 0).then_some(if members.len() < list.len() { !set } else { set })
}

/// Three letters of one case that are not neighbours in the alphabet.
fn spells_a_word(three: &[u8]) -> bool {
    (three.iter().all(u8::is_ascii_lowercase) || three.iter().all(u8::is_ascii_uppercase))
        && three.windows(2).any(|pair| pair[0] + 1 != pair[1])
}

fn matches(tokens: &[Token], word: &[u8]) -> bool {
    match (tokens, word) {
        ([], _) => word.is_empty(),
        ([Token::Star, rest @ ..], _) => (0..=word.len()).any(|at| matches(rest, &word[at..])),
        ([token, rest @ ..], [c, tail @ ..]) => token.takes(*c) && matches(rest, tail),
        (_, []) => false,
    }
}
