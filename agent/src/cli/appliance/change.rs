//! `kesbox appliance apply`, `update` and `confirm`

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kesbox_policy::UnverifiedBundle;

use crate::appliance::client::{Appliance, ApplianceArgs};
use crate::appliance::protocol::{Change, Request};
use crate::appliance::update;
use crate::bundles::read_bundle;
use crate::cli::output::print_line;

/// Beyond a trial's own length: for it to begin, and to hear how it ended.
const SETTINGS_MARGIN: Duration = Duration::from_mins(1);
/// An image's trial, with a slow server's firmware before it and after it.
const UPDATE_TIME: Duration = Duration::from_mins(30);

#[derive(clap::Args)]
pub struct Apply {
    /// The signed bundle of settings
    bundle: PathBuf,

    #[command(flatten)]
    confirm: ConfirmArgs,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

#[derive(clap::Args)]
pub struct Update {
    /// The signed bundle that names the image
    bundle: PathBuf,

    /// The image's `update` folder
    files: PathBuf,

    /// Leave the image on trial; `confirm` it within ten minutes of its boot to keep it
    #[arg(long)]
    no_confirm: bool,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

#[derive(clap::Args)]
pub(super) struct ConfirmArgs {
    /// The appliance's address under the new settings, if they change it
    #[arg(long, value_name = "ADDRESS")]
    confirm_at: Option<String>,
}

impl Apply {
    pub fn run(self) -> Result<()> {
        let bundle = read_bundle(&self.bundle)?;
        self.confirm.try_out(&self.appliance.connect()?, &Request::Apply, &bundle)?;
        print_line(format_args!("Settings {} are in force.", bundle.manifest().version))
    }
}

impl Update {
    pub fn run(self) -> Result<()> {
        let bundle = read_bundle(&self.bundle)?;
        let version = bundle.manifest().version;
        let update = update::Update::of_bundle(bundle.candidate())?;
        let open = |name| {
            let path = self.files.join(name);
            File::open(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let files = update.files.keys().map(open).collect::<Result<Vec<_>>>()?;

        let appliance = self.appliance.connect()?;
        let mut channel = appliance.request(&Request::Update)?;
        channel.send_stream(&bundle.to_archive()[..])?;
        channel.receive::<()>()?;
        files.into_iter().try_for_each(|file| channel.send_stream(file))?;
        channel.receive::<()>()?;
        print_line(format_args!("Image {version} is installed, and the appliance is booting it."))?;
        if self.no_confirm {
            return Ok(());
        }
        appliance.confirm(Change::Update(version), UPDATE_TIME)?;
        print_line(format_args!("Image {version} is confirmed."))
    }
}

impl ConfirmArgs {
    /// Sends settings and confirms them. Returns the appliance as it is reached under them.
    pub(super) fn try_out(
        &self,
        appliance: &Appliance,
        request: &Request,
        bundle: &UnverifiedBundle,
    ) -> Result<Appliance> {
        let mut channel = appliance.request(request)?;
        channel.send_stream(&bundle.to_archive()[..])?;
        let trial = Duration::from_secs(channel.receive::<u32>()?.into());
        let appliance = self.confirm_at.as_ref().map_or(appliance.clone(), |at| appliance.at(at));
        appliance.confirm(Change::Settings(*bundle.digest()), trial + SETTINGS_MARGIN)?;
        Ok(appliance)
    }
}

pub(super) fn confirm(appliance: &Appliance) -> Result<()> {
    let change = appliance.status()?.on_trial.context("nothing is on trial")?;
    appliance.confirm(change, SETTINGS_MARGIN)?;
    print_line("Confirmed.")
}
