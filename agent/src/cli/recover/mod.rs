//! `kesbox recover`: everything that takes the custodians' shares.

mod copy;
mod custodians;
mod shares;

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_jobs::{Session, Source};

use self::copy::CopyArgs;
pub use self::custodians::CustodianArgs;
use self::custodians::ReplaceArgs;
use self::shares::NewKeyArgs;
pub use self::shares::{FILE_LIMIT, Occasion, OwnShare, ReleaseArgs, ShareArgs, read_public_key};
use super::interruption;
use super::output::{date, print_line};
use super::terminal::Terminal;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    copy: CopyArgs,

    #[command(flatten)]
    shares: ShareArgs,

    /// The configuration file that names the new token and an empty key store
    #[arg(long, value_name = "FILE", required = true)]
    config: Option<PathBuf>,

    /// Go on although some records cannot be recovered
    #[arg(long)]
    accept_damage: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show who holds the shares for a backup or a store
    Show(CopyArgs),
    /// Make an age key pair, to which custodians can release their shares, and print its public key
    NewKey(NewKeyArgs),
    /// On a custodian's own machine: print their share, encrypted to the recovering machine
    Release(ReleaseArgs),
    /// Prove that the shares open every key, and change nothing
    Rehearse {
        #[command(flatten)]
        copy: CopyArgs,
        #[command(flatten)]
        shares: ShareArgs,
    },
    /// Write the keys out, unencrypted, as a KES fs store
    Export {
        #[command(flatten)]
        copy: CopyArgs,
        #[command(flatten)]
        shares: ShareArgs,
        /// The folder to create
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Put a continuous copy, still encrypted, into one file, as an appliance's orders need
    Pack {
        /// The copy's folder or s3:// address
        #[arg(long, value_name = "COPY")]
        backup: PathBuf,
        /// The file to create
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Replace the custodians and the recovery key of a working store
    Custodians(ReplaceArgs),
}

impl Args {
    pub fn run(self) -> Result<()> {
        kesbox_keystore::secret::harden_process()?;
        match self.command {
            None => {
                let session = Session::new(&self.config.context("give --config")?)?;
                let copy = self.copy.open(&self.shares, Some(&session.config))?;
                // Only now, or a prompt for a passphrase would leave the terminal without its echo.
                interruption::explain(interruption::OF_RESTORE)?;
                copy.rebuild(&session, self.accept_damage, &Terminal)
            }
            Some(Command::Show(copy)) => copy.show(),
            Some(Command::NewKey(args)) => args.run(),
            Some(Command::Release(args)) => args.run(Occasion::Recovery),
            Some(Command::Rehearse { copy, shares }) => {
                copy.open(&shares, None)?.rehearse(&Terminal)
            }
            Some(Command::Export { copy, shares, out }) => {
                copy.open(&shares, None)?.export(&out, &Terminal)
            }
            Some(Command::Pack { backup, out }) => {
                super::backup::require_new(&out)?;
                let packed = Source::at(&backup, None)?.pack()?;
                crate::files::create_whole(&out, |file| packed.write(file))?;
                let taken = date(packed.taken_at());
                print_line(format_args!("Wrote the copy of {taken} to {}.", out.display()))
            }
            Some(Command::Custodians(args)) => args.run(),
        }
    }
}
