//! Bounds on open connections. Clients that no policy names compete only with each other.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

const HANDSHAKES: usize = 1024;
const STRANGERS: usize = 512;
const CLIENTS: usize = 16_384;
/// Kept for the store, the audit log and the HSM worker, however many clients call.
const RESERVED_FILES: usize = 128;

pub(in crate::server) struct Admission {
    pub(super) handshakes: Lobby,
    /// Connections whose identity is not root and has no policy.
    pub(super) strangers: Lobby,
    clients: Arc<Semaphore>,
    client_limit: usize,
}

impl Admission {
    /// Raises the limit on open files, and shrinks the bounds to fit if it is still too low.
    pub(in crate::server) fn new() -> nix::Result<Self> {
        let wanted = HANDSHAKES + STRANGERS + CLIENTS;
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let available = (most as usize).saturating_sub(RESERVED_FILES).min(wanted);
        let share = |bound: usize| (bound * available / wanted).max(1);
        Ok(Self {
            handshakes: Lobby::new(share(HANDSHAKES)),
            strangers: Lobby::new(share(STRANGERS)),
            clients: Arc::new(Semaphore::new(share(CLIENTS))),
            client_limit: share(CLIENTS),
        })
    }

    pub(super) fn admit_client(&self) -> anyhow::Result<OwnedSemaphorePermit> {
        let permit = self.clients.clone().try_acquire_owned();
        permit.map_err(|_| anyhow::anyhow!("{} clients are connected already", self.client_limit))
    }

    pub(in crate::server) fn open_connections(&self) -> usize {
        self.client_limit - self.clients.available_permits() + self.strangers.0.lock().occupied
    }
}

/// A room that always has a seat: when it is full, the address with the most seats loses its
/// oldest. So those who only hold connections open cannot keep a newcomer out.
pub(crate) struct Lobby(Arc<Mutex<Seats>>);

struct Seats {
    by_address: BTreeMap<IpAddr, BTreeMap<u64, oneshot::Sender<()>>>,
    occupied: usize,
    capacity: usize,
    arrivals: u64,
}

pub(crate) struct Seat {
    seats: Arc<Mutex<Seats>>,
    address: IpAddr,
    arrival: u64,
    evicted: oneshot::Receiver<()>,
}

impl Lobby {
    pub(crate) fn new(capacity: usize) -> Self {
        let seats = Seats { by_address: BTreeMap::new(), occupied: 0, capacity, arrivals: 0 };
        Self(Arc::new(Mutex::new(seats)))
    }

    pub(crate) fn enter(&self, address: IpAddr) -> Seat {
        let mut seats = self.0.lock();
        if seats.occupied == seats.capacity {
            seats.evict();
        }
        let (sender, evicted) = oneshot::channel();
        seats.arrivals += 1;
        seats.occupied += 1;
        let arrival = seats.arrivals;
        seats.by_address.entry(address).or_default().insert(arrival, sender);
        Seat { seats: self.0.clone(), address, arrival, evicted }
    }
}

impl Seats {
    fn evict(&mut self) {
        let oldest_of_each = self.by_address.iter().filter_map(|(address, held)| {
            Some((std::cmp::Reverse(held.len()), *held.first_key_value()?.0, *address))
        });
        if let Some((_, arrival, address)) = oldest_of_each.min() {
            self.vacate(address, arrival);
        }
    }

    fn vacate(&mut self, address: IpAddr, arrival: u64) {
        let Some(held) = self.by_address.get_mut(&address) else { return };
        self.occupied -= usize::from(held.remove(&arrival).is_some());
        if held.is_empty() {
            self.by_address.remove(&address);
        }
    }
}

impl Seat {
    pub(crate) async fn evicted(&mut self) {
        let _ = (&mut self.evicted).await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.lock().vacate(self.address, self.arrival);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_full_lobby_evicts_the_oldest_seat_of_the_greediest_address() {
        let lobby = Lobby::new(3);
        let mut seats: Vec<_> =
            [1, 2, 2, 3].map(|host| lobby.enter(IpAddr::from([127, 0, 0, host]))).into();
        let evicted: Vec<_> =
            seats.iter_mut().map(|seat| seat.evicted().now_or_never().is_some()).collect();
        assert_eq!(evicted, [false, true, false, false]);
        drop(seats);
        assert_eq!(lobby.0.lock().occupied, 0);
    }
}
