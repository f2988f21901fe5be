//! The work itself, in a process with the agent's user and sandbox. Root opens no store, HSM or
//! audit log, and parses no backup.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kesbox_jobs::backup::{self, Destination};
use kesbox_jobs::custodians::{self, Appointment};
use kesbox_jobs::recover::Opened;
use kesbox_jobs::store::{self, NamedBackup};
use kesbox_jobs::{Output, Session, Source, audit_log, init, migrate, rewrap, standbys};
use kesbox_keystore::Backup;
use kesbox_keystore::recovery::{Purpose, RecoveryInfo, RecoveryKey, Share};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::kes_keys::Uploaded;
use super::offer::KeyPlaces;
use super::order::{Action, INPUT_LIMIT, Loss, Order};
use super::report::{Report, Transcript};
use super::{Reply, audit_files};
use crate::appliance::channel::Channel;
use crate::appliance::protocol::StoreSetup;
use crate::appliance::settings::{self, CONFIG, Custodians};
use crate::appliance::{AGENT_CONFIG, AGENT_STATE, SHARES};
use crate::audit::{self, Change, ChangeLog, Cursor};
use crate::config::Config;

const HEARTBEAT: Duration = Duration::from_secs(20);

/// Sent as a stream, since a change may hold a whole bundle, and answered with [`Reply`] messages.
#[derive(Serialize, Deserialize)]
pub(in crate::appliance) enum Task {
    /// Answered once the change is logged, and again after control has sent its outcome.
    Record(Change),
    /// Checks the settings in this folder, which are not in force yet.
    CheckConfig(PathBuf),
    /// Creates or joins the store, as the last step of an enrolment.
    SetUp {
        store: StoreSetup,
        fleet: String,
        custodians: Custodians,
    },
    KeyPlaces,
    Loss,
    AuditExport(Option<Cursor>),
    AuditFiles,
    AuditKey,
    StoreCheck,
    Backup,
    /// Followed by the input.
    Order {
        order: Box<Order>,
        fleet: String,
        shares: Vec<Share>,
    },
}

/// Does one task for control, which is at the other end of standard input.
pub fn run() -> Result<()> {
    kesbox_keystore::secret::harden_process()?;
    let mut control = Channel::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    if let Err(error) = perform(&mut control) {
        control.fail(&error);
    }
    Ok(())
}

fn perform(control: &mut Channel) -> Result<()> {
    match serde_json::from_slice(&receive_data(control)?)? {
        Task::Record(change) => record(control, change),
        Task::CheckConfig(folder) => answer(control, || check_config(&folder)),
        Task::SetUp { store, fleet, custodians } => {
            answer(control, || set_up(store, fleet, &custodians))
        }
        Task::KeyPlaces => answer(control, key_places),
        Task::Loss => answer(control, loss),
        Task::AuditExport(cursor) => {
            stream(control, move |out| audit::export(AGENT_STATE.as_ref(), cursor.as_ref(), out))
        }
        Task::AuditFiles => stream(control, |out| audit_files::pack(AGENT_STATE.as_ref(), out)),
        Task::AuditKey => answer(control, || Ok(report(audit_log::show_public_key))),
        Task::StoreCheck => answer(control, || Ok(report(store::check))),
        Task::Backup => send_backup(control),
        Task::Order { order, fleet, shares } => {
            let input = receive_data(control)?;
            answer(control, || Ok(Report::of(|out| carry_out(&order, fleet, input, &shares, out))))
        }
    }
}

fn record(control: &mut Channel, change: Change) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let pending = runtime.block_on(ChangeLog::open(AGENT_STATE.as_ref())?.begin(change))?;
    control.send(&Reply::Done(()))?;
    let outcome: Result<(), String> =
        control.receive().unwrap_or_else(|_| Err("the control service stopped".into()));
    runtime.block_on(pending.finish(&outcome));
    control.send(&Reply::Done(()))
}

/// The folder is a temporary one, so an error names files as the settings' author does.
fn check_config(folder: &Path) -> Result<()> {
    let prefix = format!("{}/", folder.display());
    settings::check_config(&folder.join(CONFIG))
        .map_err(|error| anyhow!(format!("{error:#}").replace(&prefix, "")))
}

/// An earlier attempt may have left a store behind, so each way ends with one that has the
/// custodians whom the signers saw, or with none.
fn set_up(store: StoreSetup, fleet: String, custodians: &Custodians) -> Result<()> {
    let (session, unread) = (session()?, Transcript::default());
    match (store, session.has_joined()?) {
        (StoreSetup::Empty, true) => bail!("an earlier attempt left a store; use --join"),
        (StoreSetup::Empty, false) => return Ok(()),
        (StoreSetup::Join, true) => {}
        (StoreSetup::Join, false) => init::join(&session, &unread)?,
        (StoreSetup::Create, _) => {
            init::create(&session, appointment(fleet, custodians)?.as_ref(), &unread)?;
        }
    }
    custodians.require_hold(custodians::in_force(&session)?.as_ref())
}

fn appointment(
    fleet: String,
    Custodians { keys, threshold }: &Custodians,
) -> Result<Option<Appointment>> {
    let Some(threshold) = *threshold else { return Ok(None) };
    let custodians = keys.iter().map(|key| key.parse()).collect::<Result<_, _>>()?;
    let (names, purpose) = (keys.clone(), Purpose::ApplianceStore { fleet });
    Ok(Some(Appointment { custodians, names, threshold, purpose, folder: SHARES.into() }))
}

fn key_places() -> Result<KeyPlaces> {
    let config = Config::load(AGENT_CONFIG.as_ref())?;
    Ok(KeyPlaces {
        store: config.store.to_string(),
        wrapping_key: config.hsms[0].key.to_string(),
        next_wrapping_key: config.next_hsm.map(|next| next.key.to_string()),
        standby_wrapping_keys: config.hsms[1..].iter().map(|hsm| hsm.key.to_string()).collect(),
    })
}

fn loss() -> Result<Loss> {
    let survey = store::survey(&session()?)?;
    Ok(Loss {
        code: survey.code(),
        count: survey.findings.len(),
        findings: store::first_findings(&survey),
        went_back: survey.went_back,
    })
}

/// For a log, which may be larger than the memory.
fn stream<T: Serialize + Send + 'static>(
    control: &mut Channel,
    write: impl FnOnce(&mut io::PipeWriter) -> Result<T> + Send + 'static,
) -> Result<()> {
    let (reader, mut writer) = io::pipe()?;
    let writing = thread::spawn(move || write(&mut writer));
    control.send(&Reply::<()>::Data)?;
    control.send_stream(reader)?;
    control.send(&Reply::Done(writing.join().expect("it does not panic")?))
}

fn send_backup(control: &mut Channel) -> Result<()> {
    let mut copy = Vec::new();
    let job = |session: &_, out: &dyn Output| {
        backup::take(session, Destination::Download(&mut copy), out)
    };
    let report = patiently(control, || report(job));
    // Even a job that failed may have left a copy.
    if !copy.is_empty() {
        control.send(&Reply::<()>::Data)?;
        control.send_stream(&copy[..])?;
    }
    control.send(&Reply::Done(report))
}

fn carry_out(
    order: &Order,
    fleet: String,
    input: Zeroizing<Vec<u8>>,
    shares: &[Share],
    out: &dyn Output,
) -> Result<()> {
    let (session, named) = (&session()?, &order.appliance.custodians);
    let combine = |info: &RecoveryInfo| Ok(RecoveryKey::combine(info, shares)?);
    match order.action {
        Action::Migrate => {
            named.require_hold(custodians::in_force(session)?.as_ref())?;
            let mut keys = Uploaded::read(&input)?;
            // The operator's machine has judged the source.
            let all = migrate::Selection { is_known_whole: true, ..Default::default() };
            let moved = migrate::run(Some(session), &mut keys, &all, out)?;
            moved.show(&keys, false, out)?;
            moved.expect_complete()
        }
        Action::FinishMove => writeln!(out, "{}", migrate::finish(session)?),
        Action::Rehearse => Opened::new(source_of(order, input)?, combine)?.rehearse(out),
        Action::Recover => {
            let copy = Opened::new(source_of(order, input)?, combine)?;
            copy.rebuild(session, order.accept_damage, out)
        }
        Action::Custodians => {
            custodians::replace(session, combine, appointment(fleet, named)?.as_ref(), out)
        }
        Action::PrepareRewrap => rewrap::prepare(session, out),
        Action::Rewrap => rewrap::run(session, out),
        Action::AddHsm => standbys::add(session, out),
        Action::RemoveHsm => standbys::remove(session, out),
        Action::Restore => store::restore(session, &backup_of(session, order, input)?, out),
        Action::Mend => store::mend(session, Some(&backup_of(session, order, input)?), out),
        Action::Accept => store::accept(session, order.loss.as_ref().map(|loss| &*loss.code), out),
        Action::Upgrade => store::upgrade(session, out),
        Action::NewAuditLog => audit_files::set_aside(AGENT_STATE.as_ref(), out),
        Action::ArchiveAuditLog => {
            audit_log::archive(session, order.archive.as_ref().context("it names no archive")?, out)
        }
    }
}

/// Takes the input, so that a large one is freed before the work begins.
fn source_of(order: &Order, input: Zeroizing<Vec<u8>>) -> Result<Source> {
    let source = Source::of(Backup::read(&input[..])?)?;
    order.require_backup(source.recovery()?).map(|()| source)
}

fn backup_of(session: &Session, order: &Order, input: Zeroizing<Vec<u8>>) -> Result<NamedBackup> {
    let backup = source_of(order, input)?.open_with_hsm(session)?;
    // What a packed copy says on its outside binds nobody.
    order.require_backup(backup.recovery()?)?;
    let gaps = backup.gaps.join("; ");
    ensure!(order.action == Action::Mend || gaps.is_empty(), "{gaps}; nothing has been changed");
    Ok(NamedBackup { backup, name: "the-uploaded-backup".into() })
}

fn session() -> Result<Session> {
    Session::new(AGENT_CONFIG.as_ref())
}

fn report(job: impl FnOnce(&Session, &dyn Output) -> Result<()>) -> Report {
    Report::of(|out| job(&session()?, out))
}

fn receive_data(control: &mut Channel) -> Result<Zeroizing<Vec<u8>>> {
    let mut data = Zeroizing::new(Vec::new());
    control.receive_stream(&mut *data, INPUT_LIMIT)?;
    Ok(data)
}

fn answer<T: Serialize>(control: &mut Channel, work: impl FnOnce() -> Result<T>) -> Result<()> {
    let value = patiently(control, work)?;
    control.send(&Reply::Done(value))
}

/// Does `work` to its end, whether or not anyone still listens to the heartbeat.
fn patiently<T>(control: &mut Channel, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ = control.send(&Reply::<()>::Working);
            }
        });
        let _working = working;
        work()
    })
}
