//! Who can sign for an appliance, in a form that can be compared with another trust file's.

use std::collections::BTreeSet;

use kesbox_policy::{Digest, Trust};
use serde::{Deserialize, Serialize};

/// A hash for each key of a trust file. It covers the signer's name and holder too, as those
/// decide the key's role, and whether one person can give both signatures.
#[derive(Clone, Serialize, Deserialize)]
pub struct Signers(BTreeSet<Digest>);

impl Signers {
    pub fn of(trust: &Trust) -> Self {
        let keys = trust.file().trusted_signers.iter().flat_map(|signer| {
            signer.key_versions.values().map(|key| {
                let entry = serde_json::to_vec(&(&signer.name, &signer.holder, key));
                Digest::of(&entry.expect("plain data always serialises"))
            })
        });
        Self(keys.collect())
    }

    pub fn are_among(&self, others: &Self) -> bool {
        self.0.is_subset(&others.0)
    }
}
