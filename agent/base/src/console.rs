//! The server's console log on standard error, which `/v1/log/error` also delivers.
//!
//! A thread of its own does the writing, so a stuck terminal or pipe loses lines, not requests.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// The target of the lines that report key changes, which `log.audit` governs.
pub const AUDIT_TARGET: &str = "kesbox::key_changes";

const BACKLOG: usize = 4096;
const MAX_SUBSCRIBERS: usize = 64;
const VERBOSITY: [LevelFilter; 4] =
    [LevelFilter::OFF, LevelFilter::ERROR, LevelFilter::WARN, LevelFilter::INFO];

static ERROR_LEVEL: AtomicU8 = AtomicU8::new(3);
static AUDIT_LEVEL: AtomicU8 = AtomicU8::new(3);
static DELIVERED: AtomicU64 = AtomicU64::new(0);
static SUBSCRIBERS: LazyLock<broadcast::Sender<String>> =
    LazyLock::new(|| broadcast::Sender::new(256));

/// Writes what is still queued when dropped.
pub struct Console(mpsc::SyncSender<Entry>);

enum Entry {
    Line(String),
    Flush(mpsc::Sender<()>),
}

impl Console {
    pub fn install() -> anyhow::Result<Self> {
        let (sender, entries) = mpsc::sync_channel(BACKLOG);
        std::thread::Builder::new().name("kesbox-console".into()).spawn(|| {
            for entry in entries {
                match entry {
                    Entry::Line(line) => drop(std::io::stderr().write_all(line.as_bytes())),
                    Entry::Flush(done) => drop(done),
                }
            }
        })?;
        let subscriber = tracing_subscriber::registry().with(Lines(sender.clone()));
        tracing::subscriber::set_global_default(subscriber)?;
        Ok(Self(sender))
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::channel();
        let _ = self.0.try_send(Entry::Flush(done));
        let _ = flushed.recv_timeout(Duration::from_secs(1));
    }
}

pub fn set_levels(error: LevelFilter, audit: LevelFilter) {
    for (setting, level) in [(&ERROR_LEVEL, error), (&AUDIT_LEVEL, audit)] {
        setting.store(VERBOSITY.iter().filter(|quieter| **quieter < level).count() as u8, Relaxed);
    }
}

/// The lines from now on, less those that report key changes; nothing if too many listen.
pub fn subscribe() -> Option<broadcast::Receiver<String>> {
    (SUBSCRIBERS.receiver_count() < MAX_SUBSCRIBERS).then(|| SUBSCRIBERS.subscribe())
}

/// How many lines have gone to subscribers.
pub fn lines_delivered() -> u64 {
    DELIVERED.load(Relaxed)
}

/// Holds the lines that any client can cause to 100 a second. The audit log has them all.
pub struct LogLimit(Mutex<(Instant, u32)>);

impl Default for LogLimit {
    fn default() -> Self {
        Self(Mutex::new((Instant::now(), 0)))
    }
}

impl LogLimit {
    pub fn allows(&self) -> bool {
        let (since, lines) = &mut *self.0.lock();
        if since.elapsed() >= Duration::from_secs(1) {
            (*since, *lines) = (Instant::now(), 0);
        }
        *lines = lines.saturating_add(1);
        *lines <= 100
    }
}

struct Lines(mpsc::SyncSender<Entry>);

impl<S: Subscriber> Layer<S> for Lines {
    /// Libraries' own debugging could quote a request, so only their warnings pass.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.is_event()
            && (metadata.target().starts_with("kesbox") || *metadata.level() <= Level::WARN)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let level = event.metadata().level();
        let is_audit = event.metadata().target() == AUDIT_TARGET;
        let setting = if is_audit { &AUDIT_LEVEL } else { &ERROR_LEVEL };
        if *level > VERBOSITY[usize::from(setting.load(Relaxed)).min(VERBOSITY.len() - 1)] {
            return;
        }
        let mut line = Pairs(format!("time={:.3} level={level}", Timestamp::now()));
        event.record(&mut line);
        if !is_audit && SUBSCRIBERS.receiver_count() > 0 {
            let _ = SUBSCRIBERS.send(line.0.clone());
            DELIVERED.fetch_add(1, Relaxed);
        }
        let _ = self.0.try_send(Entry::Line(line.0 + "\n"));
    }
}

/// `key=value` pairs, quoted so that no value can forge a pair, a line or a terminal command.
struct Pairs(String);

impl Visit for Pairs {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        let name = if field.name() == "message" { "msg" } else { field.name() };
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"=\\".contains(&byte);
        let _ = if !value.is_empty() && value.bytes().all(is_plain) {
            write!(self.0, " {name}={value}")
        } else {
            write!(self.0, " {name}={value:?}")
        };
    }
}
