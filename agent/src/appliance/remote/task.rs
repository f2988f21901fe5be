//! The work itself, in a process with the agent's user and sandbox. Root opens no store, HSM or
//! audit log, and parses no backup.
//!
//! Where `kesbox` has a command for the job, the task lays out its files and runs that command.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use kesbox_keystore::Keystore;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use zeroize::Zeroizing;

use super::order::{Action, INPUT_LIMIT, KeyPlaces, Loss, Order};
use super::{Reply, Report, kes_keys};
use crate::appliance::channel::Channel;
use crate::appliance::protocol::StoreSetup;
use crate::appliance::settings::{Custodians, File};
use crate::appliance::{AGENT_CONFIG, AGENT_STATE, SHARES, system};
use crate::audit::{self, Change, ChangeLog, Cursor, Exported};
use crate::config::Config;
use crate::session::{Session, runtime};

/// In memory, seen by this unit alone, and removed by systemd however the task ends.
const SCRATCH: &str = "/var/tmp";
const HEARTBEAT: Duration = Duration::from_secs(20);
/// Of a command's output, counted from its end.
const OUTPUT_LIMIT: usize = 256 << 10;
const MOST_FINDINGS: usize = 1000;

/// Sent as a stream, since a change may hold a whole bundle, and answered with [`Reply`] messages.
#[derive(Serialize, Deserialize)]
pub(in crate::appliance) enum Task {
    /// Answered once the change is logged, and again after control has sent its outcome.
    Record(Change),
    /// Enrolment's.
    SetUp {
        store: StoreSetup,
        custodians: Custodians,
    },
    KeyPlaces,
    Loss,
    AuditExport(Option<Cursor>),
    AuditKey,
    StoreCheck,
    Backup,
    /// Followed by the input.
    Order {
        order: Box<Order>,
        shares: Vec<File>,
        one_time_key: Zeroizing<String>,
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
    let task = serde_json::from_slice(&receive_data(control)?)?;
    let scratch = TempDir::new_in(SCRATCH)?;
    env::set_current_dir(&scratch)?;
    match task {
        Task::Record(change) => record(control, change),
        Task::SetUp { store, custodians } => answer(control, || set_up(store, &custodians)),
        Task::KeyPlaces => answer(control, key_places),
        Task::Loss => answer(control, loss),
        Task::AuditExport(cursor) => {
            let exported = export_audit_log(control, cursor)?;
            control.send(&Reply::Done(exported))
        }
        Task::AuditKey => answer(control, || report(&mut kesbox(&["audit", "key"]))),
        Task::StoreCheck => answer(control, || report(&mut kesbox(&["store", "check"]))),
        Task::Backup => backup(control),
        Task::Order { order, shares, one_time_key } => {
            let input = receive_data(control)?;
            answer(control, || carry_out(&order, input, &shares, &one_time_key))
        }
    }
}

fn record(control: &mut Channel, change: Change) -> Result<()> {
    let runtime = runtime()?;
    let pending = runtime.block_on(ChangeLog::open(AGENT_STATE.as_ref())?.begin(change))?;
    control.send(&Reply::Done(()))?;
    let outcome: Result<(), String> =
        control.receive().unwrap_or_else(|_| Err("the control service stopped".into()));
    runtime.block_on(pending.finish(&outcome));
    control.send(&Reply::Done(()))
}

/// An earlier attempt may have left a store behind, so each way ends with one that has the
/// custodians whom the signers saw, or with none.
fn set_up(store: StoreSetup, custodians: &Custodians) -> Result<()> {
    let has_joined = runtime()?.block_on(Keystore::has_joined(AGENT_STATE.as_ref()))?;
    let mut init = kesbox(&["init"]);
    match (store, custodians.threshold) {
        (StoreSetup::Empty, _) if has_joined => {
            bail!("an earlier attempt left a store; use --join")
        }
        (StoreSetup::Empty, _) => return Ok(()),
        (StoreSetup::Join, _) if has_joined => return require_custodians(custodians),
        (StoreSetup::Join, _) => init.arg("--join"),
        (StoreSetup::Create, None) => init.arg("--no-recovery"),
        (StoreSetup::Create, Some(_)) => init.args(custodian_flags(custodians)),
    };
    system::run(&mut init)?;
    require_custodians(custodians)
}

fn custodian_flags(Custodians { keys, threshold }: &Custodians) -> impl Iterator<Item = String> {
    (keys.iter().map(|key| format!("--custodian={key}")))
        .chain(threshold.map(|threshold| format!("--threshold={threshold}")))
        .chain([format!("--shares={SHARES}")])
}

fn key_places() -> Result<KeyPlaces> {
    let config = Config::load(AGENT_CONFIG.as_ref())?;
    Ok(KeyPlaces {
        store: config.store.to_string(),
        wrapping_key: config.hsms[0].key.to_string(),
        next_wrapping_key: config.hsms.get(1).map(|next| next.key.to_string()),
    })
}

fn loss() -> Result<Loss> {
    let session = Session::open(AGENT_CONFIG.as_ref())?;
    let survey = session.block_on(session.keystore.survey())?;
    Ok(Loss {
        code: survey.code(),
        count: survey.findings.len(),
        findings: survey.findings.iter().take(MOST_FINDINGS).map(ToString::to_string).collect(),
        went_back: survey.went_back,
    })
}

/// Streamed, as a log may be larger than the memory.
fn export_audit_log(control: &mut Channel, cursor: Option<Cursor>) -> Result<Exported> {
    let (reader, mut writer) = io::pipe()?;
    let exporting =
        thread::spawn(move || audit::export(AGENT_STATE.as_ref(), cursor.as_ref(), &mut writer));
    control.send(&Reply::<()>::Data)?;
    control.send_stream(reader)?;
    exporting.join().expect("the export does not panic")
}

fn backup(control: &mut Channel) -> Result<()> {
    const FILE: &str = "download";
    let report = patiently(control, || report(&mut kesbox(&["backup", FILE])))?;
    // With a failing HSM or a damaged record the command fails, but leaves a copy worth having.
    if fs::exists(FILE)? {
        control.send(&Reply::<()>::Data)?;
        control.send_stream(fs::File::open(FILE)?)?;
    }
    control.send(&Reply::Done(report))
}

fn carry_out(
    order: &Order,
    input: Zeroizing<Vec<u8>>,
    shares: &[File],
    one_time_key: &str,
) -> Result<Report> {
    const BACKUP: &str = "the-uploaded-backup";
    let mut command = match order.action {
        Action::Migrate => {
            require_custodians(&order.appliance.custodians())?;
            kes_keys::unpack(&input, "uploaded-keys".as_ref())?;
            fs::write("kes.yaml", "keystore: {fs: {path: uploaded-keys}}")?;
            bare_kesbox(&["migrate", "--from", "kes.yaml", "--to", AGENT_CONFIG])
        }
        Action::Rehearse => bare_kesbox(&["recover", "rehearse", "--backup", BACKUP]),
        Action::Recover => {
            let mut command = kesbox(&["recover", "--backup", BACKUP]);
            command.args(order.accept_damage.then_some("--accept-damage"));
            command
        }
        Action::Custodians => {
            let mut command = kesbox(&["recover", "custodians"]);
            command.args(custodian_flags(&order.appliance.custodians()));
            command
        }
        Action::PrepareRewrap => kesbox(&["hsm", "rewrap", "--prepare"]),
        Action::Rewrap => kesbox(&["hsm", "rewrap"]),
        Action::Restore => kesbox(&["store", "restore", BACKUP]),
        Action::Mend => kesbox(&["store", "mend", BACKUP]),
        Action::Accept => {
            let mut command = kesbox(&["store", "accept"]);
            command.args(order.loss.iter().map(|loss| format!("--confirm={}", loss.code)));
            command
        }
        Action::NewAuditLog => return set_audit_log_aside(),
    };
    if order.action.takes_backup() {
        order.require_backup(&input)?;
        fs::write(BACKUP, &*input)?;
    }
    drop(input);
    if order.action.takes_shares() {
        fs::write("one-time.key", one_time_key)?;
        command.arg("--identity=one-time.key");
        for (File(share), number) in shares.iter().zip(1..) {
            let name = format!("uploaded-share-{number}");
            fs::write(&name, share)?;
            command.arg(format!("--share={name}"));
        }
    }
    report(&mut command)
}

fn require_custodians(named: &Custodians) -> Result<()> {
    let session = Session::open(AGENT_CONFIG.as_ref())?;
    // The survey proves that the header is authentic.
    named.require_hold(session.block_on(session.keystore.survey())?.copy.recovery()?.as_ref())
}

fn set_audit_log_aside() -> Result<Report> {
    let state = Path::new(AGENT_STATE);
    let aside = state.join(format!("audit-until-{}", Timestamp::now().as_second()));
    fs::rename(state.join("audit"), &aside).context("cannot move the audit log")?;
    Ok(Report { output: format!("The old audit log is now {}.", aside.display()), error: None })
}

fn kesbox(arguments: &[&str]) -> Command {
    bare_kesbox(&[arguments, &["--config", AGENT_CONFIG]].concat())
}

fn bare_kesbox(arguments: &[&str]) -> Command {
    let mut command = Command::new("/usr/bin/kesbox");
    command.args(arguments);
    command
}

fn report(command: &mut Command) -> Result<Report> {
    let ended = command.output().context("cannot run kesbox")?;
    let tail = |bytes: &[u8]| match bytes.len().saturating_sub(OUTPUT_LIMIT) {
        0 => String::from_utf8_lossy(bytes).into_owned(),
        cut => format!("({cut} bytes left out)\n{}", String::from_utf8_lossy(&bytes[cut..])),
    };
    let said = tail(&ended.stderr);
    let error = (!ended.status.success()).then(|| match said.split_once("Error: ") {
        Some((_, error)) => error.trim().to_owned(),
        None => format!("the command ended with {}: {}", ended.status, said.trim()),
    });
    Ok(Report { output: tail(&ended.stdout), error })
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
