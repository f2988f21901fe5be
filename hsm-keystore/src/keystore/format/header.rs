//! The header: which store this is, what protects its secrets, and which documents it has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Blob, Digest, Edit, Id, path};
use crate::hsm::{Canary, Wrapped};
use crate::recovery::RecoveryInfo;

/// The first wrapping key and the standbys together.
pub const MOST_HSMS: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub store: Id,
    /// Rises with every change, so that a header which was changed and changed back still differs.
    pub revision: u64,
    /// With `standbys`, the wrapping keys in force. They differ only in where they are stored.
    pub wrapping: Wrapping,
    /// Only format 2 has these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<Wrapping>,
    /// One that is on its way out: it still opens versions, and gets no new ones.
    pub previous: Option<Wrapping>,
    pub recovery: Option<Recovery>,
    /// The latest replacement of the recovery key, so that undoing it counts as a loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custodians: Option<Edit>,
    pub documents: BTreeMap<String, StoredDocument>,
    /// Absent in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<Epoch>,
    /// In a store that was rebuilt from a copy, until a signed bundle has named this ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumes: Option<Id>,
    /// While there is one, no node adds a version that it has not put into that copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub continuous_copy: Option<Id>,
}

/// The time of one store key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Epoch {
    pub number: u32,
    /// Encrypted under this one. The journal and older backups still need them.
    pub earlier_keys: Blob,
    /// Below `number` until every record has been given a tag under this key.
    pub oldest_accepted: u32,
}

/// A wrapping key, known by what it opens. Its label and its token are the configuration's affair.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wrapping {
    pub id: Id,
    pub canary: Canary,
    pub store_key: Wrapped,
    /// A standby's. That of the first is in [`Recovery`], where the first release looks for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealing_secret: Option<Wrapped>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Recovery {
    pub info: RecoveryInfo,
    /// Under the first wrapping key.
    pub sealing_secret: Wrapped,
    pub sealed_store_key: Blob,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredDocument {
    pub edit: Edit,
    pub parts: usize,
    pub digest: Digest,
}

impl Header {
    pub const SEALING_SECRET: &str = "sealing secret";

    /// A copy to edit and write in this one's place.
    pub fn successor(&self) -> Self {
        Self { revision: self.revision + 1, ..self.clone() }
    }

    pub fn epoch(&self) -> u32 {
        self.epoch.as_ref().map_or(0, |epoch| epoch.number)
    }

    /// Whether records under an earlier store key still count.
    pub fn accepts_earlier_key(&self) -> bool {
        self.epoch.as_ref().is_some_and(|epoch| epoch.oldest_accepted < epoch.number)
    }

    pub fn wrappings(&self) -> impl Iterator<Item = &Wrapping> {
        std::iter::once(&self.wrapping).chain(&self.standbys).chain(&self.previous)
    }

    pub fn wrapping_ids(&self) -> Vec<Id> {
        self.wrappings().map(|wrapping| wrapping.id).collect()
    }

    pub fn knows(&self, id: Id) -> bool {
        self.wrappings().any(|wrapping| wrapping.id == id)
    }

    /// The wrapping keys that every version is to be under.
    pub fn ids_in_force(&self) -> Vec<Id> {
        std::iter::once(&self.wrapping).chain(&self.standbys).map(|it| it.id).collect()
    }

    /// Those keys, each with its sealing secret if the store has a recovery key.
    pub fn in_force(&self) -> Vec<Wrapping> {
        let sealing_secret = self.recovery.as_ref().map(|it| it.sealing_secret.clone());
        let first = Wrapping { sealing_secret, ..self.wrapping.clone() };
        std::iter::once(first).chain(self.standbys.clone()).collect()
    }

    /// Takes one key or more, in the form that [`Header::in_force`] gives.
    pub fn put_in_force(&mut self, mut wrappings: Vec<Wrapping>) {
        self.wrapping = wrappings.remove(0);
        self.standbys = wrappings;
        if let Some((recovery, own)) =
            self.recovery.as_mut().zip(self.wrapping.sealing_secret.take())
        {
            recovery.sealing_secret = own;
        }
    }

    /// Whether a backup under one of the two headers opens with all that opens one under the other.
    pub fn has_keys_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|it| it.recovery.as_ref().map(|key| &key.info));
        own == others && self.wrapping_ids() == other.wrapping_ids()
    }
}

impl StoredDocument {
    pub fn paths(&self) -> impl Iterator<Item = String> {
        (0..self.parts).map(|index| path::part(self.edit.id, index))
    }

    /// Joins the values at [`StoredDocument::paths`], unless one is missing or altered.
    pub fn assemble(&self, parts: impl IntoIterator<Item = Option<Vec<u8>>>) -> Option<Vec<u8>> {
        let value = parts.into_iter().collect::<Option<Vec<_>>>()?.concat();
        (Digest::of(&value) == self.digest).then_some(value)
    }
}
