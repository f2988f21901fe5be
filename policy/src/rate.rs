//! How often each identity of a policy may call.

use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::Quoted;

const PERIODS: [(&str, u64); 4] = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)];

/// A policy's limits. Each holds for one identity on one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests: Option<Rate>,
    /// In place of [`Rate::OF_CHANGES`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Rate>,
}

/// So many in each period, which may all come at once. It is written like `500/h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    count: NonZeroU32,
    /// An index into [`PERIODS`].
    unit: u8,
}

impl Rates {
    pub(crate) fn is_unset(&self) -> bool {
        *self == Self::default()
    }
}

impl Rate {
    /// The default for changes, each of which takes lasting room in the audit log.
    pub const OF_CHANGES: Self = Self { count: NonZeroU32::new(100_000).unwrap(), unit: 2 };

    pub fn period(self) -> Duration {
        Duration::from_secs(PERIODS[usize::from(self.unit)].1)
    }

    /// The time that it takes to earn one more call.
    pub fn interval(self) -> Duration {
        self.period() / self.count.get()
    }
}

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = text.split_once('/').and_then(|(count, unit)| {
            let unit = PERIODS.iter().position(|(name, _)| *name == unit.trim())?;
            Some(Self { count: count.trim().parse().ok()?, unit: unit as u8 })
        });
        parsed.ok_or_else(|| {
            let form = "a whole number above 0, a slash, and s, m, h or d, such as 500/h";
            format!("{} is not a rate; write {form}", Quoted(&text))
        })
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        rate.to_string()
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.count, PERIODS[usize::from(self.unit)].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_has_one_spelling_and_no_doubtful_one() {
        let rate = Rate::try_from(" 500 / h".to_owned()).unwrap();
        assert_eq!((rate.to_string().as_str(), rate.interval().as_millis()), ("500/h", 7200));
        for text in ["500", "0/s", "-1/s", "1.5/s", "1,000/s", "5/M", "5/2s", "/s", "9999999999/s"]
        {
            assert!(
                Rate::try_from(text.to_owned()).unwrap_err().contains("such as 500/h"),
                "{text}"
            );
        }
    }
}
