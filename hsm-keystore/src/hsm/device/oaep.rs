//! RSA-OAEP, for tokens without AES-GCM.
//!
//! Anyone with the public key can make an OAEP ciphertext, and could plant a master key that they
//! know. So the token also signs each record with a P-256 key that signs nothing else, and whose
//! public half is read from the token, never from the store. The signature is checked first, which
//! also keeps chosen ciphertexts away from the token's padding check.

use aes_gcm::aead::{Aead, KeyInit, Payload};
use aes_gcm::{Aes256Gcm, Nonce};
use aws_lc_rs::rsa::{
    OAEP_SHA1_MGF1SHA1, OAEP_SHA256_MGF1SHA256, OaepPublicEncryptingKey, PublicKeyComponents,
};
use cryptoki::mechanism::rsa::{PkcsMgfType, PkcsOaepParams, PkcsOaepSource};
use cryptoki::mechanism::{Mechanism, MechanismType};
use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::objects::{self, KeyName};
use super::signing::SigningKey;
use crate::hsm::OaepHash;
use crate::hsm::error::Fault;
use crate::hsm::protocol::Bytes;
use crate::hsm::record::OaepBody;

pub struct OaepKey {
    pub handle: ObjectHandle,
    public: OaepPublicEncryptingKey,
    hash: OaepHash,
    authenticator: SigningKey,
}

impl OaepKey {
    pub fn generate(session: &Session, name: &KeyName) -> Result<(), Fault> {
        let common = name.for_new_key(session)?;
        let private = [&common[..], &objects::protected(name, true, false)].concat();
        let generate = |bits: u64| {
            let size =
                [Attribute::ModulusBits(bits.into()), Attribute::PublicExponent(vec![1, 0, 1])];
            let public = [&common[..], &size].concat();
            session.generate_key_pair(&Mechanism::RsaPkcsKeyPairGen, &public, &private)?;
            Ok(())
        };
        match generate(3072) {
            // Most TPMs stop at 2,048 bits. This was a refusal, so no key has been made.
            Err(Fault::Misconfigured(_)) => generate(2048),
            result => result,
        }
    }

    /// The name of the key that signs the records of the RSA key with this label.
    pub fn authenticator_name(label: &[u8]) -> KeyName {
        KeyName::labelled([label, b"-auth"].concat())
    }

    pub fn find(session: &Session, name: &KeyName, hash: OaepHash) -> Result<Self, Fault> {
        let handle = name.find(session, ObjectClass::PRIVATE_KEY)?;
        let read = |kind| objects::bytes(session, handle, kind);
        let (n, e) = (read(AttributeType::Modulus)?, read(AttributeType::PublicExponent)?);
        let public =
            PublicKeyComponents { n: without_leading_zeros(&n), e: without_leading_zeros(&e) }
                .try_into()
                .and_then(OaepPublicEncryptingKey::new)
                .map_err(|_| {
                    Fault::Misconfigured(format!(
                        "the key {name} is not RSA of 2,048 to 8,192 bits"
                    ))
                })?;
        let authenticator = Self::authenticator_name(&read(AttributeType::Label)?);
        let authenticator = SigningKey::find_proven(session, &authenticator)?;
        Ok(Self { handle, public, hash, authenticator })
    }

    pub fn seal(&self, session: &Session, plaintext: &[u8], aad: &[u8]) -> Result<OaepBody, Fault> {
        let key = Zeroizing::new(crate::crypto::random::<32>());
        let algorithm = match self.hash {
            OaepHash::Sha256 => &OAEP_SHA256_MGF1SHA256,
            OaepHash::Sha1 => &OAEP_SHA1_MGF1SHA1,
        };
        let mut encrypted_key = vec![0; self.public.ciphertext_size()];
        self.public.encrypt(algorithm, &*key, &mut encrypted_key, None).map_err(cipher_failed)?;
        // The key is used once, so a fixed nonce is safe.
        let ciphertext = (cipher(&*key)?)
            .encrypt(&Nonce::default(), Payload { msg: plaintext, aad })
            .map_err(cipher_failed)?;
        let mut body = OaepBody { hash: self.hash, encrypted_key, ciphertext, signature: vec![] };
        body.signature = self.authenticator.sign(session, &signed_digest(&body, aad))?.into();
        Ok(body)
    }

    pub fn open(&self, session: &Session, body: &OaepBody, aad: &[u8]) -> Result<Bytes, Fault> {
        if !self.authenticator.verifies(&signed_digest(body, aad), &body.signature) {
            return Err(Fault::Ambiguous("the token did not sign this record".into()));
        }
        let (hash, mask) = match body.hash {
            OaepHash::Sha256 => (MechanismType::SHA256, PkcsMgfType::MGF1_SHA256),
            OaepHash::Sha1 => (MechanismType::SHA1, PkcsMgfType::MGF1_SHA1),
        };
        let mechanism = PkcsOaepParams::new(hash, mask, PkcsOaepSource::empty()).into();
        let key = Bytes::new(session.decrypt(&mechanism, self.handle, &body.encrypted_key)?);
        (cipher(&key)?)
            .decrypt(&Nonce::default(), Payload { msg: &body.ciphertext, aad })
            .map(Bytes::new)
            .map_err(cipher_failed)
    }
}

fn signed_digest(body: &OaepBody, aad: &[u8]) -> [u8; 32] {
    let fields = ("kesbox oaep record", aad, body.hash, &body.encrypted_key, &body.ciphertext);
    Sha256::digest(postcard::to_stdvec(&fields).expect("bytes and enums always encode")).into()
}

fn cipher(key: &[u8]) -> Result<Aes256Gcm, Fault> {
    Aes256Gcm::new_from_slice(key).map_err(cipher_failed)
}

fn cipher_failed<E>(_: E) -> Fault {
    Fault::Ambiguous("the RSA key gave a wrong answer".into())
}

fn without_leading_zeros(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|&&byte| byte == 0).count()..]
}
