//! A SoftHSM2 token of a test's own.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Run, tool};

/// An initialised, empty token. A process sees it when `SOFTHSM2_CONF` names [`Token::conf`].
pub struct Token {
    folder: TempDir,
}

impl Token {
    pub const MODULE: &str = kesbox_fault_module::SOFTHSM;
    pub const LABEL: &str = "kesbox";
    pub const PIN: &str = "user-pin-5309";
    pub const SO_PIN: &str = "officer-pin-8675";

    pub fn create() -> Self {
        let token = Self { folder: TempDir::new().unwrap() };
        fs::create_dir(token.objects()).unwrap();
        let conf =
            format!("directories.tokendir = {}\nlog.level = ERROR\n", token.objects().display());
        fs::write(token.conf(), conf).unwrap();
        fs::write(token.pin_file(), format!("{}\n", Self::PIN)).unwrap();
        fs::set_permissions(token.pin_file(), fs::Permissions::from_mode(0o600)).unwrap();
        token.add(Self::LABEL);
        token
    }

    /// Initialises another token beside the first, with the same PINs.
    pub fn add(&self, label: &str) {
        tool("softhsm2-util")
            .env("SOFTHSM2_CONF", self.conf())
            .args(["--init-token", "--free", "--label", label])
            .args(["--pin", Self::PIN, "--so-pin", Self::SO_PIN])
            .succeeds();
    }

    /// The PKCS#11 URI of an object in the first token.
    pub fn uri(object: &str) -> String {
        format!("pkcs11:token={};object={object}", Self::LABEL)
    }

    pub fn conf(&self) -> PathBuf {
        self.folder.path().join("softhsm2.conf")
    }

    pub fn pin_file(&self) -> PathBuf {
        self.folder.path().join("hsm.pin")
    }

    /// The folder in which SoftHSM2 keeps its tokens.
    pub fn objects(&self) -> PathBuf {
        self.folder.path().join("tokens")
    }
}
