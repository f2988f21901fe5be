//! `kesbox appliance status`

use anyhow::{Result, ensure};

use crate::appliance::client::ApplianceArgs;
use crate::appliance::protocol::{self, Change, Health, SettingsStatus};
use crate::cli::output::{Format, date, print_json};
use crate::files::MIB;

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

impl Status {
    pub fn run(self) -> Result<()> {
        let status = self.appliance.connect()?.status()?;
        let trouble = trouble_in(&status).join(", and ");
        if self.format.json { print_json(&status) } else { self.show(status) }?;
        ensure!(trouble.is_empty(), "the appliance {trouble}");
        Ok(())
    }

    fn show(&self, status: protocol::Status) -> Result<()> {
        let state = match (&status.locked, &status.settings) {
            (Some(reason), _) => format!("locked: {reason}"),
            (None, None) => "not enrolled".to_owned(),
            (None, Some(SettingsStatus { name, fleet, .. })) => format!("{name} in fleet {fleet}"),
        };
        let on_trial = status.on_trial.map(|change| match change {
            Change::Settings(digest) => format!("settings {digest}"),
            Change::Update(version) => format!("image {version}"),
        });
        let clock = if status.time_synchronised { "synchronised" } else { "not synchronised" };
        let addresses: Vec<_> = status.addresses.iter().map(ToString::to_string).collect();
        let rows = [
            ("Appliance", Some(state)),
            ("Image", Some(status.version.to_string())),
            ("Rolled back", status.rolled_back.map(|version| format!("from image {version}"))),
            ("Settings", status.settings.map(|s| format!("{} ({})", s.version, s.digest))),
            ("Undone", status.settings_undone),
            ("Fault", status.disk_recovery_fault),
            ("Fault", status.disk_binding_fault),
            ("On trial", on_trial),
            ("Agent", Some(status.agent_says)),
            ("Failed units", Some(status.failed_units.join(" ")).filter(|units| !units.is_empty())),
            ("Addresses", Some(addresses.join(" "))),
            ("Clock", Some(format!("{}, {clock}", date(status.time)))),
            ("Free space", Some(format!("{} MiB", status.free_bytes / MIB))),
            ("Sealing key", status.sealing_key),
        ];
        let rows: Vec<_> =
            rows.into_iter().filter_map(|(label, value)| Some((label, value?))).collect();
        self.format.rows(&rows)
    }
}

/// One that waits to be enrolled has no key server yet, which is no fault.
fn trouble_in(status: &protocol::Status) -> Vec<&'static str> {
    let all = [
        (status.locked.is_some(), "is locked"),
        (
            status.disk_recovery_fault.is_some() || status.disk_binding_fault.is_some(),
            "has a fault",
        ),
        (!status.failed_units.is_empty(), "has failed units"),
        (status.settings.is_some() && status.agent < Health::Ready, "does not serve keys"),
    ];
    all.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect()
}
