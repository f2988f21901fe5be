//! Identities, policies and signers to test with.

use std::collections::BTreeMap;

use ed25519_dalek::Signer as _;
use kesbox_policy::*;
use p256::ecdsa::signature::hazmat::PrehashSigner;
use p256::pkcs8::EncodePublicKey;
use serde_json::{Value, json};

pub const APP: Identity = Identity::from_bytes([0xaa; 32]);
pub const ROOT: Identity = Identity::from_bytes([0xbb; 32]);
pub const STRANGER: Identity = Identity::from_bytes([0xcc; 32]);

pub const PRIMARY: Key = Key::ed25519("policy-bundle-primary", 3);
pub const SECONDARY: Key = Key::p256("policy-bundle-secondary", 2);
pub const PROD: Expected = Expected::policy(Some("prod"));

pub type Policies = BTreeMap<String, PolicySource>;

pub fn source(allow: &[&str], deny: &[&str], identities: &[Identity]) -> PolicySource {
    let owned = |rules: &[&str]| rules.iter().map(|&rule| rule.to_owned()).collect();
    let identities = identities.iter().map(Identity::to_string).collect();
    PolicySource { allow: owned(allow), deny: owned(deny), identities, ..Default::default() }
}

pub fn app_policy(allow: &[&str], deny: &[&str]) -> Policies {
    Policies::from([("app".to_owned(), source(allow, deny, &[APP]))])
}

/// Rules in which `APP` has the policy `app`, and `ROOT` is root.
pub fn rules(allow: &[&str], deny: &[&str]) -> Rules {
    Rules::new(Some(ROOT), app_policy(allow, deny)).unwrap()
}

pub fn decision(rules: &Rules, identity: Identity, path: &str) -> Result<String, String> {
    let verdict = rules.check(&identity, &Request::parse(path).expect(path));
    verdict.map(|permit| permit.rule().to_owned()).map_err(|refusal| refusal.rule().to_owned())
}

pub fn allows(rules: &Rules, path: &str) -> bool {
    decision(rules, APP, path).is_ok()
}

/// A path of the operation, with `name` if it takes one.
pub fn path_of(operation: Operation, name: &str) -> String {
    format!("{}{}", operation.path(), if operation.takes_argument() { name } else { "" })
}

pub fn manifest(version: u64) -> Manifest {
    Manifest::new(
        "prod",
        version,
        "2027-01-02T03:04:05Z".parse().unwrap(),
        "Ann",
        "SEC-1",
        Some(ROOT),
    )
}

pub fn candidate(manifest: &Manifest) -> Candidate {
    Candidate::build(manifest, app_policy(&["/v1/key/generate/*"], &["/v1/key/*/secret"])).unwrap()
}

pub fn signed(candidate: Candidate) -> UnverifiedBundle {
    SECONDARY.sign(Role::Secondary, &PRIMARY.sign(Role::Primary, &candidate.into()))
}

/// A trust file in the published layout: two versions of each signer.
pub fn trust_json() -> Value {
    let signer = |key: Key| {
        let versions = [key.at(key.version - 1), key];
        let versions = versions.map(|key| (format!("v{}", key.version), key.public()));
        json!({"name": key.name, "key_versions": BTreeMap::from(versions)})
    };
    json!({
        "trusted_signers": [signer(PRIMARY), signer(SECONDARY)],
        "require_both": true,
        "min_key_versions": {"primary": 2, "secondary": 1},
    })
}

pub fn trust_with(edit: impl FnOnce(&mut Value)) -> Result<Trust, TrustError> {
    let mut file = trust_json();
    edit(&mut file);
    Trust::parse(&file.to_string())
}

pub fn trust() -> Trust {
    trust_with(|_| {}).unwrap()
}

/// A signing key derived from its name and version.
#[derive(Clone, Copy)]
pub struct Key {
    pub name: &'static str,
    pub version: u32,
    is_p256: bool,
}

impl Key {
    pub const fn ed25519(name: &'static str, version: u32) -> Self {
        Self { name, version, is_p256: false }
    }

    pub const fn p256(name: &'static str, version: u32) -> Self {
        Self { name, version, is_p256: true }
    }

    pub fn at(self, version: u32) -> Self {
        Self { version, ..self }
    }

    pub fn public(self) -> PublicKey {
        let der = match self.is_p256 {
            true => self.as_p256().verifying_key().to_public_key_der(),
            false => self.as_ed25519().verifying_key().to_public_key_der(),
        };
        PublicKey::from_spki(der.unwrap().as_bytes()).unwrap()
    }

    pub fn signature(self, digest: &Digest) -> Signature {
        let signature = if self.is_p256 {
            let made: p256::ecdsa::Signature =
                self.as_p256().sign_prehash(digest.as_bytes()).unwrap();
            made.to_bytes().into()
        } else {
            self.as_ed25519().sign(digest.as_bytes()).to_bytes()
        };
        Signature { signer: self.name.into(), key_version: KeyVersion(self.version), signature }
    }

    pub fn sign(self, role: Role, bundle: &UnverifiedBundle) -> UnverifiedBundle {
        bundle.with_signature(role, self.signature(bundle.digest()))
    }

    fn seed(self) -> Digest {
        Digest::of(format!("{} {}", self.name, self.version).as_bytes())
    }

    fn as_ed25519(self) -> ed25519_dalek::SigningKey {
        self.seed().as_bytes().into()
    }

    fn as_p256(self) -> p256::ecdsa::SigningKey {
        p256::ecdsa::SigningKey::from_slice(self.seed().as_bytes()).unwrap()
    }
}
