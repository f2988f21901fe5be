//! `kesbox bundle`: a policy change, from its sources to the nodes.

mod build;
mod review;
mod verify;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum BundleCommand {
    /// Turn a folder of policy sources into an unsigned bundle, and print its digest
    Build(build::Build),
    /// Show what a bundle would change, and try it on cases and recorded traffic
    Review(review::ReviewCommand),
    /// Check that two trusted signers signed a bundle
    Verify(verify::Verify),
}

impl BundleCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Build(command) => command.run(),
            Self::Review(command) => command.run(),
            Self::Verify(command) => command.run(),
        }
    }
}
