//! `kesbox identity new`.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pkcs8::LineEnding;
use rustls::pki_types::DnsName;
use serde_json::json;

use crate::cli::output::{self, Format};
use crate::client::{ApiKey, CertificateSpec, key_password};
use crate::config::scalar::Period;
use crate::files::{self, Access};
use crate::tls::traditional_pem;

#[derive(clap::Args)]
pub struct New {
    /// The certificate's common name [default: the identity]
    #[arg(value_name = "CN")]
    common_name: Option<String>,

    /// Write the private key here
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,

    /// Write a self-signed certificate here
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,

    /// An address that the certificate is valid for, as a server's; repeatable
    #[arg(long, value_name = "ADDRESS", requires = "cert", value_delimiter = ',')]
    ip: Vec<IpAddr>,

    /// A host name that the certificate is valid for, as a server's; repeatable
    #[arg(long, value_name = "NAME", requires = "cert", value_delimiter = ',')]
    dns: Vec<String>,

    /// How long the certificate is valid
    #[arg(long, value_name = "DURATION", requires = "cert", default_value = "720h")]
    expiry: Period,

    /// Protect the key file with a password, and do not print the API key
    #[arg(long, requires = "key")]
    encrypt: bool,

    /// Replace existing files
    #[arg(short, long, requires = "key")]
    force: bool,

    #[command(flatten)]
    format: Format,
}

impl New {
    pub fn run(self) -> Result<()> {
        let api_key = ApiKey::generate();
        let identity = api_key.identity().to_string();
        let secret = api_key.expose();
        let mut rows = vec![("API key", secret.as_str()), ("Identity", &identity)];
        let mut json = json!({"identity": identity});

        let file_names;
        if let (Some(key_file), Some(cert_file)) = (&self.key, &self.cert) {
            self.write_files(&api_key, key_file, cert_file)?;
            file_names = [key_file, cert_file].map(|file| file.to_string_lossy());
            rows.extend([("Private key", &*file_names[0]), ("Certificate", &*file_names[1])]);
        }
        if self.encrypt {
            rows.remove(0);
        } else {
            json["api_key"] = secret.as_str().into();
        }
        if self.format.json {
            return output::print_json(&json);
        }
        self.format.rows(&rows)?;
        output::print_line("\nKeep the key secret. The identity is public: add it to a policy.")
    }

    fn write_files(&self, api_key: &ApiKey, key_file: &Path, cert_file: &Path) -> Result<()> {
        ensure!(
            std::path::absolute(key_file)? != std::path::absolute(cert_file)?,
            "--key and --cert name the same file; give two"
        );
        ensure!(!self.expiry.0.is_zero(), "--expiry must be more than zero, such as 8760h");
        for name in &self.dns {
            ensure!(
                DnsName::try_from(name.strip_prefix("*.").unwrap_or(name)).is_ok(),
                "--dns {name:?} is not a host name; leave out any port, and use --ip for addresses"
            );
        }
        for file in [key_file, cert_file] {
            let (name, folder) = (file.display(), files::folder_of(file));
            ensure!(folder.is_dir(), "the folder of {name} does not exist; create it first");
            ensure!(!file.is_dir(), "{name} is a folder; name a file in it");
            ensure!(
                self.force || file.symlink_metadata().is_err(),
                "{name} exists; choose another name, or replace it with --force"
            );
        }
        let certificate = api_key.certificate(CertificateSpec {
            common_name: self.common_name.clone(),
            addresses: self.ip.clone(),
            host_names: self.dns.clone(),
            lifetime: self.expiry.0,
        })?;
        let key = api_key.to_pkcs8();
        let key = if self.encrypt {
            let password = key_password("Password for the new key: ")?;
            ensure!(!password.is_empty(), "the password is empty; nothing was written");
            ensure!(
                password == key_password("Once more: ")?,
                "the passwords differ; nothing was written"
            );
            traditional_pem::encrypt(key.as_bytes(), &password)?.into()
        } else {
            key.to_pem("PRIVATE KEY", LineEnding::LF)?
        };
        // The certificate first: if that fails, a key being replaced is still there.
        files::write(cert_file, certificate.pem().as_bytes(), Access::Everyone)?;
        files::write(key_file, key.as_bytes(), Access::Owner)
    }
}
