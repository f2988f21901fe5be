//! The part of an appliance that runs as root: it opens the disk, puts settings in force,
//! installs updates and starts everything else.

mod callers;
mod console;
mod enrol;
mod install;
mod remote;
mod running;
mod state;
mod status;
mod trial;
mod update;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kesbox_policy::{Expected, UnverifiedBundle, VerifiedBundle};
use parking_lot::{Mutex, MutexGuard};
use sd_notify::NotifyState;
use zeroize::Zeroizing;

use self::callers::{Caller, Seats};
use self::install::Installer;
use self::remote::Remote;
use self::state::State;
use self::trial::Trial;
use super::channel::Channel;
use super::disk_recovery::{self, SealedDiskKey};
use super::protocol::{Change, Code, Fingerprint, Request};
use super::settings::Settings;
use super::{CONTROL_SOCKET, system};
use crate::console::Console;
use crate::inert::Inert;

const SWEEP_PERIOD: Duration = Duration::from_millis(250);

struct Control {
    /// The encrypted state, or why it is locked.
    state: Result<State, String>,
    fingerprint: Fingerprint,
    code: Code,
    view: Mutex<View>,
    /// Held for the whole of any change, so that they come one at a time.
    changing: Mutex<Installer>,
    is_rebooting: AtomicBool,
    remote: Remote,
}

#[derive(Clone, Default)]
struct View {
    /// Absent until the appliance is enrolled.
    confirmed: Option<Arc<Settings>>,
    /// Kept only in memory, so that a crash or a power cut undoes it too.
    trial: Option<Arc<Trial>>,
    undone: Option<String>,
    disk_recovery_fault: Option<String>,
    disk_binding_fault: Option<String>,
}

/// Brings the appliance up and serves the gateway for ever.
pub fn run() -> Result<()> {
    system::version()?;
    // Without the gateway, the console is the only place where anyone can read this.
    serve().inspect_err(|error| console::show(&format!("kesbox cannot start: {error:#}\n")))
}

fn serve() -> Result<()> {
    kesbox_keystore::secret::harden_process()?;
    let _console = Console::install()?;

    let (state, confirmed) = match State::open() {
        Ok((state, settings)) => (Ok(state), settings.map(Arc::new)),
        Err(error) => {
            tracing::error!("the state stays locked: {error:#}");
            (Err(format!("{error:#}")), None)
        }
    };
    let control = Control {
        fingerprint: state::publish_gateway_key(state.as_ref().ok())?,
        state,
        code: Code::generate(),
        view: Mutex::new(View { confirmed, ..View::default() }),
        changing: Mutex::default(),
        is_rebooting: AtomicBool::new(false),
        remote: Remote::default(),
    };
    let listener = listen()?;
    control.restore(&mut control.changing.lock())?;
    control.shut_out_other_images(&control.changing.lock());
    if let Err(error) = control.record_rollback() {
        tracing::error!("the return from the last update is not in the audit log: {error:#}");
    }
    system::systemctl(&["restart", "--no-block", "kesbox-gateway.service"])?;
    sd_notify::notify(&[NotifyState::Ready])?;

    let (control, seats) = (&control, &Seats::default());
    thread::scope(|scope| {
        scope.spawn(|| console::keep_current(control));
        scope.spawn(|| control.watch_settings_trials());
        scope.spawn(|| control.watch_update_trial());
        scope.spawn(|| {
            loop {
                thread::sleep(SWEEP_PERIOD);
                seats.sweep(|caller| control.admit(caller).is_ok());
            }
        });
        for socket in listener.incoming().flatten() {
            let admitted = Caller::introduced_on(&socket)
                .and_then(|caller| control.admit(&caller).and_then(|()| seats.take(caller)));
            let mut channel = Channel::new(socket);
            match admitted {
                Err(error) => channel.fail(&error),
                Ok(caller) => drop(scope.spawn(move || {
                    if let Err(error) = control.converse(&caller, &mut channel) {
                        tracing::warn!("{}: {}", caller.identity, Inert(format!("{error:#}")));
                        channel.fail(&error);
                    }
                })),
            }
        }
    });
    Ok(())
}

fn listen() -> Result<UnixListener> {
    let _ = fs::remove_file(CONTROL_SOCKET);
    let listener = UnixListener::bind(CONTROL_SOCKET)?;
    let group = system::user("kesbox-gateway")?.gid;
    std::os::unix::fs::chown(CONTROL_SOCKET, None, Some(group.as_raw()))?;
    fs::set_permissions(CONTROL_SOCKET, fs::Permissions::from_mode(0o660))?;
    Ok(listener)
}

impl Control {
    /// Admits the operators of the settings in force or, until there are any, the console's code.
    /// Settings can change while a caller waits, so this is asked again after each wait.
    fn admit(&self, caller: &Caller) -> Result<()> {
        let identity = caller.identity;
        let View { confirmed, trial, .. } = self.view();
        match (trial.as_ref().map(|trial| &trial.settings), &confirmed) {
            (_, None) => ensure!(
                caller.knows(&self.code),
                "this appliance is new or locked; give the one-time code on its console with --code"
            ),
            (Some(settings), _) | (None, Some(settings)) => ensure!(
                settings.sheet.operators.contains(&identity),
                "{identity} is not among the operators of this appliance"
            ),
        }
        Ok(())
    }

    fn converse(&self, caller: &Caller, channel: &mut Channel) -> Result<()> {
        channel.send(&())?;
        let request = caller.request(channel)?;
        self.admit(caller)?;
        if !matches!(request, Request::Status | Request::Confirm(_)) {
            tracing::info!("{} asks: {request:?}", caller.identity);
        }
        match request {
            Request::Status => channel.send(&self.status()?),
            Request::Enrol(enrolment) => self.enrol(caller, enrolment, channel),
            Request::Apply => self.apply(caller, channel),
            Request::Update => self.update(caller, channel),
            Request::Confirm(Change::Settings(digest)) => {
                channel.send(&self.confirm_settings(caller, digest)?)
            }
            Request::Confirm(Change::Update(version)) => {
                channel.send(&self.confirm_update(caller, version)?)
            }
            Request::Shares => channel.send(&self.shares()?),
            Request::Unlock => self.unlock(channel),
            Request::Remote(operation) => self.operate(caller, operation, channel),
            Request::Reboot => self.reboot_after(channel, &*self.turn_of(caller)?),
        }
    }

    fn unlock(&self, channel: &mut Channel) -> Result<()> {
        ensure!(self.state.is_err(), "this appliance is not locked");
        let no_way = "this disk has no custodians; write a new image to it, and enrol that";
        channel.send(&SealedDiskKey::published()?.context(no_way)?)?;
        let key: Zeroizing<String> = channel.receive()?;
        let turn = self.changing.lock();
        disk_recovery::unlock(&key)?;
        self.reboot_after(channel, &turn)
    }

    /// Says "done" first, as the network is about to go.
    fn reboot_after(&self, channel: &mut Channel, turn: &Installer) -> Result<()> {
        let answered = channel.send(&());
        thread::sleep(Duration::from_millis(500));
        self.reboot(turn).and(answered)
    }

    /// Takes the turn as proof that no change is half made.
    fn reboot(&self, _turn: &Installer) -> Result<()> {
        system::systemctl(&[
            "start",
            "--no-block",
            "--job-mode=replace-irreversibly",
            "reboot.target",
        ])?;
        self.is_rebooting.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Waits for the turn to change something. The change before may have removed this caller.
    fn turn_of(&self, caller: &Caller) -> Result<MutexGuard<'_, Installer>> {
        let turn = self.changing.lock();
        self.admit(caller).map(|()| turn)
    }

    /// Also refuses while another change is on trial.
    fn begin_change(&self, caller: &Caller) -> Result<MutexGuard<'_, Installer>> {
        let turn = self.turn_of(caller)?;
        ensure!(!self.is_rebooting.load(Ordering::Relaxed), "the appliance is rebooting");
        match self.on_trial()? {
            None => Ok(turn),
            Some(_) => bail!("another change is on trial; confirm it, or wait until it is undone"),
        }
    }

    fn on_trial(&self) -> Result<Option<Change>> {
        match self.view().trial {
            Some(trial) => Ok(Some(Change::Settings(trial.settings.content.digest))),
            None => Ok(update::on_trial()?.map(Change::Update)),
        }
    }

    /// Checks a bundle against the trust file and the fleet of the confirmed settings.
    fn verify(&self, bundle: &UnverifiedBundle, kind: &str) -> Result<VerifiedBundle> {
        let settings = self.enrolled()?;
        let verified =
            settings.trust.verify(bundle, Expected { kind, fleet: Some(&settings.sheet.fleet) })?;
        let [primary, secondary] =
            verified.attestations().each_ref().map(|by| &by.signature.signer);
        let (version, digest) = (verified.manifest().version, verified.digest());
        tracing::info!("{kind} bundle {version} ({digest}) is signed by {primary} and {secondary}");
        Ok(verified)
    }

    fn enrolled(&self) -> Result<Arc<Settings>> {
        self.state()?;
        self.view().confirmed.context("this appliance is not enrolled yet")
    }

    fn state(&self) -> Result<&State> {
        self.state.as_ref().map_err(|reason| anyhow!("this appliance is locked: {reason}"))
    }

    fn view(&self) -> View {
        self.view.lock().clone()
    }
}
