//! New settings are on trial until an operator reaches the appliance through them, and finds the
//! agent no worse than it was.

use std::process::Command;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Digest, Expected};

use super::Control;
use super::callers::Caller;
use super::install::{Installer, Staged};
use super::running::Running;
use crate::appliance::channel::Channel;
use crate::appliance::disk_recovery;
use crate::appliance::protocol::{Enrolment, Health, StoreSetup, Verdict};
use crate::appliance::remote::task::Task;
use crate::appliance::settings::{self, Settings};
use crate::appliance::system::{self, AGENT};
use crate::audit::{Action, Change};
use crate::inert::Inert;

pub(super) struct Trial {
    pub settings: Arc<Settings>,
    purpose: Purpose,
    began: Instant,
}

pub(super) enum Purpose {
    Enrolment(Enrolment),
    Change { agent_was: Health },
}

impl Control {
    pub(super) fn apply(&self, caller: &Caller, channel: &mut Channel) -> Result<()> {
        let bundle = channel.receive_bundle()?;
        let mut turn = self.begin_change(caller)?;
        let current = self.enrolled()?;
        let verified = self.verify(&bundle, settings::KIND)?;
        let (version, in_force) = (verified.manifest().version, current.sheet.version);
        ensure!(
            version > in_force,
            "settings {version} are not newer than settings {in_force}, which are in force; \
             sign a higher version"
        );
        verified.manifest().check_step(in_force)?;
        let (bundle, key) = (verified.bundle(), &self.state()?.sealing_key);
        let settings =
            Settings::of_bundle(bundle.candidate(), &current.content.name, key, Some(&current))?;
        // The only proof that two people can still sign whatever comes next.
        settings.trust.verify(bundle, Expected { kind: settings::KIND, fleet: None }).context(
            "the new trust.json does not accept the bundle that carries it; sign with keys that both trust",
        )?;
        let purpose = Purpose::Change { agent_was: system::wait_for_health()? };
        let change = caller.brings(Action::Settings, &verified);
        self.begin_trial(&mut turn, settings, purpose, change, channel)
    }

    pub(super) fn begin_trial(
        &self,
        turn: &mut Installer,
        settings: Settings,
        purpose: Purpose,
        change: Change,
        channel: &mut Channel,
    ) -> Result<()> {
        self.record_settings(change)?;
        let staged = Staged::checked(&settings)
            // The caller's connection may not outlive the next steps, so it is answered first.
            .and_then(|staged| {
                channel.send(&settings.sheet.confirm_within().as_secs()).map(|()| staged)
            })
            .inspect_err(|error| self.record_settings_outcome(Err(format!("{error:#}"))))?;
        sleep(Duration::from_millis(200));

        let installed = turn.install(staged, Some(&settings)).and_then(|()| match purpose {
            // A restart shows what the next boot would do. After a reload, old connections and
            // files would hide a fault until then.
            Purpose::Change { agent_was: Health::Up | Health::Ready } => restart_agent(),
            Purpose::Change { agent_was: Health::Down } => restart_agent_unwatched(),
            Purpose::Enrolment(_) => Ok(()),
        });
        match installed {
            Ok(()) => {
                let trial = Trial { settings: settings.into(), purpose, began: Instant::now() };
                let mut view = self.view.lock();
                (view.trial, view.undone) = (Some(trial.into()), None);
            }
            Err(error) => drop(self.undo(turn, format!("{error:#}"))),
        }
        Ok(())
    }

    pub(super) fn confirm_settings(&self, caller: &Caller, digest: Digest) -> Result<Verdict> {
        let mut turn = self.turn_of(caller)?;
        let view = self.view();
        let Some(trial) = view.trial.filter(|trial| trial.settings.content.digest == digest) else {
            return Ok(match view.confirmed {
                Some(settings) if settings.content.digest == digest => Verdict::Confirmed,
                _ => {
                    Verdict::Undone(view.undone.unwrap_or("these settings are not on trial".into()))
                }
            });
        };
        if caller.connected < trial.began {
            return Ok(Verdict::NotYet("this connection is older than the settings".into()));
        }
        let ready = match &trial.purpose {
            Purpose::Enrolment(enrolment) => set_up(enrolment, &trial.settings),
            Purpose::Change { agent_was } => match worse_than(*agent_was)? {
                Some(verdict) => return Ok(verdict),
                None => Ok(()),
            },
        };
        let committed = ready
            .and_then(|()| disk_recovery::entrust(&trial.settings))
            .and_then(|()| self.state()?.commit(&trial.settings));
        if let Err(error) = committed {
            return Ok(Verdict::Undone(self.undo(&mut turn, format!("{error:#}"))));
        }
        self.record_settings_outcome(Ok(()));
        tracing::info!(
            "{} confirms settings {} ({digest})",
            caller.identity,
            trial.settings.sheet.version
        );
        let mut view = self.view.lock();
        (view.confirmed, view.trial) = (Some(trial.settings.clone()), None);
        view.disk_recovery_fault = None;
        Ok(Verdict::Confirmed)
    }

    pub(super) fn watch_settings_trials(&self) {
        loop {
            sleep(Duration::from_secs(1));
            let mut turn = self.changing.lock();
            if let Some(trial) = self.view().trial
                && trial.began.elapsed() > trial.settings.sheet.confirm_within()
            {
                let reason = match system::agent() {
                    Ok(agent) if agent.health < Health::Ready => {
                        format!(", and the agent was {}", agent.says)
                    }
                    _ => String::new(),
                };
                self.undo(&mut turn, format!("they were not confirmed in time{reason}"));
            }
        }
    }

    /// Puts the confirmed settings in force, at boot or after a trial.
    pub(super) fn restore(&self, turn: &mut Installer) -> Result<()> {
        let Some(settings) = self.view().confirmed else {
            return turn.install(Staged::new(None)?, None);
        };
        turn.install(Staged::new(Some(&settings))?, Some(&settings))?;
        restart_agent_unwatched()?;
        let fault = disk_recovery::entrust(&settings)
            .err()
            .map(|error| format!("the custodians may be unable to unlock this disk: {error:#}"));
        fault.iter().for_each(|fault| tracing::error!("{fault}"));
        self.view.lock().disk_recovery_fault = fault;
        Ok(())
    }

    fn undo(&self, turn: &mut Installer, reason: String) -> String {
        let reason = format!("the settings were undone: {reason}");
        tracing::error!("{}", Inert(&reason));
        self.record_settings_outcome(Err(reason.clone()));
        if let Err(error) = self.restore(turn) {
            // systemd starts us again, with the confirmed settings.
            eprintln!("Error: cannot restore the settings: {error:#}");
            std::process::exit(1);
        }
        let mut view = self.view.lock();
        (view.trial, view.undone) = (None, Some(reason.clone()));
        reason
    }
}

/// Creates or joins the store, and starts the agent.
fn set_up(enrolment: &Enrolment, settings: &Settings) -> Result<()> {
    let (store, custodians) = (enrolment.store, settings.sheet.custodians());
    Running::start(&Task::SetUp { store, fleet: settings.sheet.fleet.clone(), custodians })?
        .end()?;
    if store == StoreSetup::Empty {
        return Ok(());
    }
    // SoftHSM does not sync the wrapping key that it has just made.
    nix::unistd::sync();
    restart_agent()
}

/// Why a change cannot be confirmed yet, if the agent has not caught up with what it was.
pub(super) fn worse_than(was: Health) -> Result<Option<Verdict>> {
    let agent = system::agent()?;
    Ok((agent.health < was).then(|| Verdict::NotYet(format!("the agent is {}", agent.says))))
}

fn restart_agent() -> Result<()> {
    if system::systemctl(&["restart", AGENT]).is_ok() {
        return Ok(());
    }
    let last_words = ["--lines=3", "--output=cat", &format!("_SYSTEMD_UNIT={AGENT}")];
    system::run(Command::new("journalctl").arg("--sync"))?;
    anyhow::bail!(
        "the agent does not start:\n{}",
        system::run(Command::new("journalctl").args(last_words))?.trim()
    )
}

fn restart_agent_unwatched() -> Result<()> {
    system::systemctl(&["restart", "--no-block", AGENT]).map(drop)
}
