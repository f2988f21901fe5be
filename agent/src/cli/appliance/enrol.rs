//! `kesbox appliance enrol`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::change::ConfirmArgs;
use super::unlock::save_shares;
use crate::appliance::client::ApplianceArgs;
use crate::appliance::protocol::{Enrolment, Request, Shares, StoreSetup};
use crate::appliance::settings::{self, Sheet};
use crate::bundles::read_bundle;
use crate::cli::output::print_line;

#[derive(clap::Args)]
pub struct Enrol {
    /// The signed bundle of settings
    bundle: PathBuf,

    /// This appliance's name, which selects its files under nodes/
    #[arg(long)]
    name: String,

    /// Join the key store that the settings name, instead of creating it
    #[arg(long)]
    join: bool,

    /// Make no key store, because one is to be restored or recovered
    #[arg(long, conflicts_with = "join")]
    empty: bool,

    /// Keep the wrapping key in the built-in SoftHSM, which is for trials only
    #[arg(long)]
    trial_token: bool,

    /// Accept settings with no `recovery`: losing the HSM, or a change to the TPM or firmware, then loses keys
    #[arg(long)]
    no_recovery: bool,

    /// The folder to write the custodians' encrypted shares to
    #[arg(long, value_name = "DIR", default_value = "recovery-shares")]
    shares: PathBuf,

    #[command(flatten)]
    confirm: ConfirmArgs,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

impl Enrol {
    pub fn run(self) -> Result<()> {
        let bundle = read_bundle(&self.bundle)?;
        let Sheet { recovery, .. } = settings::sheet_in(bundle.candidate())?;
        ensure!(
            recovery.is_none() == self.no_recovery,
            "either name custodians under `recovery` in appliance.yaml, or give --no-recovery"
        );
        let appliance = self.appliance.connect()?;

        let store = match (self.join, self.empty) {
            (true, _) => StoreSetup::Join,
            (_, true) => StoreSetup::Empty,
            _ => StoreSetup::Create,
        };
        let enrolment = Enrolment { name: self.name.clone(), store, trial_token: self.trial_token };
        let appliance = self.confirm.try_out(&appliance, &Request::Enrol(enrolment), &bundle)?;
        print_line(format_args!("Enrolled {} in fleet {}.", self.name, bundle.manifest().fleet))?;

        let fetch = || {
            let shares: Shares = appliance.request(&Request::Shares)?.receive()?;
            save_shares(&self.shares, &shares.store)
        };
        fetch().context("the shares are not saved; fetch them with `kesbox appliance shares`")
    }
}
