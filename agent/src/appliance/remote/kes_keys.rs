//! KES's keys on their way to an appliance: a JSON object of names and `fs` entries.
//!
//! The same keys give the same bytes from any kind of store, so that a signer can check the hash.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use kesbox_keystore::Moved;
use kesbox_keystore::kes_file::{self, KesKey};
use kesbox_policy::{Quoted, is_valid_name};
use zeroize::Zeroizing;

use crate::inert::Inert;
use crate::migrate::source::Source;
use crate::migrate::{Selection, move_keys};

/// Each takes a page of the appliance's memory.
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
    let report = move_keys(source, selection, Some(&mut collect), |_, _| {})?;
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

/// Creates `folder` as a KES `fs` store.
pub(super) fn unpack(packed: &[u8], folder: &Path) -> Result<()> {
    // serde's own error could quote a key.
    let Ok(entries) = serde_json::from_slice::<Entries>(packed) else {
        bail!("the input is not a set of KES keys");
    };
    fs::create_dir(folder)?;
    for (name, entry) in entries {
        ensure!(is_valid_name(&name), "{} is not the name of a key", Quoted(&name));
        fs::write(folder.join(name), &*entry)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_the_folder() {
        let scratch = tempfile::tempdir().unwrap();
        let error = unpack(br#"{"../outside": ""}"#, &scratch.path().join("keys")).unwrap_err();
        assert!(error.to_string().contains("not the name of a key"));
        assert!(!scratch.path().join("outside").exists());
    }
}
