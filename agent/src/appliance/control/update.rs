//! System updates. The boot loader tries a new image once; unless an operator confirms it, the
//! next boot is the old one's.

use std::fs::File;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::remote::Record;
use super::{Caller, Control, receive_bundle, state, trial};
use crate::appliance::channel::Channel;
use crate::appliance::protocol::{Health, Verdict};
use crate::appliance::update::{FILE_LIMIT, KIND, Update};
use crate::appliance::{stored, system};
use crate::audit::Action;

/// Runs in a boot that is on trial, and ends it. It is systemd's, so it works when we do not.
const ROLLBACK: &str = "kesbox-rollback.timer";
/// In memory, so that an update cannot fill the key store's disk.
const STAGING: &str = "/var/tmp";
const ATTEMPT: &str = "update.json";

/// The latest update that was installed.
#[derive(Serialize, Deserialize)]
struct Attempt {
    version: u64,
    /// An agent that lacked its HSM before the update need not have it afterwards.
    agent_was: Health,
}

impl Control {
    pub(super) fn update(&self, caller: &Caller, channel: &mut Channel) -> Result<()> {
        let bundle = receive_bundle(channel)?;
        let turn = self.begin_change()?;
        let verified = self.verify(&bundle, KIND)?;
        let (version, running) = (verified.manifest().version, system::version()?);
        ensure!(
            version > running,
            "image {version} is not newer than image {running}, which is running"
        );
        let update = Update::of_bundle(verified.bundle().candidate())?;
        channel.send(&())?;

        let staging = TempDir::with_prefix_in("kesbox-update-", STAGING)?;
        for name in update.files.keys() {
            channel.receive_stream(File::create_new(staging.path().join(name))?, FILE_LIMIT)?;
        }
        update.require_files_in(staging.path())?;

        let record = Record::of_bundle(Action::Update, caller, &verified)?;
        stored::write(
            &state::path(ATTEMPT),
            &Attempt { version, agent_was: system::settled_health()? },
        )?;
        let sysupdate = || {
            let mut command = Command::new("/usr/lib/systemd/systemd-sysupdate");
            command.arg("--transfer-source").arg(staging.path());
            command
        };
        // Emptying the idle slot first lets an image that was rolled back be tried again.
        let installed = system::run(sysupdate().args(["vacuum", "--instances-max=1"]))
            .and_then(|_| system::run(sysupdate().args(["update", &version.to_string()])));
        record.finish(installed.as_ref().map(drop).map_err(|error| format!("{error:#}")));
        installed?;
        self.reboot_after(channel, &turn)
    }

    pub(super) fn confirm_update(&self, version: u64) -> Result<Verdict> {
        let _turn = self.changing.lock();
        let running = system::version()?;
        if self.is_rebooting.load(Ordering::Relaxed) {
            return Ok(Verdict::NotYet("the appliance is rebooting".into()));
        }
        if running != version {
            return Ok(Verdict::Undone(format!(
                "image {version} did not come up; image {running} is running"
            )));
        }
        if on_trial()?.is_some() {
            if let Some(verdict) = trial::worse_than(self.agent_was()?)? {
                return Ok(verdict);
            }
            system::run(Command::new("/usr/lib/systemd/systemd-bless-boot").arg("good"))?;
            system::systemctl(&["stop", ROLLBACK])?;
            tracing::info!("image {version} is confirmed");
        }
        Ok(Verdict::Confirmed)
    }

    /// Goes back at once, without waiting for the timer, from an image that is plainly bad.
    pub(super) fn watch_update_trial(&self) {
        let is_bad = || Ok(self.agent_was()? > Health::Down && system::agent()?.has_crashed);
        loop {
            let turn = self.changing.lock();
            let Ok(Some(version)) = on_trial() else { return };
            if is_bad().unwrap_or_else(|_: anyhow::Error| self.state.is_err()) {
                tracing::error!("image {version} does not work; going back to the previous one");
                if self.reboot(&turn).is_ok() {
                    return;
                }
            }
            drop(turn);
            sleep(Duration::from_secs(3));
        }
    }

    /// The version that the appliance went back from, if the latest update failed.
    pub(super) fn rolled_back(&self) -> Result<Option<u64>> {
        let running = system::version()?;
        let attempted =
            stored::read::<Attempt>(&state::path(ATTEMPT))?.map(|attempt| attempt.version);
        Ok(attempted
            .filter(|&version| version > running && !self.is_rebooting.load(Ordering::Relaxed)))
    }

    fn agent_was(&self) -> Result<Health> {
        self.state()?;
        Ok(stored::read::<Attempt>(&state::path(ATTEMPT))?
            .map_or(Health::Up, |attempt| attempt.agent_was))
    }
}

/// The running version, if this boot is on trial.
pub(super) fn on_trial() -> Result<Option<u64>> {
    let state = system::systemctl(&["show", "--value", "--property=ActiveState", ROLLBACK])?;
    (state.trim() == "active").then(system::version).transpose()
}
