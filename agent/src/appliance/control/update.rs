//! System updates. The boot loader tries a new image once; unless an operator confirms it, the
//! next boot is the old one's. Both open the state until one of them is seen to stay.

use std::fs::File;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::callers::Caller;
use super::install::Installer;
use super::running::Record;
use super::{Control, state, trial};
use crate::appliance::channel::Channel;
use crate::appliance::protocol::{Health, Verdict};
use crate::appliance::update::{FILE_LIMIT, KIND, Update};
use crate::appliance::{disk, stored, system};
use crate::audit::{Action, Change};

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
    rollback_is_logged: bool,
}

impl Control {
    pub(super) fn update(&self, caller: &Caller, channel: &mut Channel) -> Result<()> {
        let bundle = channel.receive_bundle()?;
        let turn = self.begin_change(caller)?;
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

        let record = Record::begin(caller.brings(Action::Update, &verified))?;
        let agent_was = system::wait_for_health()?;
        Attempt { version, agent_was, rollback_is_logged: false }.write()?;
        let sysupdate = || {
            let mut command = Command::new("/usr/lib/systemd/systemd-sysupdate");
            command.arg("--transfer-source").arg(staging.path());
            command
        };
        let installed = disk::admit_image(&staging.path().join(format!("kesbox_{version}.efi")))
            // Emptying the idle slot first lets an image that was rolled back be tried again.
            .and_then(|()| system::run(sysupdate().args(["vacuum", "--instances-max=1"])))
            .and_then(|_| system::run(sysupdate().args(["update", &version.to_string()])))
            // What was never installed is not rolled back.
            .inspect_err(|_| drop(std::fs::remove_file(state::path(ATTEMPT))));
        record.finish_as(installed)?;
        self.reboot_after(channel, &turn)
    }

    pub(super) fn confirm_update(&self, caller: &Caller, version: u64) -> Result<Verdict> {
        let turn = self.turn_of(caller)?;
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
            // From here on, only the custodians can open the disk for another boot.
            if let Some(fault) = self.view().disk_recovery_fault {
                return Ok(Verdict::NotYet(fault));
            }
            disk::check_can_shut_out(self.enrolled()?.sheet.recovery.is_some())?;
            let change = Change::new(Action::UpdateConfirm).by(caller.identity);
            let record = Record::begin(change.with("image", version))?;
            let mut bless = Command::new("/usr/lib/systemd/systemd-bless-boot");
            record.finish_as(system::run(bless.arg("good")))?;
            system::systemctl(&["stop", ROLLBACK])?;
            tracing::info!("image {version} is confirmed");
        }
        Ok(self.shut_out_other_images(&turn).map_or(Verdict::Confirmed, Verdict::Undone))
    }

    /// Does nothing during a trial. Each boot calls it, and so finishes what a power cut
    /// interrupted. Returns the fault, which `status` shows too.
    pub(super) fn shut_out_other_images(&self, _turn: &Installer) -> Option<String> {
        let attempt = || match (&self.state, on_trial()?) {
            (Ok(_), None) => disk::shut_out_other_images(),
            _ => Ok(()),
        };
        let fault = attempt().err().map(|error| {
            format!("this image stays, but others may still open the disk: {error:#}")
        });
        fault.iter().for_each(|fault| tracing::error!("{fault}"));
        self.view.lock().disk_binding_fault.clone_from(&fault);
        fault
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
        let failed = Attempt::failed()?.filter(|_| !self.is_rebooting.load(Ordering::Relaxed));
        Ok(failed.map(|attempt| attempt.version))
    }

    /// An image that fails cannot be relied on to say so, so the one that takes over does.
    pub(super) fn record_rollback(&self) -> Result<()> {
        let Some(attempt) = Attempt::failed()?.filter(|attempt| !attempt.rollback_is_logged) else {
            return Ok(());
        };
        let change = Change::new(Action::UpdateRollback).with("image", attempt.version);
        Record::begin(change.with("running", system::version()?))?
            .finish_as(Attempt { rollback_is_logged: true, ..attempt }.write())
    }

    fn agent_was(&self) -> Result<Health> {
        self.state()?;
        Ok(Attempt::read()?.map_or(Health::Up, |attempt| attempt.agent_was))
    }
}

impl Attempt {
    fn read() -> Result<Option<Self>> {
        stored::read(&state::path(ATTEMPT))
    }

    fn failed() -> Result<Option<Self>> {
        let running = system::version()?;
        Ok(Self::read()?.filter(|attempt| attempt.version > running))
    }

    fn write(&self) -> Result<()> {
        stored::write(&state::path(ATTEMPT), self)
    }
}

/// The running version, if this boot is on trial.
pub(super) fn on_trial() -> Result<Option<u64>> {
    let state = system::systemctl(&["show", "--value", "--property=ActiveState", ROLLBACK])?;
    (state.trim() == "active").then(system::version).transpose()
}
