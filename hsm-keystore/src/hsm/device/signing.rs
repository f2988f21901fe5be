//! Ed25519 and P-256 key pairs in a token.

use aws_lc_rs::digest::{Digest, SHA256};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, ED25519, ParsedPublicKey};
use cryptoki::mechanism::Mechanism;
use cryptoki::mechanism::eddsa::{EddsaParams, EddsaSignatureScheme};
use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;

use super::objects::{self, KeyName};
use crate::hsm::error::Fault;

/// One for the token, so that auditors keep their public key when the wrapping key changes.
pub const CHECKPOINT_LABEL: &str = "kesbox-audit";

const P256_OID: &[u8] = b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
const ED25519_OID: &[u8] = b"\x06\x03\x2b\x65\x70";
/// The spelling that PKCS#11 3.0 gives, and the only one that YubiHSM takes.
const ED25519_NAME: &[u8] = b"\x13\x0cedwards25519";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Ed25519,
    P256,
}

pub struct SigningKey {
    name: KeyName,
    private: ObjectHandle,
    algorithm: Algorithm,
    public: ParsedPublicKey,
}

impl SigningKey {
    /// Gives the key of this name, which is created if the token has none.
    pub fn create_or_adopt(
        session: &Session,
        name: &KeyName,
        algorithm: Algorithm,
    ) -> Result<Self, Fault> {
        if !name.is_taken(session)? {
            generate(session, name, algorithm)?;
        }
        let key = Self::find_proven(session, name)?;
        objects::ensure_protected(session, key.private, name)?;
        if key.algorithm != algorithm {
            return Err(Fault::Misconfigured(format!("the key {name} is not {algorithm:?}")));
        }
        Ok(key)
    }

    pub fn find(session: &Session, name: &KeyName) -> Result<Self, Fault> {
        let private = name.find(session, ObjectClass::PRIVATE_KEY)?;
        let public = name.find(session, ObjectClass::PUBLIC_KEY)?;
        let curve = objects::bytes(session, public, AttributeType::EcParams)?;
        let point = objects::bytes(session, public, AttributeType::EcPoint)?;
        let (algorithm, public) = parse_public_key(&curve, &point).ok_or_else(|| {
            Fault::Misconfigured(format!("the key {name} is neither Ed25519 nor P-256"))
        })?;
        Ok(Self { name: name.clone(), private, algorithm, public })
    }

    /// Finds a key and proves that its halves belong together. Anyone who can reach a token may
    /// replace a public object, even without the PIN.
    pub fn find_proven(session: &Session, name: &KeyName) -> Result<Self, Fault> {
        let key = Self::find(session, name)?;
        key.sign(session, &crate::crypto::random())?;
        Ok(key)
    }

    pub fn labels(session: &Session) -> Result<Vec<String>, Fault> {
        let mut labels = Vec::new();
        for key in session.find_objects(&[Attribute::Class(ObjectClass::PRIVATE_KEY)])? {
            let label = objects::bytes(session, key, AttributeType::Label)?;
            labels.push(String::from_utf8_lossy(&label).into_owned());
        }
        labels.sort();
        Ok(labels)
    }

    /// The DER SubjectPublicKeyInfo.
    pub fn public_key(&self) -> Vec<u8> {
        self.public.as_der().expect("a parsed key encodes").as_ref().to_vec()
    }

    pub fn sign(&self, session: &Session, digest: &[u8; 32]) -> Result<[u8; 64], Fault> {
        let mechanism = match self.algorithm {
            Algorithm::Ed25519 => Mechanism::Eddsa(EddsaParams::new(EddsaSignatureScheme::Pure)),
            Algorithm::P256 => Mechanism::Ecdsa,
        };
        let signature = session.sign(&mechanism, self.private, digest)?;
        self.canonical(&signature).filter(|signature| self.verifies(digest, signature)).ok_or_else(
            || Fault::Ambiguous(format!("the key {} made an invalid signature", self.name)),
        )
    }

    /// Accepts only the form that [`Self::sign`] gives, so that no second spelling verifies.
    pub fn verifies(&self, digest: &[u8; 32], signature: &[u8]) -> bool {
        let verified = match self.algorithm {
            Algorithm::Ed25519 => self.public.verify_sig(digest, signature),
            Algorithm::P256 => Digest::import_less_safe(digest, &SHA256)
                .and_then(|digest| self.public.verify_digest_sig(&digest, signature)),
        };
        verified.is_ok() && self.canonical(signature).is_some_and(|form| form == signature)
    }

    pub fn disable(&self, session: &Session) -> Result<(), Fault> {
        // YubiHSM, NetHSM and Google refuse this. Only the attempt to sign shows how it went.
        let _ = session.update_attributes(self.private, &[Attribute::Sign(false)]);
        match self.sign(session, &crate::crypto::random()) {
            Err(Fault::Misconfigured(_)) => Ok(()),
            Err(fault) => Err(fault),
            Ok(_) => Err(Fault::Misconfigured(format!(
                "the key {} still signs; destroy it with the vendor's tool",
                self.name
            ))),
        }
    }

    fn canonical(&self, signature: &[u8]) -> Option<[u8; 64]> {
        match self.algorithm {
            Algorithm::Ed25519 => signature.try_into().ok(),
            Algorithm::P256 => {
                let signature = p256::ecdsa::Signature::from_slice(signature).ok()?;
                Some(signature.normalize_s().to_bytes().into())
            }
        }
    }
}

fn generate(session: &Session, name: &KeyName, algorithm: Algorithm) -> Result<(), Fault> {
    let common = name.for_new_key(session)?;
    let private = [&common[..], &objects::protected(name, false, true)].concat();
    let generate = |mechanism, curve: &[u8]| {
        let public = [&common[..], &[Attribute::EcParams(curve.into())]].concat();
        session.generate_key_pair(&mechanism, &public, &private)?;
        Ok(())
    };
    match algorithm {
        Algorithm::P256 => generate(Mechanism::EccKeyPairGen, P256_OID),
        Algorithm::Ed25519 => match generate(Mechanism::EccEdwardsKeyPairGen, ED25519_NAME) {
            // NSS and NetHSM know only the OID. This was a refusal, so no key has been made.
            Err(Fault::Misconfigured(_)) => generate(Mechanism::EccEdwardsKeyPairGen, ED25519_OID),
            result => result,
        },
    }
}

/// Tokens give the point bare or in an OCTET STRING. Only the length tells which, as a bare point
/// can begin with the same bytes.
fn parse_public_key(curve: &[u8], point: &[u8]) -> Option<(Algorithm, ParsedPublicKey)> {
    let bare = |len: u8| match point {
        _ if point.len() == usize::from(len) => Some(point),
        _ => point.strip_prefix(&[4, len]),
    };
    match curve {
        P256_OID => {
            Some((Algorithm::P256, ParsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, bare(65)?).ok()?))
        }
        ED25519_OID | ED25519_NAME => {
            Some((Algorithm::Ed25519, ParsedPublicKey::new(&ED25519, bare(32)?).ok()?))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_point_that_looks_wrapped_is_read_by_its_length() {
        let mut bare = [7; 32];
        bare[..2].copy_from_slice(&[4, 32]);
        let wrapped = [&[4, 32], &bare[..]].concat();
        for (curve, point) in [(ED25519_OID, &bare[..]), (ED25519_NAME, &wrapped)] {
            let (algorithm, key) = parse_public_key(curve, point).unwrap();
            assert_eq!(algorithm, Algorithm::Ed25519);
            assert!(key.as_der().unwrap().as_ref().ends_with(&bare));
        }
        assert!(parse_public_key(P256_OID, &bare).is_none());
    }
}
