//! Certificates and keys as OpenSSL makes them, and how long they are trusted.

mod chains;
mod forms;
mod lifetimes;

use std::path::PathBuf;
use std::process::Command;

use kesbox_harness::{Credentials, Run, tool};
use tempfile::TempDir;

const CA: &str = "basicConstraints=critical,CA:TRUE\nkeyUsage=keyCertSign\n";
/// OpenSSL's releases share no way to end a certificate earlier than now.
const EXPIRED: &str = "-days 0";
const P256: &str = "EC -pkeyopt ec_paramgen_curve:P-256";

/// A folder in which `openssl` runs.
pub struct OpenSsl(TempDir);

impl OpenSsl {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, words: &str) -> Command {
        let mut openssl = tool("openssl");
        openssl.args(words.split_whitespace()).current_dir(&self.0);
        openssl
    }

    pub fn run(&self, words: &str) -> String {
        self.command(words).succeeds()
    }

    /// Makes `NAME.key` and `NAME.csr`.
    fn request(&self, name: &str, kind: &str, subject: &str) {
        self.run(&format!("genpkey -algorithm {kind} -out {name}.key"));
        self.run(&format!("req -new -key {name}.key -subj {subject} -out {name}.csr"));
    }

    /// Makes `NAME.crt` from `NAME.csr`.
    fn sign(&self, name: &str, issuer: &str, extensions: &str, flags: &str) {
        std::fs::write(self.path("extensions"), extensions).unwrap();
        let extensions = if extensions.is_empty() { "" } else { "-extfile extensions" };
        let signer = match issuer == name {
            true => format!("-key {name}.key"),
            false => format!("-CA {issuer}.crt -CAkey {issuer}.key"),
        };
        self.run(&format!(
            "x509 -req -in {name}.csr {signer} {extensions} {flags} -out {name}.crt"
        ));
        if flags == EXPIRED {
            std::thread::sleep(std::time::Duration::from_millis(1100));
        }
    }

    /// What `openssl req -x509` makes: a certificate for 127.0.0.1 that is marked as a CA.
    pub fn self_signed(&self, name: &str) -> Credentials {
        self.request(name, P256, &format!("/CN={name}"));
        let names = "-addext subjectAltName=IP:127.0.0.1,DNS:service.test";
        self.run(&format!("req -x509 -key {name}.key -subj /CN={name} {names} -out {name}.crt"));
        self.credentials(name)
    }

    fn credentials(&self, name: &str) -> Credentials {
        self.run(&format!("pkey -in {name}.key -pubout -outform DER -out {name}.spki"));
        Credentials {
            identity: self.run(&format!("dgst -sha256 -r {name}.spki"))[..64].into(),
            cert_file: self.path(&format!("{name}.crt")),
            key_file: self.path(&format!("{name}.key")),
        }
    }

    fn join(&self, names: &[&str], to: &str) {
        let texts = names.iter().map(|name| std::fs::read_to_string(self.path(name)).unwrap());
        std::fs::write(self.path(to), texts.collect::<String>()).unwrap();
    }
}
