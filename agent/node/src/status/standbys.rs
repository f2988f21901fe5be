//! How each HSM stands, where there are several.

use kesbox_keystore::hsm::Hsm;
use kesbox_keystore::{HsmReport, Status};
use serde::{Deserialize, Serialize};

use crate::config::hsm_setting;

/// `hsm` or one of its standbys. Until its first check it has neither a wrapping key nor a fault.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConfiguredHsm {
    /// Such as `hsm.standby[0]`.
    pub setting: String,
    pub key: String,
    /// The store's name for the key that it holds. Two ways to one key have the same.
    pub wrapping_key: Option<String>,
    pub fault: Option<String>,
}

impl ConfiguredHsm {
    /// `serving` are `hsm` and its standbys.
    pub fn all(serving: &[Hsm], keys: &Status) -> Vec<Self> {
        let has_next = keys.hsms.len() > serving.len();
        let describe = |(place, hsm): (usize, &Hsm)| {
            let report: HsmReport = keys.hsms.get(place).cloned().flatten();
            let fault = match &report {
                Some(Err(fault)) => Some(fault.to_string()),
                // Which is how a rewrap leaves it.
                Some(Ok(None)) if place == 0 && has_next => None,
                Some(Ok(None)) => {
                    Some("it holds none of the store's keys; `kesbox hsm add` gives it them".into())
                }
                Some(Ok(Some(_))) | None => None,
            };
            let wrapping_key = report.and_then(|held| Some(held.ok()??.to_string()));
            Self { setting: hsm_setting(place), key: hsm.key().to_string(), wrapping_key, fault }
        };
        serving.iter().enumerate().map(describe).collect()
    }

    /// Why the node serves with fewer HSMs than the configuration or the store has.
    pub fn shortfall(all: &[Self], keys: &Status) -> Option<String> {
        if keys.hsm.is_err() || (all.len() == 1 && keys.wrapping_keys.len() == 1) {
            return None;
        }
        let faults =
            all.iter().filter_map(|it| Some(format!("{}: {}", it.setting, it.fault.as_ref()?)));
        let is_held =
            |id| keys.hsms.iter().any(|it| matches!(it, Some(Ok(Some(own))) if *own == id));
        let unheld = keys.wrapping_keys.iter().filter(|id| !is_held(**id)).count();
        faults.reduce(|a, b| format!("{a}; {b}")).or_else(|| {
            (unheld > 0 && keys.hsms.iter().all(Option::is_some)).then(|| {
                format!(
                    "no HSM of this node holds {unheld} of the store's wrapping keys; name it \
                     under `hsm.standby`, or give it up with `kesbox hsm remove`"
                )
            })
        })
    }
}
