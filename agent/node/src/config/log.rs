//! `log` and `audit`: what the console shows, and the room that the audit log may take.

use std::str::FromStr;

use bytesize::ByteSize;
use kesbox_policy::Quoted;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;

use super::scalar::{Period, Scalar, duration};
use kesbox_audit::AuditSettings;

#[derive(Clone, Copy)]
pub struct LogSettings {
    pub error: LevelFilter,
    /// For the console lines on key changes. The audit log itself cannot be turned off.
    pub audit: LevelFilter,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    error: Option<Scalar<Level>>,
    audit: Option<Scalar<Level>>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditSection {
    budget: Option<Scalar<ByteSize>>,
    checkpoint: Option<Scalar<Period>>,
}

impl Section {
    pub(super) fn settings(self) -> LogSettings {
        let level = |setting: Option<_>| setting.map_or(LevelFilter::INFO, |Scalar(Level(l))| l);
        LogSettings { error: level(self.error), audit: level(self.audit) }
    }
}

impl AuditSection {
    pub(super) fn settings(self) -> anyhow::Result<AuditSettings> {
        let defaults = AuditSettings::default();
        let interval = duration(self.checkpoint).filter(|interval| !interval.is_zero());
        AuditSettings {
            budget: self.budget.map_or(defaults.budget, |Scalar(size)| size.as_u64()),
            checkpoint_interval: interval.unwrap_or(defaults.checkpoint_interval),
        }
        .checked()
    }
}

/// KES's levels are numbers four apart, with `info` at 0: a name, a number, or `name+number`.
struct Level(LevelFilter);

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let threshold = |term: &str| match term.trim().to_ascii_lowercase().as_str() {
            "debug" => Some(-4),
            "on" | "true" | "info" | "" => Some(0),
            "warn" => Some(4),
            "error" => Some(8),
            "off" | "false" => Some(9),
            number => number.parse::<i16>().ok().map(i64::from),
        };
        Ok(Self(match text.split('+').map(threshold).sum() {
            Some(..=-4) => LevelFilter::DEBUG,
            Some(-3..=0) => LevelFilter::INFO,
            Some(1..=4) => LevelFilter::WARN,
            Some(5..=8) => LevelFilter::ERROR,
            Some(9_i64..) => LevelFilter::OFF,
            None => Err(format!("{} is not on, off, debug, info, warn or error", Quoted(text)))?,
        }))
    }
}
