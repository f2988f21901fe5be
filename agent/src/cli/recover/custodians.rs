//! Naming the custodians of a new recovery key, at first and when they are replaced.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kesbox_keystore::recovery::{Custodian, Kit, RecoveryError, Sealer};
use zeroize::Zeroizing;

use super::shares::ShareArgs;
use crate::audit::{Action, Change};
use crate::cli::output::{Inert, print_line};
use crate::cli::progress::Progress;
use crate::cli::store::ConfigArg;
use crate::files::{self, Access};
use crate::session::Session;

/// Far above any key or share: a post-quantum public key takes 2 KiB.
pub const FILE_LIMIT: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct CustodianArgs {
    /// A custodian's age or SSH public key, or a file that holds one; give one for each custodian
    #[arg(long = "custodian", value_name = "KEY", num_args = 1.., requires = "threshold")]
    keys: Vec<String>,

    /// How many custodians it takes to recover
    #[arg(long, value_name = "K", requires = "keys")]
    threshold: Option<u8>,

    /// The folder to write the encrypted shares to
    #[arg(long, value_name = "DIR", default_value = "recovery-shares")]
    shares: PathBuf,
}

#[derive(clap::Args)]
pub struct ReplaceArgs {
    #[command(flatten)]
    config: ConfigArg,

    #[command(flatten)]
    present: ShareArgs,

    #[command(flatten)]
    new: CustodianArgs,
}

impl ReplaceArgs {
    /// Without new custodians it seals to the present key, which finishes an interrupted run.
    pub fn run(self) -> Result<()> {
        let session = Session::open(&self.config.path)?;
        // The survey proves that the header is authentic, so "no recovery key" can be believed.
        let old = session.block_on(session.keystore.survey())?.copy.recovery()?;
        let sealer = match &old {
            None => self.new.issue()?,
            Some(info) => match self.present.combine(info)? {
                key if self.new.is_given() => self.new.issue_with(|to, k| key.successor(to, k))?,
                key => key.sealer().clone(),
            },
        };
        let change = Change::new(Action::Custodians)
            .with("replaces", old.as_ref().map(|info| info.fingerprint()))
            .with("recovery", sealer.info());
        let bar = Progress::new("keys");
        let reseal =
            session.keystore.reseal(old.as_ref(), &sealer, move |at| bar.show(at.done, at.total));
        let resealed = session.apply(change, reseal).context(
            "not every key is sealed to the new recovery key; keep both sets of shares, and see \
             `kesbox recover show` for the one that is in force",
        )?;
        let (names, fingerprint) = (resealed.names, sealer.info().fingerprint());
        print_line(format_args!("All {names} keys are sealed to recovery key {fingerprint}."))?;
        print_line("Take a new backup and rehearse with it. Older backups need the older shares.")
    }
}

impl CustodianArgs {
    pub fn is_given(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Makes a store's first recovery key. Its shares are on the disk when this returns.
    pub fn issue(&self) -> Result<Sealer> {
        self.issue_with(Kit::new)
    }

    fn issue_with(
        &self,
        make: impl FnOnce(&[Custodian], u8) -> Result<Kit, RecoveryError>,
    ) -> Result<Sealer> {
        let threshold = self.threshold.context("give --custodian KEY… and --threshold K")?;
        let read = |(key, number): (&String, usize)| {
            read_public_key(key).with_context(|| format!("custodian {number}"))
        };
        let custodians = self.keys.iter().zip(1..).map(read).collect::<Result<Vec<_>>>()?;
        let Kit { sealer, shares } = make(&custodians, threshold)?;

        files::create_private_folder(&self.shares)?;
        for share in &shares {
            files::write(&self.shares.join(&share.name), share.text.as_bytes(), Access::Owner)?;
        }
        let (fingerprint, count) = (sealer.info().fingerprint(), shares.len());
        print_line(format_args!(
            "Recovery key {fingerprint} takes {threshold} of {count} shares."
        ))?;
        print_line("Give each file to its custodian. The store holds no copy.")?;
        for (share, key) in shares.iter().zip(&self.keys) {
            let path = self.shares.join(&share.name);
            print_line(format_args!("  {}  {:.120}", Inert(path.display()), Inert(key)))?;
        }
        Ok(sealer)
    }
}

/// Errors never repeat the argument itself, which could be a private key given by mistake.
pub(super) fn read_public_key(key_or_file: &str) -> Result<Custodian> {
    let path = Path::new(key_or_file);
    if !path.exists() {
        return key_or_file.parse().context("neither a file nor a public key");
    }
    let text = Zeroizing::new(files::read_text(path, FILE_LIMIT)?);
    text.parse().with_context(|| path.display().to_string())
}
