//! The appliance's account of itself.

use anyhow::Result;
use jiff::Timestamp;
use nix::sys::statvfs::statvfs;

use super::Control;
use crate::appliance::protocol::{SettingsStatus, Status};
use crate::appliance::{STATE, system};

impl Control {
    pub(super) fn status(&self) -> Result<Status> {
        let (view, agent, disk) = (self.view(), system::agent()?, statvfs(STATE)?);
        let state = self.state.as_ref().ok();
        Ok(Status {
            locked: self.state.as_ref().err().cloned(),
            settings: view.confirmed.map(|settings| SettingsStatus {
                name: settings.content.name.clone(),
                fleet: settings.sheet.fleet.clone(),
                version: settings.sheet.version,
                digest: settings.content.digest,
            }),
            on_trial: self.on_trial()?,
            settings_undone: view.undone,
            disk_recovery_fault: view.disk_recovery_fault,
            disk_binding_fault: view.disk_binding_fault,
            version: system::version()?,
            rolled_back: self.rolled_back()?,
            agent: agent.health,
            agent_says: agent.says,
            failed_units: system::failed_units()?,
            addresses: system::addresses()?,
            time: Timestamp::now(),
            time_synchronised: std::fs::exists("/run/systemd/timesync/synchronized")?,
            free_bytes: state.map_or(0, |_| disk.blocks_available() * disk.fragment_size()),
            sealing_key: state.map(|state| state.sealing_key.recipient()),
        })
    }
}
