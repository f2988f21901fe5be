//! Bundles, and the keys that sign them.

use std::collections::BTreeMap;

use ed25519_dalek::pkcs8::EncodePublicKey;
use ed25519_dalek::{Signer, SigningKey};
use jiff::Timestamp;
use kesbox_policy::*;
use serde_json::json;

use super::ADMIN;

const NAMES: [&str; 2] = ["policy-bundle-primary", "policy-bundle-secondary"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signed {
    ByBoth,
    /// With a new key of the primary's, which the last node's trust file lacks.
    WithNewKey,
    ByOne,
}

#[derive(Clone, Debug)]
pub struct Release {
    pub manifest: Manifest,
    /// They may use, create and delete every key.
    pub apps: Vec<Identity>,
    pub rate: Rates,
    pub signed: Signed,
}

impl Release {
    pub fn new(version: u64, apps: &[Identity]) -> Self {
        let manifest =
            Manifest::new("prod", version, Timestamp::now(), "ann", "SEC-1", Some(ADMIN));
        Self { manifest, apps: apps.into(), rate: Rates::default(), signed: Signed::ByBoth }
    }

    pub fn bundle(&self) -> UnverifiedBundle {
        let policy = PolicySource {
            allow: vec!["/v1/key/*".into()],
            identities: self.apps.iter().map(Identity::to_string).collect(),
            rate: self.rate,
            ..PolicySource::default()
        };
        let candidate = Candidate::build(&self.manifest, BTreeMap::from([("app".into(), policy)]));
        let sign = |bundle: UnverifiedBundle, role, name: &str, version| {
            let signature = key(name, version).sign(bundle.digest().as_bytes()).to_bytes();
            let key_version = KeyVersion(version);
            bundle.with_signature(role, Signature { signer: name.into(), key_version, signature })
        };
        let version = if self.signed == Signed::WithNewKey { 2 } else { 1 };
        let bundle = sign(candidate.unwrap().into(), Role::Primary, NAMES[0], version);
        let second = if self.signed == Signed::ByOne { NAMES[0] } else { NAMES[1] };
        sign(bundle, Role::Secondary, second, 1)
    }
}

pub fn trust_file(has_new_key: bool) -> String {
    let signer = |name: &str, versions: u32| {
        let public = |version| {
            let der = key(name, version).verifying_key().to_public_key_der().unwrap();
            (format!("v{version}"), PublicKey::from_spki(der.as_bytes()).unwrap())
        };
        json!({"name": name, "key_versions": BTreeMap::from_iter((1..=versions).map(public))})
    };
    let signers = [signer(NAMES[0], 1 + u32::from(has_new_key)), signer(NAMES[1], 1)];
    let least = json!({"primary": 1, "secondary": 1});
    json!({"trusted_signers": signers, "require_both": true, "min_key_versions": least}).to_string()
}

fn key(name: &str, version: u32) -> SigningKey {
    Digest::of(format!("{name} {version}").as_bytes()).as_bytes().into()
}
