//! `kesbox signer`: signing keys, and the trust file that lists them.

mod approval;
pub(super) mod args;
mod init;
mod rotation;
mod trust;

use anyhow::Result;

pub(super) use self::trust::print_trust;

#[derive(clap::Subcommand)]
pub enum SignerCommand {
    /// Make a signing key in your token or in Vault, and a signer file that describes it
    Init(init::Init),
    /// Add signers to a trust file, which is created if need be
    Trust(trust::Add),
    /// Print the fingerprints in a signer file or a trust file
    Show(trust::Show),
    /// Print the Vault policy that lets one person sign one bundle
    Approval(approval::Approval),
    /// Make the next version of your key, and trust it beside the old one
    Rotate(rotation::Rotate),
    /// Untrust and disable old key versions, or a whole signer
    Retire(rotation::Retire),
}

impl SignerCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Init(command) => command.run(),
            Self::Trust(command) => command.run(),
            Self::Show(command) => command.run(),
            Self::Approval(command) => command.run(),
            Self::Rotate(command) => command.run(),
            Self::Retire(command) => command.run(),
        }
    }
}
