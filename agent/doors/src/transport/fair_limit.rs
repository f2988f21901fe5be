//! Sharing a fixed number of connections among those who want them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A room that always has a seat: when it is full, the holder with the most seats loses its
/// oldest. So those who only hold connections open cannot keep a newcomer out.
pub struct FairLimit<Holder>(Arc<Mutex<Seats<Holder>>>);

pub struct Seat<Holder: Copy + Ord> {
    seats: Arc<Mutex<Seats<Holder>>>,
    holder: Holder,
    arrival: u64,
    evicted: oneshot::Receiver<()>,
}

struct Seats<Holder> {
    by_holder: BTreeMap<Holder, BTreeMap<u64, oneshot::Sender<()>>>,
    occupied: usize,
    capacity: usize,
    arrivals: u64,
}

impl<Holder: Copy + Ord> FairLimit<Holder> {
    pub fn new(capacity: usize) -> Self {
        let seats = Seats { by_holder: BTreeMap::new(), occupied: 0, capacity, arrivals: 0 };
        Self(Arc::new(Mutex::new(seats)))
    }

    pub fn enter(&self, holder: Holder) -> Seat<Holder> {
        let mut seats = self.0.lock();
        if let Some((greediest, oldest)) = seats.next_to_leave() {
            seats.vacate(greediest, oldest);
        }
        let (sender, evicted) = oneshot::channel();
        seats.arrivals += 1;
        seats.occupied += 1;
        let arrival = seats.arrivals;
        seats.by_holder.entry(holder).or_default().insert(arrival, sender);
        Seat { seats: self.0.clone(), holder, arrival, evicted }
    }

    /// Refuses a holder who would only push out a seat of its own.
    pub(super) fn enter_unless_greediest(&self, holder: Holder) -> Option<Seat<Holder>> {
        let greediest = self.0.lock().next_to_leave().map(|(greediest, _)| greediest);
        (greediest != Some(holder)).then(|| self.enter(holder))
    }

    #[cfg(test)]
    fn occupied(&self) -> usize {
        self.0.lock().occupied
    }
}

impl<Holder: Copy + Ord> Seats<Holder> {
    /// The seat that makes way for a newcomer, if one has to.
    fn next_to_leave(&self) -> Option<(Holder, u64)> {
        if self.occupied < self.capacity {
            return None;
        }
        let oldest_of_each = self.by_holder.iter().filter_map(|(holder, held)| {
            Some((Reverse(held.len()), *held.first_key_value()?.0, *holder))
        });
        oldest_of_each.min().map(|(_, arrival, holder)| (holder, arrival))
    }

    fn vacate(&mut self, holder: Holder, arrival: u64) {
        let Some(held) = self.by_holder.get_mut(&holder) else { return };
        self.occupied -= usize::from(held.remove(&arrival).is_some());
        if held.is_empty() {
            self.by_holder.remove(&holder);
        }
    }
}

impl<Holder: Copy + Ord> Seat<Holder> {
    pub async fn evicted(&mut self) {
        let _ = (&mut self.evicted).await;
    }
}

impl<Holder: Copy + Ord> Drop for Seat<Holder> {
    fn drop(&mut self) {
        self.seats.lock().vacate(self.holder, self.arrival);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_full_limit_evicts_the_oldest_seat_of_the_greediest_holder() {
        let limit = FairLimit::new(3);
        let mut seats = ["a", "b", "b", "c"].map(|holder| limit.enter(holder));
        let evicted = seats.each_mut().map(|seat| seat.evicted().now_or_never().is_some());
        assert_eq!(evicted, [false, true, false, false]);
        drop(seats);
        assert_eq!(limit.occupied(), 0);
    }

    #[test]
    fn only_the_greediest_holder_of_a_full_limit_is_refused() {
        let limit = FairLimit::new(3);
        let seats = ["a", "a", "a", "a", "b"].map(|holder| limit.enter_unless_greediest(holder));
        assert_eq!(seats.each_ref().map(Option::is_some), [true, true, true, false, true]);
        assert_eq!(limit.occupied(), 3);
    }
}
