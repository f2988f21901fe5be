//! Logging in without ever locking the token: restarts must not spend its few PIN attempts.
//!
//! Each token has a small file that says which PINs it rejected and whether the latest attempts
//! got an answer. It is overwritten in place, so it works on a full disk.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::WorkerPaths;
use crate::hsm::device::Token;
use crate::hsm::error::Fault;
use crate::hsm::{Pin, TokenUri};

const FORMAT: u8 = 1;
/// Within one disk sector, so that a write is never torn.
const FILE_LEN: usize = 512;

/// Finds the token between other workers' logins, during which SoftHSM loses sight of it.
pub fn find_token(paths: &WorkerPaths, uri: &TokenUri) -> Result<Token, Fault> {
    let _turn = take_turn(paths, File::lock_shared)?;
    Token::find(&paths.module, uri)
}

/// Gives a ticket. Shown at a later login, it proves that the same PIN has worked before, so that a
/// long outage in which logins hang leaves no pause behind.
pub fn log_in(
    paths: &WorkerPaths,
    token: &Token,
    pin: &Pin,
    shown_ticket: &[u8],
) -> Result<Vec<u8>, Fault> {
    let _turn = take_turn(paths, File::lock)?;
    let attempt = token.spare_attempt()?;

    // Kept by token, so that a stranger that rejects our PIN does not bar us from our own.
    let file = LockedFile::open(paths, "logins", &[token.label(), token.serial()], File::lock)?;
    let mut record = file.read()?;
    let (label, path) = (token.label(), file.path.display());
    let mark = mark_of(label, pin);
    if record.rejected.contains(&mark) {
        return Err(Fault::Pin(format!(
            "token {label:?} has rejected the PIN in {}, so it is not tried again; correct that \
             file or, if the PIN is right, delete {path}",
            paths.pin_file.display()
        )));
    }
    let ticket = Sha256::new_with_prefix(record.salt).chain_update(pin.expose()).finalize();
    if ticket.as_slice().ct_eq(shown_ticket).into() {
        (record.unanswered, record.verdict_unknown) = (0, false);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
    let pause = record.pause(attempt.follows_wrong_pin);
    if now.abs_diff(record.attempted_at) < pause {
        return Err(Fault::Pin(format!(
            "the last login to token {label:?} got no answer and may have cost a PIN attempt, so \
             the next waits {pause} s; if the PIN is right, delete {path} to try now"
        )));
    }

    // Recorded first: whatever happens during the call, the next start knows of it.
    let unanswered = record.unanswered;
    record.unanswered = unanswered.saturating_add(1);
    (record.verdict_unknown, record.attempted_at) = (true, now);
    file.write(&record)?;
    file.sync()?;
    let outcome = token.log_in(attempt, pin);
    match &outcome {
        Ok(()) => record = LoginRecord { salt: record.salt, ..LoginRecord::default() },
        Err(Fault::Pin(_)) => {
            record.rejected.push(mark);
            (record.unanswered, record.verdict_unknown) = (0, false);
        }
        Err(_) => record.unanswered = unanswered,
    }
    file.write(&record)?;
    file.sync()?;
    match outcome {
        Ok(()) => Ok(ticket.to_vec()),
        Err(Fault::Pin(why)) => Err(Fault::Pin(format!(
            "{why}; it is not tried again, so correct {}{}",
            paths.pin_file.display(),
            pin.hint()
        ))),
        Err(fault) => Err(fault),
    }
}

#[derive(Default, Serialize, Deserialize)]
struct LoginRecord {
    /// Only this file has the salt and only the agent has a ticket, so neither can test a guess.
    salt: [u8; 32],
    /// The marks of the PINs rejected since the last login. Nothing is kept of any other PIN.
    rejected: Vec<u8>,
    /// Logins during which the worker hung or died, since the last verdict on a PIN.
    unanswered: u8,
    /// The latest login ended without a verdict on the PIN.
    verdict_unknown: bool,
    attempted_at: u64,
}

impl LoginRecord {
    /// Seconds to leave between attempts. A right PIN is never barred for good by a crash, and a
    /// wrong one that crashes the library does not race through the token's attempts.
    fn pause(&self, token_saw_wrong_pin: bool) -> u64 {
        match self.unanswered {
            4.. => 600,
            _ if self.verdict_unknown && token_saw_wrong_pin => 600,
            3 => 60,
            2 => 5,
            _ => 0,
        }
    }
}

/// One byte. It tells a corrected PIN from the rejected one 255 times in 256, but cannot confirm
/// a guess: a rejected PIN is often a slip away from the right one, or right for another token.
fn mark_of(token_label: &str, pin: &Pin) -> u8 {
    let hash = Sha256::new_with_prefix(b"kesbox rejected pin\0").chain_update(token_label);
    hash.chain_update([0]).chain_update(pin.expose()).finalize()[0]
}

type Lock = fn(&File) -> io::Result<()>;

fn take_turn(paths: &WorkerPaths, lock: Lock) -> Result<LockedFile, Fault> {
    LockedFile::open(paths, "lock", &[paths.module.as_os_str().as_bytes()], lock)
}

struct LockedFile {
    file: File,
    path: PathBuf,
}

impl LockedFile {
    fn open(
        paths: &WorkerPaths,
        kind: &str,
        subject: &[impl AsRef<[u8]>],
        lock: Lock,
    ) -> Result<Self, Fault> {
        let folder = paths.state_dir.join("hsm");
        let hash = subject
            .iter()
            .fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0]));
        let path = folder.join(format!("{kind}-{}", hex::encode(&hash.finalize()[..8])));
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let mut options = File::options();
            let file = options.read(true).write(true).create(true).mode(0o600).open(&path)?;
            lock(&file)?;
            Ok(file)
        };
        let file = open().map_err(|error| unusable(&path, &error))?;
        Ok(Self { file, path })
    }

    fn read(&self) -> Result<LoginRecord, Fault> {
        let mut bytes = Vec::new();
        let read = (&self.file).take(FILE_LEN as u64).read_to_end(&mut bytes);
        if read.map_err(|error| unusable(&self.path, &error))? == 0 {
            return Ok(LoginRecord { salt: crate::crypto::random(), ..LoginRecord::default() });
        }
        (bytes.strip_prefix(&[FORMAT]).filter(|_| bytes.len() == FILE_LEN))
            .and_then(|body| postcard::from_bytes(body).ok())
            .ok_or_else(|| {
                Fault::Pin(format!(
                    "the record of login attempts is damaged; make sure that the PIN is right, \
                     then delete {}",
                    self.path.display()
                ))
            })
    }

    fn write(&self, record: &LoginRecord) -> Result<(), Fault> {
        let mut bytes = [0; FILE_LEN];
        bytes[0] = FORMAT;
        postcard::to_slice(record, &mut bytes[1..]).expect("there are only 256 marks");
        self.file.write_all_at(&bytes, 0).map_err(|error| unusable(&self.path, &error))
    }

    /// Also syncs the folders above, which may be as new as the file.
    fn sync(&self) -> Result<(), Fault> {
        (self.path.ancestors().take(3))
            .filter(|path| !path.as_os_str().is_empty())
            .try_for_each(|path| File::open(path)?.sync_all())
            .map_err(|error| unusable(&self.path, &error))
    }
}

fn unusable(path: &Path, error: &io::Error) -> Fault {
    Fault::Misconfigured(format!("cannot record the HSM login in {}: {error}", path.display()))
}
