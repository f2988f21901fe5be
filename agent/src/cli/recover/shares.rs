//! Getting shares from their custodians to the machine that recovers.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kesbox_keystore::recovery::{Custodian, PrivateKey, Purpose, RecoveryInfo, RecoveryKey, Share};
use zeroize::Zeroizing;

use crate::cli::output::{Inert, print_line, print_raw};
use crate::files::{self, Access};

/// Far above any key or share: a post-quantum public key takes 2 KiB.
pub const FILE_LIMIT: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct ShareArgs {
    /// Share files, as they were issued or released
    #[arg(long = "share", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,

    /// Private keys that open the shares: age identity files or SSH keys
    #[arg(long = "identity", value_name = "FILE", num_args = 1..)]
    identities: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct NewKeyArgs {
    /// Where to write the private key. Delete it when the recovery is done
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct OwnShare {
    /// Your share
    share: PathBuf,

    /// Your private key: an age identity file or an SSH key
    #[arg(long, value_name = "FILE")]
    identity: PathBuf,
}

#[derive(clap::Args)]
pub struct ReleaseArgs {
    #[command(flatten)]
    own: OwnShare,

    /// The public key that `kesbox recover new-key` printed on the recovering machine
    #[arg(long, value_name = "KEY")]
    to: String,
}

/// What a custodian has been told that their share is needed for.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    Recovery,
    Unlock { appliance: &'a str },
    Order { fleet: &'a str },
}

impl ShareArgs {
    pub fn new(files: Vec<PathBuf>, identity: PathBuf) -> Self {
        Self { files, identities: vec![identity] }
    }

    pub fn combine(&self, info: &RecoveryInfo) -> Result<RecoveryKey> {
        ensure!(
            !self.files.is_empty() && !self.identities.is_empty(),
            "give {} shares with --share, and the private keys that open them with --identity",
            info.threshold()
        );
        let keys = self.identities.iter().map(|path| read_private_key(path));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let read = |path: &PathBuf| {
            let share = read_share(path, &keys)?;
            share.check(info).with_context(|| path.display().to_string())?;
            Ok(share)
        };
        let shares = self.files.iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(RecoveryKey::combine(info, &shares)?)
    }
}

impl NewKeyArgs {
    pub fn run(self) -> Result<()> {
        ensure!(!self.file.exists(), "{} exists already; give a new name", self.file.display());
        let (private, public) = Custodian::generate();
        files::write(&self.file, private.as_bytes(), Access::Owner)?;
        print_line(public)
    }
}

impl ReleaseArgs {
    pub fn run(self, occasion: Occasion) -> Result<()> {
        self.own.release(&read_public_key(&self.to).context("--to")?, occasion)
    }
}

impl OwnShare {
    /// Prints the share, encrypted to `to`, unless it opens something other than the occasion needs.
    pub fn release(&self, to: &Custodian, occasion: Occasion) -> Result<()> {
        let share = read_share(&self.share, &[read_private_key(&self.identity)?])?;
        occasion.require_fits(share.purpose())?;
        print_raw(share.encrypt(to)?.text.as_bytes())?;
        let (number, recovery_key) = (share.number(), share.recovery_key());
        eprintln!("Released share {number} of recovery key {recovery_key} to {to}.");
        let opens = share.purpose().unwrap_or(&Purpose::Store).to_string();
        let verb = if share.purpose().is_some() { "helps" } else { "may help" };
        eprintln!("It {verb} to open {}.", Inert(opens));
        Ok(())
    }
}

impl Occasion<'_> {
    /// An appliance's operator can fetch every encrypted share, and could hand a custodian one of
    /// the store's while asking for the disk's.
    fn require_fits(self, purpose: Option<&Purpose>) -> Result<()> {
        let Some(purpose) = purpose else {
            ensure!(
                !matches!(self, Self::Unlock { .. }),
                "this share does not say what it opens, and may be one of the key store's; go to \
                 the appliance, and give your key to `kesbox appliance unlock` yourself"
            );
            return Ok(());
        };
        let remedy = match (purpose, self) {
            (Purpose::Store, Self::Recovery | Self::Order { .. }) => return Ok(()),
            (Purpose::ApplianceDisk { appliance, .. }, Self::Unlock { appliance: locked }) => {
                if appliance == locked {
                    return Ok(());
                }
                "that is not the one that --for names"
            }
            (Purpose::ApplianceStore { fleet }, Self::Order { fleet: ordered })
                if fleet == ordered =>
            {
                return Ok(());
            }
            (Purpose::Store, _) => "unlocking a disk never needs it",
            (Purpose::ApplianceDisk { .. }, _) => "release it with `kesbox appliance disk-release`",
            (Purpose::ApplianceStore { .. }, _) => {
                "release it only for a signed order of that fleet, with `kesbox appliance order release`"
            }
        };
        bail!("this share opens {}; {remedy}", Inert(purpose.to_string()))
    }
}

/// Errors never repeat the argument itself, which could be a private key given by mistake.
pub fn read_public_key(key_or_file: &str) -> Result<Custodian> {
    let path = Path::new(key_or_file);
    if !path.exists() {
        return key_or_file.parse().context("neither a file nor a public key");
    }
    let text = Zeroizing::new(files::read_text(path, FILE_LIMIT)?);
    text.parse().with_context(|| path.display().to_string())
}

fn read_share(path: &Path, keys: &[PrivateKey]) -> Result<Share> {
    Share::decrypt(&files::read(path, FILE_LIMIT)?, keys)
        .with_context(|| path.display().to_string())
}

fn read_private_key(path: &Path) -> Result<PrivateKey> {
    let text = Zeroizing::new(files::read_text(path, FILE_LIMIT)?);
    let ask = || rpassword::prompt_password(format!("Passphrase of {}: ", path.display())).ok();
    PrivateKey::parse(&text, ask).with_context(|| path.display().to_string())
}
