//! What the log says about a change to keys, or to who may use them.

use crate::format::random;
use kesbox_policy::{Digest, Identity};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Init,
    Join,
    KeyCreate,
    KeyImport,
    KeyRotate,
    KeyRetire,
    KeyDelete,
    KeyRestore,
    KeyPurge,
    Migrate,
    MigrateBegin,
    MigrateFinish,
    Rewrap,
    HsmAdd,
    HsmRemove,
    Recover,
    Custodians,
    Backup,
    StoreRestore,
    StoreAccept,
    StoreMend,
    StoreUpgrade,
    Trust,
    Block,
    Unblock,
    Bundle,
    Configuration,
    // An appliance's.
    Settings,
    Update,
    UpdateConfirm,
    UpdateRollback,
    Order,
    Download,
}

/// A change that is about to be made. It must hold no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Change {
    pub(crate) subject: Subject,
    pub(super) details: Map<String, Value>,
}

/// The part of a change that its outcome repeats, so that one filter finds both.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Subject {
    pub id: String,
    /// Not an [`Action`], since after a rollback the log may hold those of a newer release.
    action: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    identity: Option<Identity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client_key: Option<Identity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy_bundle_sha256: Option<Digest>,
}

impl Change {
    pub fn new(action: Action) -> Self {
        let id = hex::encode(random::<8>());
        let action = json!(action);
        let subject = Subject {
            id,
            action,
            identity: None,
            client_key: None,
            key: None,
            policy_bundle_sha256: None,
        };
        Self { subject, details: Map::new() }
    }

    /// Names the client that asked for the change.
    pub fn by(mut self, identity: Identity) -> Self {
        self.subject.identity = Some(identity);
        self
    }

    /// Also names the client's own key, if the identity is one that several keys share.
    pub fn by_holder(mut self, identity: Identity, key: Identity) -> Self {
        self.subject.client_key = (key != identity).then_some(key);
        self.by(identity)
    }

    /// Names the key that it changes.
    pub fn key(mut self, name: &str) -> Self {
        self.subject.key = Some(name.to_owned());
        self
    }

    /// Adds a field to the record's `details`.
    pub fn with(mut self, field: &str, value: impl Serialize) -> Self {
        // A path that is not UTF-8 has no JSON form, which is no reason to lose the record.
        let value = serde_json::to_value(value).unwrap_or_else(|error| error.to_string().into());
        self.details.insert(field.to_owned(), value);
        self
    }
}
