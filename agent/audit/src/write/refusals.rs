//! Turning a flood of failures into counts.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kesbox_policy::Identity;
use serde_json::json;

use super::line::RequestRecord;
use crate::format::batch::Span;
use crate::format::event;

const BURST: u32 = 2000;
const PER_SECOND: u32 = 100;
/// Anyone can make up identities, so only this many strangers are counted by name between two flushes.
const NAMED_COUNTS: usize = 32;

/// How many more failures may have a line of their own.
pub struct Allowance(AtomicU32);

impl Allowance {
    pub fn take(&self) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    pub fn refill(&self, elapsed: Duration) {
        let earned = (elapsed * PER_SECOND).as_secs() as u32;
        self.0.update(Relaxed, Relaxed, |left| (left + earned).min(BURST));
    }
}

impl Default for Allowance {
    fn default() -> Self {
        Self(AtomicU32::new(BURST))
    }
}

/// The allowance of each known identity that has lately failed. The rules bound their number.
#[derive(Default)]
pub struct Allowances(BTreeMap<Option<Identity>, Allowance>);

impl Allowances {
    pub fn take(&mut self, identity: Option<Identity>) -> bool {
        self.0.entry(identity).or_default().take()
    }

    pub fn refill(&mut self, elapsed: Duration) {
        self.0.retain(|_, allowance| {
            allowance.refill(elapsed);
            allowance.0.load(Relaxed) < BURST
        });
    }
}

/// Requests without a line of their own, by identity and status.
#[derive(Default)]
pub struct Counts(BTreeMap<(Option<Identity>, u16), Span>);

impl Counts {
    pub fn add(&mut self, record: &RequestRecord, micros: i64) {
        let (identity, status) = (record.client.identity, record.status);
        let has_room =
            record.known || self.0.len() < NAMED_COUNTS || self.0.contains_key(&(identity, status));
        let identity = identity.filter(|_| has_room);
        self.0.entry((identity, status)).or_default().merge(Span::one(micros));
    }

    /// Writes a line for each count and forgets it. Returns how many requests they stand for.
    pub fn drain(&mut self, out: &mut Vec<u8>, lines: &mut Span) -> u64 {
        let mut total = 0;
        for ((identity, status), span) in std::mem::take(&mut self.0) {
            let (from, until) = span.times().unwrap_or_default();
            let body = json!({
                "identity": identity,
                "status": status,
                "count": span.records,
                "until": event::format_time(until),
            });
            event::write_line(out, from, "counted", &body);
            lines.merge(Span { records: 1, ..span });
            total += span.records;
        }
        total
    }
}
