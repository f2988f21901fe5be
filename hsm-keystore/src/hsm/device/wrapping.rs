//! The wrapping key, of either kind, and the checks that every record gets.

use cryptoki::object::{AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::gcm::GcmKey;
use super::oaep::OaepKey;
use super::objects::{self, KeyName};
use super::signing::Algorithm;
use super::signing::SigningKey;
use crate::hsm::error::Fault;
use crate::hsm::protocol::Bytes;
use crate::hsm::record::{Binding, Body, Record};
use crate::hsm::{Mechanism, Wrapped};

const CHECKSUM_LEN: usize = 16;
const MAX_LABEL_LEN: usize = 256;

pub struct WrappingKey {
    label: Vec<u8>,
    kind: Kind,
}

enum Kind {
    Gcm(GcmKey),
    Oaep(Box<OaepKey>),
}

impl WrappingKey {
    /// Creates whatever is missing, and says whether that included the key itself.
    pub fn create_or_adopt(
        session: &Session,
        name: &KeyName,
        mechanism: Mechanism,
    ) -> Result<bool, Fault> {
        let is_new = !name.is_taken(session)?;
        match mechanism {
            Mechanism::AesGcm(_) if is_new => GcmKey::generate(session, name)?,
            Mechanism::AesGcm(_) => {}
            Mechanism::RsaOaep(_) => {
                if is_new {
                    OaepKey::generate(session, name)?;
                }
                let key = name.find(session, ObjectClass::PRIVATE_KEY)?;
                let label = objects::bytes(session, key, AttributeType::Label)?;
                let authenticator =
                    OaepKey::authenticator_name(&label).exportable_if(name.is_exportable);
                SigningKey::create_or_adopt(session, &authenticator, Algorithm::P256)?;
            }
        }
        Self::find(session, name, mechanism)?.ensure_safe(session, name)?;
        Ok(is_new)
    }

    /// Destroys a scratch key and what was made with it.
    pub fn destroy(session: &Session, label: &str) -> Result<(), Fault> {
        KeyName::labelled(label).destroy(session)?;
        OaepKey::authenticator_name(label.as_bytes()).destroy(session)
    }

    pub fn find(session: &Session, name: &KeyName, mechanism: Mechanism) -> Result<Self, Fault> {
        let kind = match mechanism {
            Mechanism::AesGcm(source) => Kind::Gcm(GcmKey::find(session, name, source)?),
            Mechanism::RsaOaep(hash) => Kind::Oaep(OaepKey::find(session, name, hash)?.into()),
        };
        let mut label = objects::bytes(session, kind.handle(), AttributeType::Label)?;
        label.truncate(MAX_LABEL_LEN);
        Ok(Self { label, kind })
    }

    /// Refuses a key that is short or can leave the token.
    pub fn ensure_safe(&self, session: &Session, name: &KeyName) -> Result<(), Fault> {
        if let Kind::Gcm(key) = &self.kind {
            key.ensure_strong(session, name)?;
        }
        objects::ensure_protected(session, self.kind.handle(), name)
    }

    /// Gives a record only after it has been opened again from its stored form.
    pub fn wrap(&self, session: &Session, secret: &[u8], to: Binding) -> Result<Wrapped, Fault> {
        let aad = to.associated_data(&self.label);
        let plaintext = Bytes::new([secret, &checksum(secret, &aad)].concat());
        let body = match &self.kind {
            Kind::Gcm(key) => Body::AesGcm(key.seal(session, &plaintext, &aad)?),
            Kind::Oaep(key) => Body::RsaOaep(key.seal(session, &plaintext, &aad)?),
        };
        let wrapped = Record { key_label: self.label.clone(), body }.encode();
        if bool::from(self.unwrap(session, &wrapped, to)?.ct_eq(secret)) {
            Ok(wrapped)
        } else {
            Err(wrong_answer())
        }
    }

    pub fn unwrap(
        &self,
        session: &Session,
        wrapped: &Wrapped,
        to: Binding,
    ) -> Result<Bytes, Fault> {
        let foreign = || Fault::Ambiguous("the record is not for this kind of key".into());
        let record = Record::decode(wrapped).ok_or_else(foreign)?;
        let aad = to.associated_data(&record.key_label);
        let mut plaintext = match (&self.kind, record.body) {
            (Kind::Gcm(key), Body::AesGcm(body)) => key.open(session, body, &aad)?,
            (Kind::Oaep(key), Body::RsaOaep(body)) => key.open(session, &body, &aad)?,
            _ => return Err(foreign()),
        };
        let (secret, sum) =
            plaintext.split_last_chunk::<CHECKSUM_LEN>().ok_or_else(wrong_answer)?;
        if !bool::from(sum.ct_eq(&checksum(secret, &aad))) {
            return Err(wrong_answer());
        }
        let len = secret.len();
        plaintext.truncate(len);
        Ok(plaintext)
    }
}

impl Kind {
    fn handle(&self) -> ObjectHandle {
        match self {
            Self::Gcm(key) => key.handle,
            Self::Oaep(key) => key.handle,
        }
    }
}

/// Travels inside the ciphertext. The token checks the tag, but only this shows that its answer
/// reached us intact; data encrypted under a garbled master key would be lost.
fn checksum(secret: &[u8], aad: &[u8; 32]) -> [u8; CHECKSUM_LEN] {
    let hash = Sha256::new_with_prefix(aad).chain_update(secret).finalize();
    *hash.first_chunk().expect("SHA-256 is longer")
}

fn wrong_answer() -> Fault {
    Fault::Ambiguous("it gave a wrong answer".into())
}
