//! Bounds on connections and their memory. Clients that no policy names compete only with each other.

use std::net::IpAddr;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::Semaphore;

use super::fair_limit::{FairLimit, Seat};
use super::ledger::{Holder, Ledger};
use super::room::Rooms;

const HANDSHAKES: usize = 1024;
const STRANGERS: usize = 512;
const CLIENTS: usize = 16_384;
/// The most bytes of requests and replies for all strangers, for one identity, and for all of them.
const STRANGERS_BYTES: usize = 16 << 20;
const CLIENT_BYTES: usize = 128 << 20;
const CLIENTS_BYTES: usize = 192 << 20;
/// A listing's size is unknown until it is built. Building waits for the store, never for a client.
const LISTINGS_BUILT_AT_ONCE: usize = 4;
/// Kept for the store, the audit log and the HSM worker, however many clients call.
const RESERVED_FILES: usize = 128;

pub(crate) struct Admission {
    pub(super) handshakes: FairLimit<IpAddr>,
    /// Connections whose identity is not root and has no policy.
    strangers: FairLimit<Holder>,
    clients: FairLimit<Holder>,
    strangers_bytes: Ledger,
    clients_bytes: Ledger,
    pub(super) rooms: Rooms,
    pub(crate) listings: Semaphore,
}

impl Admission {
    /// Raises the limit on open files, and shrinks the bounds to fit if it is still too low.
    pub(crate) fn new() -> nix::Result<Self> {
        let wanted = HANDSHAKES + STRANGERS + CLIENTS;
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let available = (most as usize).saturating_sub(RESERVED_FILES).min(wanted);
        let share = |bound: usize| (bound * available / wanted).max(1);
        Ok(Self {
            handshakes: FairLimit::new(share(HANDSHAKES)),
            strangers: FairLimit::new(share(STRANGERS)),
            clients: FairLimit::new(share(CLIENTS)),
            strangers_bytes: Ledger::new(STRANGERS_BYTES, STRANGERS_BYTES),
            clients_bytes: Ledger::new(CLIENT_BYTES, CLIENTS_BYTES),
            rooms: Rooms::new(),
            listings: Semaphore::new(LISTINGS_BUILT_AT_ONCE),
        })
    }

    pub(super) fn ledger_of(&self, holder: Holder) -> &Ledger {
        match holder {
            Holder::Stranger(_) => &self.strangers_bytes,
            Holder::Client(_) => &self.clients_bytes,
        }
    }

    pub(super) fn admit(&self, holder: Holder) -> anyhow::Result<Seat<Holder>> {
        match holder {
            Holder::Stranger(_) => Ok(self.strangers.enter(holder)),
            Holder::Client(identity) => {
                self.clients.enter_unless_greediest(holder).with_context(|| {
                    format!(
                        "the limit on connections is reached, and {identity} has the most of them"
                    )
                })
            }
        }
    }
}
