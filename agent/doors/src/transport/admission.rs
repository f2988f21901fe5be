//! Bounds on open connections. Clients that no policy names compete only with each other.

use std::net::IpAddr;

use anyhow::Context;
use kesbox_policy::Identity;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::fair_limit::{FairLimit, Seat};

const HANDSHAKES: usize = 1024;
const STRANGERS: usize = 512;
const CLIENTS: usize = 16_384;
/// Kept for the store, the audit log and the HSM worker, however many clients call.
const RESERVED_FILES: usize = 128;

pub(crate) struct Admission {
    pub(super) handshakes: FairLimit<IpAddr>,
    /// Connections whose identity is not root and has no policy.
    strangers: FairLimit<Holder>,
    clients: FairLimit<Holder>,
}

/// Whose share a connection counts towards. Strangers can make up any number of identities.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Holder {
    Client(Identity),
    Stranger(IpAddr),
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
        })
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
