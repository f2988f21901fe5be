//! Request counts. Each core writes only its own, so cores share no cache line.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use kesbox_policy::Operation;

/// Upper bounds in microseconds. Those from 10 ms up are KES's.
pub const BOUNDS: [u64; 16] = [
    25, 100, 250, 1_000, 2_500, 5_000, 10_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    1_500_000, 3_000_000, 5_000_000, 10_000_000,
];
/// One for each operation, and one for paths that name none.
const ROUTES: usize = Operation::ALL.len() + 1;
const STATUSES: [u16; 17] =
    [200, 400, 403, 404, 204, 307, 405, 406, 409, 413, 429, 499, 501, 502, 503, 504, 500];

pub struct RequestMetrics(Vec<Arc<CoreMetrics>>);

#[repr(align(128))]
pub struct CoreMetrics {
    begun: Count,
    ended: Count,
    open_connections: Count,
    failed_connections: Count,
    routes: [RouteCounts; ROUTES],
}

#[derive(Default)]
struct RouteCounts {
    nanoseconds: Count,
    by_duration: [Count; BOUNDS.len() + 1],
    by_status: [Count; STATUSES.len()],
}

/// Has one writer, so it needs no locked instruction.
#[derive(Default)]
struct Count(AtomicU64);

/// The sum over all cores, for one route or several.
#[derive(Default)]
pub struct Totals {
    pub seconds: f64,
    /// How many took at most each of [`BOUNDS`], and not less than the one before.
    pub by_duration: [u64; BOUNDS.len() + 1],
    pub by_status: BTreeMap<u16, u64>,
}

impl RequestMetrics {
    pub fn new(cores: usize) -> Self {
        let core = || CoreMetrics {
            begun: Count::default(),
            ended: Count::default(),
            open_connections: Count::default(),
            failed_connections: Count::default(),
            routes: std::array::from_fn(|_| RouteCounts::default()),
        };
        Self((0..cores).map(|_| Arc::new(core())).collect())
    }

    pub fn cores(&self) -> &[Arc<CoreMetrics>] {
        &self.0
    }

    /// Requests in progress, less the one that asks.
    pub fn active(&self) -> u64 {
        let ended = self.sum(|core| &core.ended);
        self.sum(|core| &core.begun).saturating_sub(ended + 1)
    }

    pub fn open_connections(&self) -> u64 {
        self.sum(|core| &core.open_connections)
    }

    pub fn failed_connections(&self) -> u64 {
        self.sum(|core| &core.failed_connections)
    }

    pub fn totals(&self, routes: impl IntoIterator<Item = Option<Operation>>) -> Totals {
        let mut totals = Totals::default();
        for index in routes.into_iter().map(route_index) {
            totals.seconds += self.sum(|core| &core.routes[index].nanoseconds) as f64 / 1e9;
            for (bucket, total) in totals.by_duration.iter_mut().enumerate() {
                *total += self.sum(|core| &core.routes[index].by_duration[bucket]);
            }
            for (position, status) in STATUSES.into_iter().enumerate() {
                let count = self.sum(|core| &core.routes[index].by_status[position]);
                if count > 0 {
                    *totals.by_status.entry(status).or_default() += count;
                }
            }
        }
        totals
    }

    fn sum(&self, count: impl Fn(&CoreMetrics) -> &Count) -> u64 {
        self.0.iter().map(|core| count(core).0.load(Relaxed)).sum()
    }
}

impl CoreMetrics {
    pub fn begin_request(&self) {
        self.begun.add(1);
    }

    pub fn end_request(&self, operation: Option<Operation>, status: u16, duration: Duration) {
        let (route, nanoseconds) =
            (&self.routes[route_index(operation)], duration.as_nanos() as u64);
        let bucket = BOUNDS.iter().position(|bound| nanoseconds <= bound * 1000);
        // A Transit client may choose any status for a batch that partly fails.
        let place = |status| STATUSES.iter().position(|known| *known == status);
        let position = place(status).or_else(|| place(status / 100 * 100));
        route.nanoseconds.add(nanoseconds);
        route.by_duration[bucket.unwrap_or(BOUNDS.len())].add(1);
        route.by_status[position.unwrap_or(STATUSES.len() - 1)].add(1);
        self.ended.add(1);
    }

    /// Counts a connection until the value is dropped.
    pub fn open_connection(self: &Arc<Self>) -> impl Drop + use<> {
        struct Open(Arc<CoreMetrics>);
        impl Drop for Open {
            fn drop(&mut self) {
                self.0.open_connections.add(1_u64.wrapping_neg());
            }
        }
        self.open_connections.add(1);
        Open(self.clone())
    }

    pub fn count_failed_connection(&self) {
        self.failed_connections.add(1);
    }
}

impl Count {
    fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

fn route_index(operation: Option<Operation>) -> usize {
    operation.map_or(ROUTES - 1, |operation| operation as usize)
}
