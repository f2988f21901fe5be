//! `kesbox bundle`: a policy change, from its sources to the nodes.

mod build;
mod node;
mod publish;
mod resign;
mod review;
mod sign;
mod verify;

use anyhow::Result;

pub(super) use self::build::write_unsigned;

#[derive(clap::Subcommand)]
pub enum BundleCommand {
    /// Turn a folder of policy sources into an unsigned bundle, and print its digest
    Build(build::Build),
    /// Show what a bundle would change, and try it on cases and recorded traffic
    Review(review::ReviewCommand),
    /// Sign a bundle with your token or with Vault
    Sign(sign::Sign),
    /// Check that two trusted signers signed a bundle
    Verify(verify::Verify),
    /// Put a doubly signed bundle into the artifact store, for its fleet to load
    Publish(publish::Publish),
    /// Hand a doubly signed bundle straight to a node
    Push(node::Push),
    /// Fetch the bundle that a node is serving
    Download(node::Download),
    /// Move the stored bundles to a signer's newest key
    Resign(resign::Resign),
}

impl BundleCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Build(command) => command.run(),
            Self::Review(command) => command.run(),
            Self::Sign(command) => command.run(),
            Self::Verify(command) => command.run(),
            Self::Publish(command) => command.run(),
            Self::Push(command) => command.run(),
            Self::Download(command) => command.run(),
            Self::Resign(command) => command.run(),
        }
    }
}
