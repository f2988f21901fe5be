//! A move that is checked against the running KES, and that holds kesbox's keys still until it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use anyhow::{Context, Result, ensure};
use kesbox_audit::{Action, Change};
use kesbox_keystore::crypto::{Dialect, random};
use kesbox_keystore::{Keystore, Progress};
use kesbox_node::kes_move;
use zeroize::Zeroizing;

use crate::{Output, Session};

/// The first release of KES that reads the ciphertexts that kesbox writes.
const OLDEST_KES: &str = "2024-02-29";
/// What may follow in a name, in byte order, apart from `-`, which is lower than all of them.
const NAME_CHARACTERS: &str = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz";

/// One KES server; it displays as its address.
pub trait Kes: Display {
    fn version(&self) -> Result<String>;

    /// The first names with this prefix, in byte order, and the next one if there are more.
    fn list(&self, prefix: &str) -> Result<(Vec<String>, Option<String>)>;

    /// A data key and its ciphertext.
    fn generate(&self, name: &str) -> Result<(Zeroizing<Vec<u8>>, Vec<u8>)>;

    /// `None` if it does not open the ciphertext.
    fn decrypt(&self, name: &str, ciphertext: &[u8]) -> Result<Option<Zeroizing<Vec<u8>>>>;
}

/// From now on, no node creates or rotates a key.
pub(super) fn begin(session: &Session, servers: &[&dyn Kes]) -> Result<()> {
    for kes in servers {
        let version = kes.version().with_context(|| format!("cannot ask KES at {kes}"))?;
        ensure!(
            !is_too_old(&version),
            "KES at {kes} is release {version:?}, which cannot read what kesbox encrypts; \
             first upgrade it to {OLDEST_KES} or later"
        );
    }
    let addresses = Vec::from_iter(servers.iter().map(ToString::to_string));
    set_under_way(session, true, Change::new(Action::MigrateBegin).with("kes", addresses)).map(drop)
}

/// Returns what to tell the operator.
pub fn finish(session: &Session) -> Result<&'static str> {
    Ok(match set_under_way(session, false, Change::new(Action::MigrateFinish))? {
        true => "The move has ended, and keys can be created and rotated again.",
        false => "No move was under way.",
    })
}

/// Returns how many keys were proved, and what is wrong with each of the others.
pub(super) fn compare(
    session: &Session,
    kes: &dyn Kes,
    skip: &BTreeSet<String>,
    out: &dyn Output,
) -> Result<(usize, BTreeMap<String, String>)> {
    let keystore = session.keystore()?;
    let ours = &BTreeSet::from_iter(session.block_on(keystore.list(""))?) - skip;
    let theirs = &all_names(kes).with_context(|| format!("cannot list the keys at {kes}"))? - skip;
    let mut faults = BTreeMap::new();
    for (names, why) in [
        (&theirs - &ours, "KES has it and kesbox does not; is the source the store that KES uses?"),
        (
            &ours - &theirs,
            "kesbox has it and KES does not; delete it, or pass --skip if no client uses it",
        ),
    ] {
        faults.extend(names.into_iter().map(|name| (name, why.to_owned())));
    }
    let (shared, progress) = (&ours & &theirs, out.meter("keys"));
    let mut proved = 0;
    for (done, name) in shared.iter().enumerate() {
        progress(Progress { done, total: shared.len() });
        let fault = fault_of(session, keystore, kes, name);
        match fault.with_context(|| format!("cannot try the key {name} at {kes}"))? {
            Some(why) => drop(faults.insert(name.clone(), why.into())),
            None => proved += 1,
        }
    }
    Ok((proved, faults))
}

fn set_under_way(session: &Session, wanted: bool, change: Change) -> Result<bool> {
    let keystore = session.keystore()?;
    // One that cannot be read is written anew.
    let is_needed = session.block_on(kes_move::is_under_way(keystore)).ok() != Some(wanted);
    if is_needed {
        session.apply(change, kes_move::set_under_way(keystore, wanted))?;
    }
    Ok(is_needed)
}

/// Releases were `v0.N.M`, and then dates. One that is neither is judged by the ciphertexts.
fn is_too_old(version: &str) -> bool {
    let date =
        version.get(..OLDEST_KES.len()).filter(|date| date.parse::<jiff::civil::Date>().is_ok());
    version.starts_with("v0.") && version != "v0.0.0-dev"
        || date.is_some_and(|date| date < OLDEST_KES)
}

fn fault_of(
    session: &Session,
    keystore: &Keystore,
    kes: &dyn Kes,
    name: &str,
) -> Result<Option<&'static str>> {
    let versions = session.block_on(keystore.versions(name))?;
    if versions.iter().filter(|version| version.deleted.is_none()).count() > 1 {
        return Ok(Some(
            "kesbox has several versions of it and KES opens only one, so the two cannot serve \
             side by side; move all clients at once",
        ));
    }
    let key = session.block_on(keystore.key(name))?;
    let ((plaintext, sealed), mut opened) = (kes.generate(name)?, Zeroizing::new(Vec::new()));
    if key.open(&sealed, b"", Dialect::Kes, &mut opened).is_none() || opened != plaintext {
        return Ok(Some(
            "kesbox does not open what KES encrypts with it; they hold different keys",
        ));
    }
    let (sample, mut sealed) = (random::<32>(), Vec::new());
    key.seal(&sample, b"", Dialect::Kes, &mut sealed);
    let is_opened = kes.decrypt(name, &sealed)?.is_some_and(|opened| **opened == sample);
    Ok((!is_opened).then_some("KES does not open what kesbox encrypts with it; upgrade KES"))
}

/// KES stops a listing at 1,024 names and cannot go on from there, so what is left is asked for by
/// longer prefixes. None of them is `_` or ends in `-`, which KES refuses.
fn all_names(kes: &dyn Kes) -> Result<BTreeSet<String>> {
    let (mut names, mut prefixes) = (BTreeSet::new(), vec![String::new()]);
    while let Some(prefix) = prefixes.pop() {
        if prefix == "_" {
            let stems = ["_", "_-"].into_iter();
            prefixes.extend(
                stems.flat_map(|stem| NAME_CHARACTERS.chars().map(move |c| format!("{stem}{c}"))),
            );
            continue;
        }
        let (page, next) = kes.list(&prefix)?;
        names.extend(page);
        let Some(next) = next else { continue };
        let rest = next.strip_prefix(&prefix).filter(|rest| !rest.is_empty());
        let mut stem = prefix.clone();
        for reached in rest.context("its listing does not go on where it should")?.chars() {
            let later = NAME_CHARACTERS.chars().filter(|&c| c >= reached);
            prefixes.extend(later.map(|c| format!("{stem}{c}")));
            if reached != '-' {
                break;
            }
            stem.push('-');
        }
        names.insert(next);
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lists as KES does, three names at a time.
    struct Pages(BTreeSet<String>);

    impl Display for Pages {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            Ok(())
        }
    }

    impl Kes for Pages {
        fn list(&self, prefix: &str) -> Result<(Vec<String>, Option<String>)> {
            ensure!(prefix != "_" && !prefix.ends_with('-'), "invalid pattern");
            let mut matches = self.0.iter().filter(|name| name.starts_with(prefix)).cloned();
            Ok((matches.by_ref().take(3).collect(), matches.next()))
        }

        fn version(&self) -> Result<String> {
            unreachable!()
        }

        fn generate(&self, _: &str) -> Result<(Zeroizing<Vec<u8>>, Vec<u8>)> {
            unreachable!()
        }

        fn decrypt(&self, _: &str, _: &[u8]) -> Result<Option<Zeroizing<Vec<u8>>>> {
            unreachable!()
        }
    }

    #[test]
    fn a_listing_that_is_cut_off_is_completed() {
        let stems = ["a", "a-", "a--", "a-b-", "app_", "_", "_-", "Z"];
        let names =
            stems.iter().flat_map(|stem| (0..25).map(move |number| format!("{stem}{number}")));
        let kes = Pages(names.chain(["a".into(), "z".into()]).collect());
        assert_eq!(all_names(&kes).unwrap(), kes.0);
    }

    #[test]
    fn releases_before_the_current_ciphertexts_are_too_old() {
        let old = ["v0.22.3", "2023-11-10T10-44-28Z", "2024-01-11T13-09-29Z"];
        let others = ["2024-02-29T08-12-28Z", "2025-05-27T18-49-52Z", "v0.0.0-dev", ""];
        assert!(old.into_iter().all(is_too_old) && !others.into_iter().any(is_too_old));
    }
}
