//! One person who signs bundles, on a machine of their own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

use crate::{Run, Token, kesbox, tool};

/// A signer file, and the token or Vault login that goes with it.
#[derive(Clone)]
pub struct Signer {
    pub name: String,
    pub token: Option<Arc<Token>>,
    folder: Arc<TempDir>,
    environment: Vec<(&'static str, String)>,
}

impl Signer {
    /// Runs `signer init` on a new token, which has the holder's name and a PIN of its own.
    /// `algorithm` is `ed25519` or `p256`.
    pub fn with_token(name: &str, holder: &str, algorithm: &str) -> Self {
        let token = Token::create();
        let environment = vec![("SOFTHSM2_CONF", token.conf().display().to_string())];
        let signer = Self { token: Some(token.into()), ..Self::new(name, environment) };
        let pin = format!("pin-of-{holder}");
        signer
            .tool("softhsm2-util")
            .args(["--init-token", "--free", "--label", holder])
            .args(["--pin", &pin, "--so-pin", Token::SO_PIN])
            .succeeds();
        fs::write(signer.pin_file(), pin).unwrap();
        signer
            .init(&["--holder", holder, "--algorithm", algorithm, "--module", Token::MODULE])
            .args(["--token", &format!("pkcs11:token={holder}"), "--pin-file"])
            .arg(signer.pin_file())
            .succeeds();
        signer
    }

    /// Runs `signer init` on the `transit` mount, with [`Vault::environment`](crate::Vault).
    pub fn in_vault(name: &str, environment: Vec<(&'static str, String)>) -> Self {
        let signer = Self::new(name, environment);
        signer.init(&["--vault", "transit"]).succeeds();
        signer
    }

    /// The same signer file in the hands of another Vault login.
    pub fn logged_in(&self, environment: Vec<(&'static str, String)>) -> Self {
        Self { environment, ..self.clone() }
    }

    pub fn file(&self) -> PathBuf {
        self.folder.path().join("signer.json")
    }

    pub fn pin_file(&self) -> PathBuf {
        self.folder.path().join("pin")
    }

    /// Adds `--signer`, and what it takes to reach the key, to a `kesbox` command.
    pub fn equip(&self, mut command: Command) -> Command {
        command.arg("--signer").arg(self.file()).envs(self.environment.iter().cloned());
        if self.token.is_some() {
            command.arg("--pin-file").arg(self.pin_file());
        }
        command
    }

    /// Another program, run on this signer's machine.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = tool(name);
        command.envs(self.environment.iter().cloned());
        command
    }

    fn new(name: &str, environment: Vec<(&'static str, String)>) -> Self {
        let folder = TempDir::new().unwrap().into();
        Self { name: name.to_owned(), token: None, folder, environment }
    }

    fn init(&self, flags: &[&str]) -> Command {
        let mut command = kesbox();
        command.args(["signer", "init", "--name", &self.name]).arg(self.file()).args(flags);
        command.envs(self.environment.iter().cloned());
        command
    }
}
