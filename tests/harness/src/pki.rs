//! A certificate authority, and the certificates that tests present.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::KeyUsagePurpose::{DigitalSignature, KeyCertSign};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PublicKeyData,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::b64;

/// A fresh CA. The files of everything it makes last as long as it does.
pub struct Pki {
    folder: TempDir,
    ca: CertifiedIssuer<'static, KeyPair>,
    made: AtomicU32,
    serves_itself: bool,
}

/// A private key and its certificate, in PEM files.
#[derive(Clone)]
pub struct Credentials {
    /// The hex SHA-256 of the public key, worked out without the code under test.
    pub identity: String,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl Pki {
    pub fn create() -> Self {
        Self::with_names(&[])
    }

    /// A CA whose servers present its own certificate, as with one from `openssl req -x509`.
    pub fn self_serving() -> Self {
        Self::with_names(&["127.0.0.1".into()])
    }

    fn with_names(names: &[String]) -> Self {
        let key = KeyPair::generate().unwrap();
        let mut params = named(&format!("Test CA {}", &identity_of(&key)[..8]));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        // Python demands this from 3.13 on, and that a server's certificate names its issuer's key.
        params.key_usages = vec![KeyCertSign, DigitalSignature];
        params.subject_alt_names = CertificateParams::new(names).unwrap().subject_alt_names;
        let ca = CertifiedIssuer::self_signed(params, key).unwrap();
        let pki = Self {
            folder: TempDir::new().unwrap(),
            ca,
            made: AtomicU32::new(0),
            serves_itself: !names.is_empty(),
        };
        fs::write(pki.ca_file(), pki.ca.pem()).unwrap();
        pki
    }

    pub fn ca_file(&self) -> PathBuf {
        self.folder.path().join("ca.crt")
    }

    /// A P-256 certificate for `127.0.0.1` and `localhost`. etcd also presents it as a client.
    pub fn server(&self) -> Credentials {
        if self.serves_itself {
            return self.save(self.ca.key(), &self.ca.pem());
        }
        self.issue(KeyPair::generate().unwrap(), |params| {
            let names = CertificateParams::new(["127.0.0.1".into(), "localhost".into()]).unwrap();
            params.subject_alt_names = names.subject_alt_names;
            params.extended_key_usages.push(ServerAuth);
            params.use_authority_key_identifier_extension = true;
        })
    }

    /// An Ed25519 client certificate with a new identity.
    pub fn client(&self) -> Credentials {
        self.issue(Self::ed25519_key(), |_| {})
    }

    /// A client certificate from this CA, after `adjust` has changed what it likes.
    pub fn issue(&self, key: KeyPair, adjust: impl FnOnce(&mut CertificateParams)) -> Credentials {
        self.save(&key, &client_params(adjust).signed_by(&key, &self.ca).unwrap().pem())
    }

    /// Like [`Pki::issue`], but signed with its own key.
    pub fn self_signed(
        &self,
        key: KeyPair,
        adjust: impl FnOnce(&mut CertificateParams),
    ) -> Credentials {
        self.save(&key, &client_params(adjust).self_signed(&key).unwrap().pem())
    }

    /// Writes a key and any PEM certificates to files.
    pub fn save(&self, key: &KeyPair, certificates: &str) -> Credentials {
        let stem = self.folder.path().join(self.made.fetch_add(1, Ordering::Relaxed).to_string());
        let (cert_file, key_file) = (stem.with_extension("crt"), stem.with_extension("key"));
        fs::write(&cert_file, certificates).unwrap();
        fs::write(&key_file, key.serialize_pem()).unwrap();
        Credentials { identity: identity_of(key), cert_file, key_file }
    }

    pub fn ed25519_key() -> KeyPair {
        KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap()
    }

    pub fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add(self.ca.der().clone()).unwrap();
        roots
    }

    /// TLS settings that trust this CA alone and present `credentials`, if any.
    pub fn client_tls(
        &self,
        credentials: Option<&Credentials>,
        version: &'static SupportedProtocolVersion,
    ) -> ClientConfig {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(self.roots());
        match credentials {
            Some(own) => builder.with_client_auth_cert(own.chain(), own.key()).unwrap(),
            None => builder.with_no_client_auth(),
        }
    }
}

impl Credentials {
    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        CertificateDer::pem_file_iter(&self.cert_file).unwrap().map(Result::unwrap).collect()
    }

    pub fn key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_file(&self.key_file).unwrap()
    }

    /// The KES API key with the same identity. Only Ed25519 keys have one.
    pub fn api_key(&self) -> String {
        let key = self.key();
        let (header, seed) = key.secret_der()[..48].split_at(16);
        assert!(header.ends_with(b"\x2b\x65\x70\x04\x22\x04\x20"), "not an Ed25519 key");
        format!("kes:v1:{}", b64([&[0], seed].concat()))
    }
}

fn client_params(adjust: impl FnOnce(&mut CertificateParams)) -> CertificateParams {
    let mut params = named("test");
    params.extended_key_usages = vec![ClientAuth];
    adjust(&mut params);
    params
}

fn named(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

fn identity_of(key: &KeyPair) -> String {
    hex::encode(Sha256::digest(key.subject_public_key_info()))
}
