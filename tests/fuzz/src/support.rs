//! What several targets need: files, signers, and the check that text is safe to print.

use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;

use ed25519_dalek::pkcs8::EncodePublicKey;
use ed25519_dalek::{Signer as _, SigningKey};
use flate2::Compression;
use flate2::write::GzEncoder;
use kesbox_policy::{
    Digest, KeyVersion, PublicKey, Role, Signature, Signer, Trust, TrustFile, UnverifiedBundle,
};
use tempfile::TempDir;

/// Trusts the two keys of [`signed`].
pub static TRUST: LazyLock<Trust> = LazyLock::new(|| {
    let signer = |role: Role| {
        let der = key(role).verifying_key().to_public_key_der().unwrap();
        let key_versions = [(KeyVersion(1), PublicKey::from_spki(der.as_bytes()).unwrap())].into();
        Signer { name: role.to_string(), holder: None, key_versions }
    };
    let trusted_signers = Role::BOTH.map(signer).into();
    Trust::new(TrustFile { trusted_signers, ..TrustFile::default() }).unwrap()
});

pub fn signed(bundle: &UnverifiedBundle) -> UnverifiedBundle {
    let sign = |bundle: UnverifiedBundle, role| {
        bundle.with_signature(role, signature(role, bundle.digest()))
    };
    Role::BOTH.into_iter().fold(bundle.clone(), sign)
}

pub fn signature(role: Role, digest: &Digest) -> Signature {
    let signature = key(role).sign(digest.as_bytes()).to_bytes();
    Signature { signer: role.to_string(), key_version: KeyVersion(1), signature }
}

fn key(role: Role) -> &'static SigningKey {
    static KEYS: LazyLock<[SigningKey; 2]> = LazyLock::new(|| [[1; 32].into(), [2; 32].into()]);
    &KEYS[role as usize]
}

/// Reads an input as named parts, each after a line `== NAME`.
pub fn parts(input: &[u8]) -> Vec<(String, Vec<u8>)> {
    let mut parts = Vec::<(String, Vec<u8>)>::new();
    for line in input.split_inclusive(|&byte| byte == b'\n') {
        match (line.strip_prefix(b"== "), parts.last_mut()) {
            (Some(name), _) => {
                parts.push((String::from_utf8_lossy(name.trim_ascii_end()).into(), Vec::new()));
            }
            (None, Some((_, content))) => content.extend_from_slice(line),
            (None, None) => {}
        }
    }
    parts
}

pub fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// Gives the value, or checks that the error can neither steer a terminal nor forge a line.
#[track_caller]
pub fn accepted<T>(outcome: Result<T, impl Display>) -> Option<T> {
    outcome.inspect_err(|error| assert_inert(&format!("{error:#}"))).ok()
}

#[track_caller]
pub fn assert_inert(line: &str) {
    assert!(!line.contains(|c: char| c.is_control() || c == '\u{202e}'), "{line:?}");
}

/// A folder for the parsers that take a path.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }
}
