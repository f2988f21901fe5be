//! A bundle of kind `order`: one action, on one appliance in one state, with one input, once.

use std::fmt;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use jiff::Timestamp;
use kesbox_keystore::recovery::RecoveryInfo;
use kesbox_policy::{Candidate, Digest, Manifest, Quoted, Trust};
use serde::{Deserialize, Serialize};

use super::offer::{Offer, OfferSignature, Target};
use crate::appliance::credentials::Fingerprint;
use crate::audit::Archive;
use crate::files::MIB;

pub const KIND: &str = "order";
const FILE: &str = "order.json";
/// An appliance may have only 2 GiB of memory, and holds an input there several times over.
pub const INPUT_LIMIT: u64 = 256 * MIB;

/// The signers read this as it stands, so a field that nobody checks could mislead them.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub action: Action,
    pub expires: Timestamp,
    pub appliance: Target,
    /// The hash of what comes with the order: a backup, or KES's keys. It is too large or too
    /// secret to be in the order itself, so this is what ties it to the signatures.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_sha256: Option<Digest>,
    /// The fingerprint of the backup's recovery key. Anyone can make a store that lists the right
    /// custodians and keep its shares, so only this tells the signers whose backup it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery_key: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accept_damage: bool,
    /// What `accept` gives up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<Loss>,
    /// What `archive-audit-log` removes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    /// The appliance's own, on `appliance` and on the manifest's fleet and version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offer_signature: Option<OfferSignature>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Add the keys of a KES store
    Migrate,
    /// End a move from KES that was under way when the store's backup was made
    FinishMove,
    /// Prove that the custodians' shares open a backup, and change nothing
    Rehearse,
    /// Rebuild the store on this HSM from a backup and the custodians' shares
    Recover,
    /// Give the store's recovery key to the custodians in appliance.yaml
    Custodians,
    /// Create the wrapping key that `hsm.next` names
    PrepareRewrap,
    /// Move the store to that key
    Rewrap,
    /// Wrap every key under each HSM in `hsm` and `hsm.standby` that lacks them
    AddHsm,
    /// Drop each wrapping key that no HSM in the settings holds
    RemoveHsm,
    /// Write a backup into an empty store
    Restore,
    /// Put back damaged or missing records from a backup
    Mend,
    /// Go on without what a store that went back has lost
    Accept,
    /// Convert the store to the newest format, which earlier images refuse
    Upgrade,
    /// Move a damaged audit log aside, and begin another
    NewAuditLog,
    /// Remove from the audit log the changes that verified exports hold
    ArchiveAuditLog,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Loss {
    pub went_back: Option<String>,
    pub count: usize,
    /// Only the first findings, to keep the order small. `code` is a hash of all `count` of them.
    pub findings: Vec<String>,
    pub code: String,
}

impl Order {
    pub fn of_bundle(bundle: &Candidate) -> Result<Self> {
        let kind = &bundle.manifest().kind;
        ensure!(kind == KIND, "this is a bundle of kind {kind}, not an order");
        // Another file could only serve to mislead a signer.
        let file = bundle.files().find(|(path, _)| *path == FILE);
        let (_, json) = (file.filter(|_| bundle.files().count() == 2))
            .with_context(|| format!("an order holds only its manifest and {FILE}"))?;
        let order: Self = serde_json::from_slice(json).context(FILE)?;
        order.check()?;
        Ok(order)
    }

    pub fn to_bundle(&self, manifest: &Manifest) -> Result<Candidate> {
        self.check()?;
        let json = serde_json::to_string_pretty(self)? + "\n";
        Ok(Candidate::of_files(manifest, [(FILE.to_owned(), json.into_bytes())].into())?)
    }

    /// Checks that this order, of this version, is the one that an appliance can take next.
    pub fn require_fits(&self, version: u64, offer: &Offer) -> Result<()> {
        let (named, actual, next) = (&self.appliance, &offer.target, offer.version);
        ensure!(
            named.name == actual.name,
            "the order is for appliance {}, and this is {}",
            Quoted(&named.name),
            Quoted(&actual.name)
        );
        ensure!(version >= next, "order {version} has been used or passed over; make a new one");
        ensure!(
            named.settings == actual.settings,
            "the order is for settings {}, and {} are in force; make a new one",
            named.settings,
            actual.settings
        );
        ensure!(
            named.one_time_key == actual.one_time_key,
            "the order's one-time key is not this appliance's: it is for another appliance, was \
             altered, or was made before a reboot; make a new one"
        );
        ensure!(version == next, "this is order {version}, and the appliance awaits order {next}");
        ensure!(
            named == actual,
            "the order misstates the appliance's store, wrapping keys or custodians"
        );
        self.require_unexpired()
    }

    /// The check of [`Offer::verify`], which needs no connection to the appliance.
    pub fn require_offered(
        &self,
        manifest: &Manifest,
        by: Fingerprint,
        trust: &Trust,
    ) -> Result<()> {
        let signature = (self.offer_signature.as_ref()).context(
            "the order lacks the appliance's signature; make a new one with this release",
        )?;
        let (fleet, version) = (manifest.fleet.clone(), manifest.version);
        Offer { fleet, version, target: self.appliance.clone() }.verify(signature, by, trust)
    }

    pub fn require_unexpired(&self) -> Result<()> {
        let (now, expires) = (Timestamp::now(), self.expires);
        ensure!(
            now < expires,
            "the order expired at {expires}, and it is {now:.0}; make a new one"
        );
        Ok(())
    }

    pub fn require_input(&self, input: Option<&[u8]>) -> Result<()> {
        self.action.require_input(input.is_some())?;
        ensure!(
            input.map(Digest::of) == self.input_sha256,
            "this is not the input that the order names by its hash"
        );
        Ok(())
    }

    /// `recovery` is what the backup says of its recovery key.
    pub fn require_backup(&self, recovery: Option<RecoveryInfo>) -> Result<()> {
        ensure!(
            self.recovery_key == recovery.as_ref().map(recovery_key_of),
            "the order misstates the backup's recovery key"
        );
        if matches!(self.action, Action::Recover | Action::Restore) {
            self.appliance.custodians.require_hold(recovery.as_ref())?;
        }
        Ok(())
    }

    pub fn require_loss(&self, actual: &Loss) -> Result<()> {
        ensure!(
            self.loss.as_ref() == Some(actual),
            "the order does not list what the store has lost; make a new one"
        );
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let (action, target) = (self.action, &self.appliance);
        action.require_input(self.input_sha256.is_some())?;
        ensure!(
            !self.accept_damage || action == Action::Recover,
            "only `recover` takes --accept-damage"
        );
        ensure!(
            self.recovery_key.is_none() || action.takes_backup(),
            "only an order with a backup names a recovery key"
        );
        ensure!(
            self.loss.is_some() == (action == Action::Accept),
            "`accept`, and no other action, lists a loss"
        );
        ensure!(
            self.archive.is_some() == (action == Action::ArchiveAuditLog),
            "`archive-audit-log`, and no other action, needs --export FILE"
        );
        match action {
            Action::Custodians => ensure!(
                target.custodians.threshold.is_some(),
                "first apply settings that name the new custodians under `recovery`"
            ),
            Action::PrepareRewrap | Action::Rewrap => ensure!(
                target.keys.next_wrapping_key.is_some(),
                "first apply settings that name the new wrapping key under `hsm.next`"
            ),
            _ => {}
        }
        Ok(())
    }
}

pub fn recovery_key_of(info: &RecoveryInfo) -> String {
    info.fingerprint().to_string()
}

impl Action {
    pub fn takes_shares(self) -> bool {
        matches!(self, Self::Rehearse | Self::Recover | Self::Custodians)
    }

    pub fn takes_backup(self) -> bool {
        matches!(self, Self::Rehearse | Self::Recover | Self::Restore | Self::Mend)
    }

    fn require_input(self, is_given: bool) -> Result<()> {
        match self {
            Self::Migrate => ensure!(is_given, "`{self}` needs --from KES_CONFIG"),
            _ if self.takes_backup() => ensure!(is_given, "`{self}` needs --backup FILE"),
            _ => ensure!(!is_given, "`{self}` takes no input"),
        }
        Ok(())
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no action is hidden").get_name())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::{Value, json};

    use super::*;

    fn rehearsal() -> Value {
        let keys = json!({
            "store": "keys.db", "wrapping_key": "a", "next_wrapping_key": null,
            "standby_wrapping_keys": ["s"],
        });
        json!({
            "action": "rehearse",
            "expires": "9000-01-01T00:00:00Z",
            "input_sha256": Digest::of(b"backup"),
            "appliance": {
                "name": "kms-1", "settings": Digest::of(b""), "one_time_key": "age1",
                "keys": keys, "custodians": ["ann"], "threshold": 1,
            },
        })
    }

    fn read(files: &[(&str, String)]) -> Result<Order> {
        let manifest = Manifest::new("prod", 5, Timestamp::UNIX_EPOCH, "ann", "none", None);
        let files = files.iter().map(|(path, text)| (path.to_string(), text.clone().into_bytes()));
        let manifest = Manifest { kind: KIND.into(), ..manifest };
        Order::of_bundle(&Candidate::of_files(&manifest, BTreeMap::from_iter(files))?)
    }

    #[test]
    fn an_order_fits_only_if_all_that_it_says_is_so() {
        let order = read(&[(FILE, rehearsal().to_string())]).unwrap();
        let offer = Offer { fleet: "prod".into(), version: 5, target: order.appliance.clone() };
        order.require_fits(5, &offer).unwrap();
        assert!(order.require_fits(4, &offer).is_err() && order.require_fits(6, &offer).is_err());

        for (field, value) in [
            ("/expires", json!("2000-01-01T00:00:00Z")),
            ("/appliance/name", json!("kms-2")),
            ("/appliance/settings", json!(Digest::of(b"other"))),
            ("/appliance/one_time_key", json!("age2")),
            ("/appliance/keys/store", json!("other.db")),
            ("/appliance/keys/wrapping_key", json!("b")),
            ("/appliance/keys/next_wrapping_key", json!("b")),
            ("/appliance/keys/standby_wrapping_keys", json!([])),
            ("/appliance/custodians", json!(["bob"])),
            ("/appliance/threshold", json!(2)),
        ] {
            let mut changed = rehearsal();
            *changed.pointer_mut(field).unwrap() = value;
            let changed = read(&[(FILE, changed.to_string())]).unwrap();
            assert!(changed.require_fits(5, &offer).is_err(), "{field}");
        }
    }

    #[test]
    fn an_order_holds_nothing_that_could_mislead_a_signer() {
        let plain = rehearsal().to_string();
        assert!(read(&[(FILE, plain.clone()), ("a-decoy.json", plain.clone())]).is_err());
        for extra in [r#""action":"recover""#, r#""note":"harmless""#, r#""accept_damage":true"#] {
            let text = plain.replacen('{', &format!("{{{extra},"), 1);
            assert!(read(&[(FILE, text)]).is_err(), "{extra}");
        }
        for extra in [r#""note":"harmless""#, r#""threshold":2"#, r#""custodians":["bob"]"#] {
            let text = plain.replacen(r#""appliance":{"#, &format!(r#""appliance":{{{extra},"#), 1);
            assert!(read(&[(FILE, text)]).is_err(), "{extra}");
        }
    }
}
