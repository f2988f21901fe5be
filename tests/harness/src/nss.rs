//! NSS's soft token, a second make beside SoftHSM2. It wraps with RSA, as its GCM does not work.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Run, tool};

/// An initialised, empty token, with a PIN that no SoftHSM2 token has.
pub struct NssToken {
    folder: TempDir,
}

impl NssToken {
    pub fn create() -> Self {
        let token = Self { folder: TempDir::new().unwrap() };
        fs::create_dir(token.objects()).unwrap();
        fs::write(token.pin_file(), "nss-pin-4711\n").unwrap();
        tool("certutil")
            .args(["-N", "-d", &token.database(), "-f"])
            .arg(token.pin_file())
            .succeeds();
        token
    }

    /// The library that came with `certutil`.
    pub fn module() -> PathBuf {
        let certutil = PathBuf::from(tool("certutil").get_program());
        certutil.ancestors().nth(2).unwrap().join("lib/libsoftokn3.so")
    }

    pub fn uri(object: &str) -> String {
        format!("pkcs11:token=NSS%20Certificate%20DB;object={object}")
    }

    /// What a process that loads the module needs in its environment.
    pub fn variable(&self) -> (String, String) {
        ("NSS_LIB_PARAMS".into(), format!("configdir='{}'", self.database()))
    }

    /// Its section of the configuration.
    pub fn section(&self) -> Value {
        json!({
            "module": Self::module(),
            "key": Self::uri("standby"),
            "pin_file": self.pin_file(),
            "env": Value::from_iter([self.variable()]),
            "mechanism": "rsa-oaep-sha256",
            "timeout": "30s",
        })
    }

    pub fn pin_file(&self) -> PathBuf {
        self.folder.path().join("nss.pin")
    }

    pub fn objects(&self) -> PathBuf {
        self.folder.path().join("token")
    }

    fn database(&self) -> String {
        format!("sql:{}", self.objects().display())
    }
}
