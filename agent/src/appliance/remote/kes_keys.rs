//! KES's keys on their way to an appliance: a JSON object of names and `fs` entries.
//!
//! The same keys give the same bytes from any kind of store, so that a signer can check the hash.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use kesbox_jobs::migrate::{Entry, Selection, Source, move_keys};
use kesbox_keystore::Moved;
use kesbox_keystore::kes_file::{self, KesKey};
use kesbox_policy::Quoted;
use zeroize::Zeroizing;

use crate::inert::Inert;

/// The appliance holds all the keys of an order in memory at once.
const MOST_KEYS: usize = 100_000;

type Entries = BTreeMap<String, Zeroizing<String>>;

/// Refuses unless every selected entry is a key that can be moved.
pub fn pack(source: &mut dyn Source, selection: &Selection) -> Result<Zeroizing<Vec<u8>>> {
    let mut entries = Entries::new();
    let mut collect = |keys: Vec<(String, KesKey)>| {
        entries.extend(keys.iter().map(|(name, key)| (name.clone(), kes_file::write(key))));
        ensure!(
            entries.len() <= MOST_KEYS,
            "an order moves at most {MOST_KEYS} keys; select a part of them with a GLOB"
        );
        Ok(keys.iter().map(|_| Ok(Moved::Added)).collect())
    };
    let report = move_keys(source, selection, Some(&mut collect), |_| {})?;
    if let Some((name, reason)) = report.not_moved.first_key_value() {
        bail!(
            "{} entries cannot be moved, and `kesbox migrate --dry-run` lists them; mend them, or \
             pass --skip NAME for one that is no key. The first is {}: {}",
            report.not_moved.len(),
            Quoted(name),
            Inert(reason)
        );
    }
    Ok(serde_json::to_vec(&entries)?.into())
}

/// What [`pack`] made, as a store to migrate from.
pub(super) struct Uploaded(Entries);

impl Uploaded {
    pub fn read(packed: &[u8]) -> Result<Self> {
        // serde's own error could quote a key.
        let entries = serde_json::from_slice(packed).ok();
        entries.map(Self).context("the input is not a set of KES keys")
    }
}

impl Source for Uploaded {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.0.keys().cloned().collect())
    }

    fn read(&mut self, names: &[String]) -> Result<Vec<Entry>> {
        let entry =
            |name| Ok(self.0.get(name).context("it is not there")?.as_bytes().to_vec().into());
        Ok(names.iter().map(entry).collect())
    }
}

impl fmt::Display for Uploaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the uploaded keys")
    }
}
