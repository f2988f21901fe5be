//! YAML values as KES spells them: `${VARIABLE}`, `on` and `off`, `5m0s`.

use std::env::VarError;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use zeroize::Zeroizing;

use kesbox_base::files::{self, MIB};
use kesbox_base::inert::Inert;

pub fn read_yaml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = Zeroizing::new(files::read_text(path, 16 * MIB)?);
    parse_yaml(&text).with_context(|| path.display().to_string())
}

/// An error names the line, and quotes none of its neighbours, which may hold a password.
pub fn parse_yaml<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let message = Inert(error.render_with_formatter(&serde_saphyr::UserMessageFormatter));
        // Text copied from a web page has these, and they look like spaces in an editor.
        match text.lines().position(|line| line.contains('\u{a0}')) {
            Some(index) => anyhow!("{message}; note the no-break space on line {}", index + 1),
            None => anyhow!("{message}"),
        }
    })
}

/// A value parsed from its text, or from the environment if that is wholly `${NAME}`.
#[derive(Clone, Debug, Default)]
pub struct Scalar<T>(pub T);

impl<T> Scalar<T> {
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let Some(name) = variable_in(&text) else {
            return text.parse().map(Self).map_err(D::Error::custom);
        };
        let refuse = |why: &str| D::Error::custom(format!("the environment variable {name} {why}"));
        let text = std::env::var(name).map_err(|error| match error {
            VarError::NotPresent => refuse("is not set"),
            VarError::NotUnicode(_) => refuse("is not UTF-8"),
        })?;
        text.parse().map(Self).map_err(|error| match text.trim().is_empty() {
            true => refuse("is empty"),
            false => refuse(&format!("is not valid here: {error}")),
        })
    }
}

/// The variable that a [`Scalar`] with this text takes its value from, if any.
pub fn variable_in(text: &str) -> Option<&str> {
    Some(text.trim().strip_prefix("${")?.strip_suffix('}')?.trim())
}

/// For settings that KES's sample configuration leaves as `""`.
pub fn empty_as_none<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<Scalar<T>>, D::Error> {
    let text = Option::<Scalar<String>>::deserialize(deserializer)?.map(Scalar::into_inner);
    let value = text.filter(|text| !text.is_empty()).map(|text| text.parse().map(Scalar));
    value.transpose().map_err(D::Error::custom)
}

/// `on`, `off` and their synonyms, in any case.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "on" | "true" | "yes" => Ok(Self(true)),
            "off" | "false" | "no" => Ok(Self(false)),
            _ => Err(format!("{text:?} is neither on nor off")),
        }
    }
}

/// A length of time such as `10s`, `5m0s` or `1.5h`.
#[derive(Clone, Copy, Debug)]
pub struct Period(pub Duration);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const LONGEST: Duration = Duration::from_hours(10 * 365 * 24);
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= LONGEST => Ok(Self(duration)),
            Ok(_) => Err(format!("{text:?} is over the limit of ten years")),
            Err(_) => Err(format!("{text:?} is not a duration such as 30s, 5m or 1.5h")),
        }
    }
}

/// The duration of a setting that may be absent.
pub fn duration(setting: Option<Scalar<Period>>) -> Option<Duration> {
    setting.map(|Scalar(Period(duration))| duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_take_the_spellings_of_go() {
        for (text, millis) in [("5m0s", 300_000), ("1.5h", 5_400_000), ("2000µs", 2), ("0s", 0)] {
            assert_eq!(text.parse::<Period>().unwrap().0, Duration::from_millis(millis), "{text}");
        }
        for text in ["10", "-1s", "soon", "", "1000000h"] {
            assert!(text.parse::<Period>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_whole_value_comes_from_the_environment() {
        let read = |yaml| serde_saphyr::from_str::<Scalar<String>>(yaml).map(|value| value.0);
        assert_eq!(read("' ${ CARGO_PKG_NAME } '").unwrap(), "kesbox-node");
        assert_eq!(read("a${CARGO_PKG_NAME}").unwrap(), "a${CARGO_PKG_NAME}");
        assert!(read("${KESBOX_UNSET}").unwrap_err().to_string().contains("KESBOX_UNSET"));
    }
}
