//! What a change to a record means for its versions' copies under other wrapping keys.

use super::format::{Id, Record, StoredVersion, path};
use super::view::View;
use crate::hsm::Wrapped;
use crate::store::MOST_WRITES;

/// This many fit beside the largest record in one etcd request.
const FEW: usize = 16;
/// The writes of one transaction, apart from the header and the journal entry.
pub const ROOM: usize = MOST_WRITES - 2;

/// One version under one wrapping key, on its way to the store.
#[derive(Clone)]
pub struct Spare {
    pub name: String,
    pub version: Id,
    pub wrapping: Id,
    pub wrapped: Wrapped,
}

/// What a write's records mean for their copies.
#[derive(Clone, Default)]
pub struct SpareChanges {
    pub added: Vec<Spare>,
    pub removed: Vec<String>,
}

impl Spare {
    pub fn entry(&self, view: &View) -> (String, Option<Vec<u8>>) {
        let path = path::copy(self.wrapping, self.version);
        let stored = view.auth.encode(&path, &self.wrapped);
        (path, Some(stored))
    }
}

impl SpareChanges {
    /// Whether they can all go into the transaction that writes so many other entries.
    pub fn fit_beside(entries: usize, all: &[&Self]) -> bool {
        let added: usize = all.iter().map(|one| one.added.len()).sum();
        let removed: usize = all.iter().map(|one| one.removed.len()).sum();
        added <= FEW && entries + added + removed <= ROOM
    }

    /// How many versions can leave one record in the transaction that removes their copies.
    pub fn most_removed(view: &View) -> usize {
        (ROOM - path::shelves("").len()) / view.header.wrappings().count()
    }

    pub fn absorb(&mut self, other: &Self) {
        self.added.extend_from_slice(&other.added);
        self.removed.extend_from_slice(&other.removed);
    }

    /// Notes what follows when `new` takes the place of `old`.
    pub fn note(&mut self, view: &View, name: &str, old: Option<&Record>, new: &Record) {
        let mut add = |version, wrapping, wrapped: &Wrapped| {
            self.added.push(Spare {
                name: name.into(),
                version,
                wrapping,
                wrapped: wrapped.clone(),
            });
        };
        for StoredVersion { info, secret } in &new.versions {
            secret.new_copies.iter().for_each(|(under, wrapped)| add(info.id, *under, wrapped));
        }
        let in_force = view.header.ids_in_force();
        for StoredVersion { info, secret } in old.iter().flat_map(|old| &old.versions) {
            let Some(now) = new.versions.iter().find(|now| now.info.id == info.id) else {
                let paths = view.header.wrappings().map(|under| path::copy(under.id, info.id));
                self.removed.extend(paths);
                continue;
            };
            // Wrapped afresh while the HSM of the record was away, it must not lose that HSM.
            let is_renewed = now.secret.wrapping == secret.wrapping
                || now.secret.new_copies.iter().any(|(under, _)| *under == secret.wrapping);
            if !is_renewed && in_force.contains(&secret.wrapping) {
                add(info.id, secret.wrapping, &secret.wrapped);
            }
        }
    }
}
