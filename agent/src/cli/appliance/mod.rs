//! `kesbox appliance`: managing a machine that runs the kesbox image.

mod change;
mod enrol;
mod pack;
mod remote;
mod seal;
mod status;
mod unlock;

use std::path::PathBuf;

use anyhow::Result;

use super::output::print_line;
use super::recover::{Occasion, ReleaseArgs};
use crate::appliance::client::ApplianceArgs;
use crate::appliance::protocol::Request;
use crate::appliance::{control, gateway, settings};

#[derive(clap::Subcommand)]
pub enum ApplianceCommand {
    /// Give a new appliance its settings, and create or join its key store
    Enrol(enrol::Enrol),
    /// Show an appliance's image, settings, agent and clock
    Status(status::Status),
    /// Make settings or an image into a bundle for two people to sign
    #[command(subcommand)]
    Pack(pack::Pack),
    /// On its owner's machine: encrypt a secret for the settings, bound to their signers
    Seal(seal::Seal),
    /// Check the config.yaml in a folder of settings, as an appliance will
    CheckConfig { config: PathBuf },
    /// Put signed settings in force
    Apply(change::Apply),
    /// Install a signed image, and boot it
    Update(change::Update),
    /// Keep the settings or the image that are on trial
    Confirm(ApplianceArgs),
    /// Fetch the custodians' encrypted shares
    Shares(unlock::Shares),
    /// Have the custodians open an appliance that its TPM no longer opens
    Unlock(unlock::Unlock),
    /// On a custodian's own machine: print their share of a disk's key, encrypted for `unlock`
    DiskRelease {
        #[command(flatten)]
        release: ReleaseArgs,

        /// The name of the appliance that is locked
        #[arg(long = "for", value_name = "NAME")]
        appliance: String,
    },
    /// Reboot an appliance, which undoes whatever is on trial
    Reboot(ApplianceArgs),
    #[command(flatten)]
    Remote(remote::RemoteCommand),

    // What the image's own units run.
    #[command(hide = true)]
    Control,
    #[command(hide = true)]
    Gateway { key: PathBuf },
}

impl ApplianceCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Enrol(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Pack(command) => command.run(),
            Self::Seal(command) => command.run(),
            Self::Apply(command) => command.run(),
            Self::Update(command) => command.run(),
            Self::Confirm(appliance) => change::confirm(&appliance.connect()?),
            Self::Shares(command) => command.run(),
            Self::Unlock(command) => command.run(),
            Self::DiskRelease { release, appliance } => {
                kesbox_keystore::secret::harden_process()?;
                release.run(Occasion::Unlock { appliance: &appliance })
            }
            Self::Reboot(appliance) => {
                appliance.connect()?.request(&Request::Reboot)?.receive::<()>()?;
                print_line("The appliance is rebooting.")
            }
            Self::Remote(command) => command.run(),
            Self::Control => control::run(),
            Self::Gateway { key } => gateway::run(&key),
            Self::CheckConfig { config } => settings::check_config(&config),
        }
    }
}
