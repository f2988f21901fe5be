//! `kesbox signer init`.

use std::path::{self, PathBuf};

use anyhow::{Result, ensure};

use super::args::PinArgs;
use super::trust::print_keys;
use crate::cli::output::print_line;
use crate::inert::Inert;
use crate::signing::{KeyHome, KeyType, SignerFile};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("home").required(true).args(["token", "vault"]))]
pub struct Init {
    /// The signer file to write; it holds no secret
    file: PathBuf,

    /// The signer's name, which ends in -primary or -secondary
    #[arg(long)]
    name: String,

    /// The person who holds the key, as manifests spell their author
    #[arg(long)]
    holder: Option<String>,

    /// Your token, such as pkcs11:token=ann
    #[arg(long, value_name = "URI", requires = "module")]
    token: Option<String>,

    /// The token's PKCS#11 library: a path, or a name in the usual module folders
    #[arg(long, conflicts_with = "vault")]
    module: Option<PathBuf>,

    /// The kind of key to make in the token
    #[arg(long, default_value = "ed25519", conflicts_with = "vault")]
    algorithm: KeyType,

    #[command(flatten)]
    pin: PinArgs,

    /// Use the Transit engine at this mount, in the Vault that VAULT_ADDR names
    #[arg(long, value_name = "MOUNT")]
    vault: Option<String>,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let file = Inert(self.file.display());
        ensure!(!self.file.try_exists()?, "{file} exists already; choose another file");
        let home = match (self.token, self.module, self.vault) {
            (Some(uri), Some(module), _) => {
                let is_bare_name = module.components().count() == 1;
                let module = if is_bare_name { module } else { path::absolute(module)? };
                KeyHome::Token { module, uri, algorithm: self.algorithm }
            }
            (.., mount) => KeyHome::Vault { mount: mount.unwrap_or_default() },
        };
        let signer =
            SignerFile::init(&self.name, self.holder.as_deref(), home, || self.pin.read())?;
        signer.write(&self.file)?;
        print_keys([signer.public_half()])?;
        print_line(format_args!(
            "\nSend {file} to whoever keeps the trust file, and confirm the fingerprint another way."
        ))
    }
}
