//! Who is connected. No caller may keep the others out, or outlast their own admission.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kesbox_policy::{Identity, VerifiedBundle};
use parking_lot::Mutex;

use crate::appliance::channel::Channel;
use crate::appliance::protocol::{Code, Request};
use crate::audit::{Action, Change};

const SEATS: usize = 16;
const SEATS_FOR_ONE: usize = 4;
const IDLE_TIME: Duration = Duration::from_mins(5);
/// Both count from the connection's start, so that sending slowly does not stretch them.
const REQUEST_TIME: Duration = Duration::from_secs(10);
/// Other changes wait while an update or an order's input comes in.
const UPLOAD_TIME: Duration = Duration::from_mins(30);

pub(super) struct Caller {
    pub identity: Identity,
    pub connected: Instant,
    code_digest: [u8; 32],
    has_asked: AtomicBool,
    socket: UnixStream,
}

/// A caller has a seat until they are dropped.
#[derive(Default)]
pub(super) struct Seats(Mutex<Vec<Weak<Caller>>>);

impl Caller {
    /// Reads what the gateway says of whoever is at the other end.
    pub fn introduced_on(mut socket: &UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(IDLE_TIME))?;
        socket.set_write_timeout(Some(IDLE_TIME))?;
        let (mut identity, mut code_digest) = ([0; 32], [0; 32]);
        socket.read_exact(&mut identity)?;
        socket.read_exact(&mut code_digest)?;
        Ok(Self {
            identity: Identity::from_bytes(identity),
            connected: Instant::now(),
            code_digest,
            has_asked: AtomicBool::new(false),
            socket: socket.try_clone()?,
        })
    }

    pub fn knows(&self, code: &Code) -> bool {
        self.code_digest == *code.digest().as_bytes()
    }

    pub fn request(&self, channel: &mut Channel) -> Result<Request> {
        let request = channel.receive()?;
        self.has_asked.store(true, Ordering::Relaxed);
        Ok(request)
    }

    /// The audit record of a bundle: all of it, its signers, and the operator who brought it.
    pub fn brings(&self, action: Action, bundle: &VerifiedBundle) -> Change {
        Change::of_bundle(action, bundle).by(self.identity)
    }
}

impl Seats {
    pub fn take(&self, caller: Caller) -> Result<Arc<Caller>> {
        let mut seats = self.0.lock();
        seats.retain(|seat| seat.strong_count() > 0);
        let all = seats.iter().filter_map(Weak::upgrade);
        ensure!(
            all.filter(|other| other.identity == caller.identity).count() < SEATS_FOR_ONE,
            "you have {SEATS_FOR_ONE} connections to this appliance already"
        );
        ensure!(seats.len() < SEATS, "{SEATS} operators are connected already");
        let caller = Arc::new(caller);
        seats.push(Arc::downgrade(&caller));
        Ok(caller)
    }

    /// Cuts off those who are no longer admitted. Those whose time is up can send no more, but
    /// still get their answer, as an order may work for hours.
    pub fn sweep(&self, is_admitted: impl Fn(&Caller) -> bool) {
        let callers = Vec::from_iter(self.0.lock().iter().filter_map(Weak::upgrade));
        for caller in callers {
            let has_asked = caller.has_asked.load(Ordering::Relaxed);
            let time = if has_asked { UPLOAD_TIME } else { REQUEST_TIME };
            if !is_admitted(&caller) {
                let _ = caller.socket.shutdown(Shutdown::Both);
            } else if caller.connected.elapsed() > time {
                let _ = caller.socket.shutdown(Shutdown::Read);
            }
        }
    }
}
