//! `kesbox appliance seal`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kesbox_policy::{MAX_ARCHIVE_SIZE, Quoted};
use zeroize::Zeroizing;

use crate::appliance::settings::{self, SealingRecipient};
use crate::bundles::read_trust;
use crate::files::{self, Access};

#[derive(clap::Args)]
pub struct Seal {
    /// The secret
    file: PathBuf,

    /// Its path in the settings, such as hsm/secrets/pin
    #[arg(long = "as", value_name = "PATH")]
    path: String,

    /// Your own copy of the trust file. Only its signers can put the secret to use
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    /// An appliance's sealing key; give one for each appliance
    #[arg(long, value_name = "KEY", required = true)]
    seal_to: Vec<SealingRecipient>,

    /// Where to write it. In the settings it goes at PATH.age
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
}

impl Seal {
    pub fn run(self) -> Result<()> {
        kesbox_keystore::secret::harden_process()?;
        ensure!(
            settings::is_secret(&self.path) && !self.path.ends_with(".age"),
            "--as takes a path in a folder named `secrets`, without .age, and not {}",
            Quoted(&self.path)
        );
        let secret = Zeroizing::new(settings::tidy(files::read(&self.file, MAX_ARCHIVE_SIZE)?));
        let trust = read_trust(&self.trust)?;
        let (_, sealed) = settings::seal(&self.path, &secret, &trust, &self.seal_to)?;
        files::write(&self.out, &sealed, Access::Everyone)
    }
}
