//! Finding, describing and inspecting the keys in a token.

use std::fmt;

use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;

use crate::hsm::KeyUri;
use crate::hsm::error::Fault;

/// Names a key, or both halves of a key pair. At least one part is present.
#[derive(Clone)]
pub struct KeyName {
    label: Option<Vec<u8>>,
    id: Option<Vec<u8>>,
    /// Whether the token may let the key out under another key, as for a backup.
    pub is_exportable: bool,
}

impl KeyName {
    pub fn labelled(label: impl Into<Vec<u8>>) -> Self {
        Self { label: Some(label.into()), id: None, is_exportable: false }
    }

    pub fn of(uri: &KeyUri) -> Self {
        Self {
            label: uri.label().map(Vec::from),
            id: uri.id().map(Vec::from),
            is_exportable: false,
        }
    }

    pub fn exportable_if(self, is_exportable: bool) -> Self {
        Self { is_exportable, ..self }
    }

    /// Whether a secret or private key has this name.
    pub fn is_taken(&self, session: &Session) -> Result<bool, Fault> {
        Ok(self.search(session, ObjectClass::SECRET_KEY)?.is_some()
            || self.search(session, ObjectClass::PRIVATE_KEY)?.is_some())
    }

    pub(super) fn find(
        &self,
        session: &Session,
        class: ObjectClass,
    ) -> Result<ObjectHandle, Fault> {
        self.search(session, class)?.ok_or_else(|| {
            let kind = match class {
                ObjectClass::SECRET_KEY => "secret",
                ObjectClass::PRIVATE_KEY => "private",
                _ => "public",
            };
            Fault::NoKey(format!(
                "the token has no {kind} key {self}; check the token, the key's name and its kind"
            ))
        })
    }

    /// Destroys every object of this name. Only for scratch keys.
    pub fn destroy(&self, session: &Session) -> Result<(), Fault> {
        let objects = session.find_objects(&self.template())?;
        Ok(objects.into_iter().try_for_each(|object| session.destroy_object(object))?)
    }

    /// The attributes that every new key of this name gets. Two keys of one label cannot be told
    /// apart later, so the label must be free.
    pub(super) fn for_new_key(&self, session: &Session) -> Result<Vec<Attribute>, Fault> {
        let Some(label) = self.label.clone() else {
            let problem = format!("the token has no key {self}, and a new one needs object=LABEL");
            return Err(Fault::Misconfigured(problem));
        };
        let by_label = Self::labelled(label.clone());
        if by_label.is_taken(session)? {
            let problem = format!("the token already has a key {by_label}; choose another label");
            return Err(Fault::Misconfigured(problem));
        }
        // NetHSM keeps one name for a key, and takes the ID for it.
        let id = self.id.clone().unwrap_or_else(|| label.clone());
        Ok(vec![Attribute::Token(true), Attribute::Label(label), Attribute::Id(id)])
    }

    fn search(&self, session: &Session, class: ObjectClass) -> Result<Option<ObjectHandle>, Fault> {
        let mut template = self.template();
        template.push(Attribute::Class(class));
        match session.find_objects(&template)?[..] {
            [] => Ok(None),
            [key] => Ok(Some(key)),
            ref keys => Err(Fault::Misconfigured(format!(
                "the token has {} keys {self}; give each a label of its own",
                keys.len()
            ))),
        }
    }

    fn template(&self) -> Vec<Attribute> {
        let label = self.label.clone().map(Attribute::Label);
        label.into_iter().chain(self.id.clone().map(Attribute::Id)).collect()
    }
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = self.label.iter().map(|label| format!("labelled \"{}\"", label.escape_ascii()));
        let id = self.id.iter().map(|id| format!("with ID {}", hex::encode(id)));
        f.write_str(&label.chain(id).collect::<Vec<_>>().join(" "))
    }
}

/// What the secret half of a new key may do. Everything is spelt out, as defaults are generous.
/// A public half is only ever read, and tpm2-pkcs11 refuses to be told its uses.
pub fn protected(name: &KeyName, decrypt: bool, sign: bool) -> [Attribute; 7] {
    [
        Attribute::Private(true),
        Attribute::Sensitive(true),
        Attribute::Extractable(name.is_exportable),
        Attribute::Decrypt(decrypt),
        Attribute::Sign(sign),
        Attribute::Unwrap(false),
        Attribute::Derive(false),
    ]
}

/// Refuses a key that could leave the token, unless it may and would leave wrapped.
pub fn ensure_protected(session: &Session, key: ObjectHandle, name: &KeyName) -> Result<(), Fault> {
    let found =
        session.get_attributes(key, &[AttributeType::Sensitive, AttributeType::Extractable])?;
    if let [Attribute::Sensitive(true), Attribute::Extractable(is_extractable)] = found[..]
        && (name.is_exportable || !is_extractable)
    {
        return Ok(());
    }
    Err(Fault::Misconfigured(format!(
        "the key {name} can leave the token; use one with CKA_SENSITIVE true and CKA_EXTRACTABLE \
         false. If the device backs up only extractable keys, set `exportable: true` in its section"
    )))
}

/// Reads an attribute whose value is a string of bytes.
pub fn bytes(session: &Session, key: ObjectHandle, kind: AttributeType) -> Result<Vec<u8>, Fault> {
    match session.get_attributes(key, &[kind])?.pop() {
        Some(
            Attribute::Label(bytes)
            | Attribute::Modulus(bytes)
            | Attribute::PublicExponent(bytes)
            | Attribute::EcParams(bytes)
            | Attribute::EcPoint(bytes),
        ) => Ok(bytes),
        _ => Err(Fault::Misconfigured(format!("the key has no {kind}; it is of another kind"))),
    }
}
