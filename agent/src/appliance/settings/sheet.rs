//! `appliance.yaml`: what an appliance needs beyond the agent's own configuration.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use kesbox_keystore::recovery::{Custodian, Kit, RecoveryInfo};
use kesbox_policy::Identity;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::appliance::firewall::Firewall;
use crate::config::scalar::{Period, Scalar, duration, parse_yaml};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sheet {
    pub fleet: String,
    /// Rises with each change.
    pub version: u64,
    /// Who may read status and logs, take backups and deliver bundles.
    pub operators: BTreeSet<Identity>,
    pub recovery: Option<Recovery>,
    pub(in crate::appliance) firewall: Firewall,
    confirm_within: Option<Scalar<Period>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recovery {
    #[serde(deserialize_with = "custodians")]
    pub custodians: Vec<Custodian>,
    pub threshold: u8,
}

/// A [`Recovery`], or the lack of one, as text.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Custodians {
    #[serde(rename = "custodians")]
    pub keys: Vec<String>,
    pub threshold: Option<u8>,
}

impl Custodians {
    /// New keys are sealed to a store's own custodians, whatever the settings say.
    pub fn require_hold(&self, key: Option<&RecoveryInfo>) -> Result<()> {
        let actual: BTreeSet<&str> = key.iter().flat_map(|info| info.custodians()).collect();
        let threshold = key.map(RecoveryInfo::threshold);
        ensure!(
            threshold == self.threshold && actual == self.keys.iter().map(String::as_str).collect(),
            "the store's custodians are not those in appliance.yaml, but {} of {actual:?}; if you \
             trust them, sign settings that name them. A `custodians` order replaces them",
            threshold.unwrap_or(0)
        );
        Ok(())
    }
}

impl Sheet {
    pub(super) fn parse(yaml: &str) -> Result<Self> {
        let sheet: Self = parse_yaml(yaml)?;
        ensure!(
            !sheet.operators.is_empty(),
            "`operators` is empty, so nobody could manage the appliance"
        );
        ensure!(
            (Duration::from_secs(10)..=Duration::from_hours(1)).contains(&sheet.confirm_within()),
            "`confirm_within` must be from 10s to 1h"
        );
        if let Some(Recovery { custodians, threshold }) = &sheet.recovery {
            Kit::new(custodians, *threshold)?;
        }
        Ok(sheet)
    }

    pub fn custodians(&self) -> Custodians {
        let keys = self.recovery.iter().flat_map(|recovery| &recovery.custodians);
        Custodians {
            keys: keys.map(ToString::to_string).collect(),
            threshold: self.recovery.as_ref().map(|recovery| recovery.threshold),
        }
    }

    /// How long these settings stay on trial before they are undone.
    pub fn confirm_within(&self) -> Duration {
        duration(self.confirm_within.clone()).unwrap_or(Duration::from_mins(2))
    }
}

fn custodians<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Custodian>, D::Error> {
    let keys = Vec::<String>::deserialize(deserializer)?;
    keys.iter().map(|key| key.parse().map_err(D::Error::custom)).collect()
}
