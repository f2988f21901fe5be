//! Moving the keys, a batch at a time, and accounting for every entry of the source.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use anyhow::{Result, ensure};
use globset::GlobMatcher;
use kesbox_keystore::kes_file::{self, KesKey};
use kesbox_keystore::{KeyError, Moved, Progress};
use kesbox_policy::{Quoted, is_valid_name};
use serde::Serialize;
use zeroize::Zeroizing;

/// How many keys are in memory at once.
const BATCH: usize = 500;

/// How many keys `kes migrate` copies from a store that has more.
const CUT_SHORT: usize = 1025;

pub(super) const NAME_RULE: &str =
    "a name takes 1 to 80 of A-Z a-z 0-9 _ -, and cannot begin or end with -";

/// What KES stored under a name, or why that one entry cannot be read.
pub type Entry = Result<Zeroizing<Vec<u8>>>;

/// A KES store; it displays as its location.
pub trait Source: Display {
    /// The name of every entry, key or not.
    fn names(&self) -> Result<Vec<String>>;

    /// The entries, in the order asked for. The outer error means that the store itself failed.
    fn read(&mut self, names: &[String]) -> Result<Vec<Entry>>;
}

/// Which entries to move, and under what names.
#[derive(Clone, Default)]
pub struct Selection {
    pub only: Option<GlobMatcher>,
    pub skip: BTreeSet<String>,
    /// A ciphertext does not depend on its key's name, so a key can move to another.
    pub rename: BTreeMap<String, String>,
    /// Whether something else vouches that the source is not a copy that was cut short.
    pub is_known_whole: bool,
}

/// Stores keys and says what became of each, as `Keystore::migrate_keys` does.
pub type Target<'a> = dyn FnMut(Vec<(String, KesKey)>) -> Result<Vec<Result<Moved, KeyError>>> + 'a;

/// Each entry of the source is in exactly one of the fields from `skipped` to `not_moved`.
#[derive(Default, Serialize)]
pub struct Report {
    pub entries: usize,
    /// Left out by the selection.
    pub skipped: usize,
    /// Valid keys that a dry run found.
    pub readable: usize,
    pub added: usize,
    pub already_there: usize,
    /// Moved earlier and deleted in kesbox since. They stay deleted.
    pub deleted_since: Vec<String>,
    /// The reason for each, by its name in the source.
    pub not_moved: BTreeMap<String, String>,
    /// What else there is to say of a key from Vault's Transit engine.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<String, Vec<String>>,
    /// Present if the running KES was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared: Option<Comparison>,
    /// Whether it is a KES store with no key in the form of the releases from 2024-02-29 on.
    #[serde(skip)]
    pub may_be_of_old_kes: bool,
}

#[derive(Default, Serialize)]
pub struct Comparison {
    /// Keys under which each side opened the other's ciphertext.
    pub proved: usize,
    /// What is wrong with each of the others.
    pub differences: BTreeMap<String, String>,
}

/// Moves the selected keys; without a target, only reads and checks them.
pub fn move_keys(
    source: &mut dyn Source,
    selection: &Selection,
    mut target: Option<&mut Target>,
    progress: impl Fn(Progress),
) -> Result<Report> {
    let all = BTreeSet::from_iter(source.names()?);
    // An empty listing is also what a wrong prefix or K/V version gives.
    ensure!(!all.is_empty(), "{source} holds no keys; check that this is the store that KES uses");
    ensure!(
        all.len() != CUT_SHORT || selection.is_known_whole,
        "{source} holds exactly 1,025 entries, which is where `kes migrate` and `kes key ls` stop \
         without a word; compare it with the running KES by --kes, or count the keys with the \
         original store's own tool and pass --source-is-whole"
    );
    let names = selection.apply(&all)?;
    let mut report =
        Report { entries: all.len(), skipped: all.len() - names.len(), ..Report::default() };
    report.may_be_of_old_kes = true;

    for (index, batch) in names.chunks(BATCH).enumerate() {
        progress(Progress { done: index * BATCH, total: names.len() });
        let (mut old_names, mut keys) = (Vec::new(), Vec::new());
        for (name, entry) in batch.iter().zip(source.read(batch)?) {
            match checked(selection.new_name(name), entry) {
                Ok(key) => {
                    report.may_be_of_old_kes &= key.1.hmac.is_none();
                    old_names.push(name);
                    keys.push(key);
                }
                Err(reason) => report.refuse(name, format!("{reason:#}")),
            }
        }
        match &mut target {
            Some(target) => {
                let outcomes = old_names.into_iter().zip(target(keys)?);
                outcomes.for_each(|(name, outcome)| report.count(name, outcome));
            }
            None => report.readable += keys.len(),
        }
    }
    Ok(report)
}

fn checked(name: &str, entry: Entry) -> Result<(String, KesKey)> {
    let key = kes_file::parse(&entry?)?;
    ensure!(is_valid_name(name), "it is a key, but {NAME_RULE}; move it with --rename OLD=NEW");
    Ok((name.to_owned(), key))
}

impl Selection {
    pub(super) fn apply(&self, all: &BTreeSet<String>) -> Result<Vec<String>> {
        let mut taken = BTreeSet::new();
        for (old, new) in &self.rename {
            let (from, to) = (Quoted(old), Quoted(new));
            ensure!(all.contains(old), "cannot rename {from}: the source has no such entry");
            ensure!(is_valid_name(new), "cannot rename {from} to {to}: {NAME_RULE}");
            let is_free = !all.contains(new) && taken.insert(new);
            ensure!(is_free, "cannot rename {from} to {to}: another key has that name");
        }
        let is_wanted = |name: &&String| {
            !self.skip.contains(*name) && self.only.as_ref().is_none_or(|only| only.is_match(name))
        };
        let names: Vec<_> = all.iter().filter(is_wanted).cloned().collect();
        ensure!(!names.is_empty(), "none of the source's {} entries is selected", all.len());
        Ok(names)
    }

    pub(super) fn new_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.rename.get(name).map_or(name, String::as_str)
    }
}

impl Report {
    pub(super) fn count(&mut self, name: &str, outcome: Result<Moved, KeyError>) {
        const DIFFERENT: &str = "kesbox has other key material under this name; to keep both, \
            delete the name in kesbox, migrate again and restore it. KES will not open what kesbox \
            encrypted under that name, so then take KES out of the clients' endpoints at once";
        const BEHIND: &str = "it was moved before and then deleted in kesbox, and has gained \
            versions since; restore it and migrate again, or move it with --rename OLD=NEW";
        match outcome {
            Ok(Moved::Added) => self.added += 1,
            Ok(Moved::Present) => self.already_there += 1,
            Ok(Moved::PresentButDeleted) => self.deleted_since.push(name.to_owned()),
            Ok(Moved::DeletedAndBehind) => self.refuse(name, BEHIND.into()),
            Ok(Moved::Different) => self.refuse(name, DIFFERENT.into()),
            Err(error) => self.refuse(name, error.to_string()),
        }
    }

    pub(super) fn refuse(&mut self, name: &str, reason: String) {
        self.not_moved.insert(name.to_owned(), reason);
    }
}
