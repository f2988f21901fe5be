//! `kesbox appliance status`

use anyhow::Result;

use crate::appliance::client::ApplianceArgs;
use crate::appliance::protocol::{Change, SettingsStatus};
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
        if self.format.json {
            return print_json(&status);
        }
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
