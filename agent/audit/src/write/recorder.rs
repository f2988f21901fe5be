//! Taking in requests on the core that served them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use zstd::bulk::Compressor;

use super::backlog::Backlog;
use super::line::{Formatter, RequestRecord};
use super::refusals::{Allowance, Allowances, Counts};
use super::subscribers::{CHUNK_SIZE, Subscribers};
use crate::format::batch::Span;
use crate::format::event::COMPRESSION_LEVEL;
use crate::format::{Chain, PerChain};

pub const REQUEST_CHAINS: [Chain; 2] = [Chain::Requests, Chain::Strangers];
/// Text is compressed as soon as there is this much: it is still in the core's cache, the pause
/// is some tens of microseconds, and a slow disk holds back only compressed bytes.
const FRAME_SIZE: usize = 60 << 10;

/// Records requests. Give each core its own, so that its lock is not contended.
pub struct Recorder {
    buffers: Arc<Mutex<Buffers>>,
    intake: Arc<Intake>,
}

impl Recorder {
    /// Never waits for the disk. Call it for every request, also while the log is not writable.
    pub fn record(&self, record: &RequestRecord) {
        let intake = &*self.intake;
        let chain = if record.known { Chain::Requests } else { Chain::Strangers };
        let (identity, micros) = (record.client.identity, record.micros());
        let buffers = &mut *self.buffers.lock();
        let is_counted = match record.known {
            true if record.has_failed() => {
                intake.backlog.is_full() || !buffers.failures.take(identity)
            }
            // The node stopped taking requests before the backlog was full, so uses are few now.
            true => intake.backlog.is_full() && !record.path.starts_with("/v1/key/"),
            false => intake.backlog.is_full() || !intake.strangers.take(),
        };
        let lane = &mut buffers.lanes[chain];
        if is_counted {
            lane.counts.add(record, micros);
            if !record.known {
                return;
            }
        } else {
            buffers.formatter.write(&mut lane.text, record, micros);
            lane.span.merge(Span::one(micros));
            lane.requests += 1;
            if lane.text.len() >= FRAME_SIZE {
                buffers.compress(chain, intake);
            }
        }
        if intake.subscribers.count() > 0 {
            buffers.formatter.write_kes(&mut buffers.live, record, micros);
            if buffers.live.len() >= CHUNK_SIZE {
                intake.subscribers.send(&mut buffers.live);
            }
        }
    }
}

/// What all recorders share.
#[derive(Default)]
pub struct Intake {
    pub backlog: Backlog,
    pub subscribers: Subscribers,
    pub recorded: AtomicU64,
    pub counted: AtomicU64,
    strangers: Allowance,
    recorders: Mutex<Vec<Arc<Mutex<Buffers>>>>,
}

impl Intake {
    pub fn recorder(self: &Arc<Self>) -> Recorder {
        let buffers = Arc::new(Mutex::new(Buffers {
            lanes: PerChain::default(),
            failures: Allowances::default(),
            live: Vec::new(),
            formatter: Formatter::default(),
            compressor: Compressor::new(COMPRESSION_LEVEL).expect("the level is valid"),
            frame: Vec::new(),
        }));
        self.recorders.lock().push(buffers.clone());
        Recorder { buffers, intake: self.clone() }
    }

    /// Moves everything that recorders hold into the backlog, and forgets those that are gone.
    pub fn collect(&self) {
        self.recorders.lock().retain(|buffers| {
            let is_in_use = Arc::strong_count(buffers) > 1;
            let mut buffers = buffers.lock();
            for chain in REQUEST_CHAINS {
                let lane = &mut buffers.lanes[chain];
                self.counted.fetch_add(lane.counts.drain(&mut lane.text, &mut lane.span), Relaxed);
                buffers.compress(chain, self);
            }
            is_in_use
        });
    }

    /// The periodic work that must go on while the disk stalls.
    pub fn tick(&self, period: Duration) {
        self.strangers.refill(period);
        for buffers in self.recorders.lock().iter() {
            let mut buffers = buffers.lock();
            buffers.failures.refill(period);
            self.subscribers.send(&mut buffers.live);
        }
    }
}

struct Buffers {
    lanes: PerChain<Lane>,
    failures: Allowances,
    /// Lines for subscribers.
    live: Vec<u8>,
    formatter: Formatter,
    compressor: Compressor<'static>,
    frame: Vec<u8>,
}

#[derive(Default)]
struct Lane {
    text: Vec<u8>,
    span: Span,
    requests: u64,
    counts: Counts,
}

impl Buffers {
    fn compress(&mut self, chain: Chain, intake: &Intake) {
        let lane = &mut self.lanes[chain];
        if lane.text.is_empty() {
            return;
        }
        self.frame.clear();
        self.frame.reserve(zstd::compress_bound(lane.text.len()));
        self.compressor
            .compress_to_buffer(&lane.text, &mut self.frame)
            .expect("with room for the worst case, only a lack of memory fails");
        lane.text.clear();
        intake.backlog.push(chain, &self.frame, std::mem::take(&mut lane.span));
        intake.recorded.fetch_add(std::mem::take(&mut lane.requests), Relaxed);
    }
}
