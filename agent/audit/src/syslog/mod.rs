//! Sending the log on the disk to a syslog receiver, at least once. No request waits for it.
//!
//! Syslog has no acknowledgement. So a connection is closed in good order every few seconds, which
//! shows that the receiver has read it all, and only then does the cursor move.

mod connection;
mod message;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::ClientConfig;
use serde::{Deserialize, Serialize};

use self::connection::Connection;
use crate::read::export::Cursor;
use crate::read::feed::Feed;

const CURSOR: &str = "syslog.cursor";
const POLL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(2);
const CONNECTION_LIFE: Duration = Duration::from_secs(3);
/// A receiver that fails this soon after reading records may not have stored them yet.
const DOUBT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyslogSettings {
    pub host: String,
    pub port: u16,
    /// Without it, the system's authorities.
    pub ca: Option<PathBuf>,
    /// The node's certificate and key, for a receiver that asks.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SyslogStatus {
    /// The age of the oldest record that the receiver is not known to have.
    pub lag_seconds: u64,
    /// Why the latest attempt failed.
    pub fault: Option<String>,
}

/// Its thread ends when it is dropped. What is unconfirmed then is sent again by the next server.
pub struct Shipper(Arc<Mutex<Progress>>);

#[derive(Default)]
struct Progress {
    behind_since: Option<Timestamp>,
    fault: Option<String>,
}

/// Reads the certificates, for each connection, so that a renewal needs no restart.
pub type Tls = fn(&SyslogSettings) -> Result<ClientConfig>;

impl Shipper {
    pub fn start(folder: &Path, host: &str, settings: &SyslogSettings, tls: Tls) -> Result<Self> {
        tls(settings)?;
        let progress = Arc::default();
        let sender = Sender {
            folder: folder.to_owned(),
            host: host.to_owned(),
            settings: settings.clone(),
            tls,
            progress: Arc::downgrade(&progress),
        };
        std::thread::Builder::new().name("audit-syslog".into()).spawn(move || sender.run())?;
        Ok(Self(progress))
    }

    pub fn status(&self) -> SyslogStatus {
        let progress = self.0.lock();
        let lag =
            progress.behind_since.map(|since| Timestamp::now().duration_since(since).as_secs());
        SyslogStatus { lag_seconds: lag.unwrap_or(0).max(0) as u64, fault: progress.fault.clone() }
    }
}

struct Sender {
    folder: PathBuf,
    host: String,
    settings: SyslogSettings,
    tls: Tls,
    progress: Weak<Mutex<Progress>>,
}

impl Sender {
    fn run(&self) {
        let mut feed = None;
        // The cursor before the last connection that succeeded, and when that ended.
        let mut doubted: Option<(Cursor, Instant)> = None;
        while self.progress.strong_count() > 0 {
            let mut attempt = || -> Result<()> {
                let feed = match &mut feed {
                    Some(feed) => feed,
                    None => feed.insert(self.open_feed()?),
                };
                let (start, started) = (feed.cursor(), Instant::now());
                let has_sent = self.send_some(feed).inspect_err(|_| {
                    let recent = doubted.take().filter(|(_, ended)| started - *ended < DOUBT);
                    feed.rewind(recent.map_or(start, |(before, _)| before));
                })?;
                if has_sent {
                    doubted = Some((start, Instant::now()));
                    feed.cursor().save(&self.folder.join(CURSOR))?;
                    self.update(|progress| *progress = Progress::default());
                }
                Ok(())
            };
            if let Err(error) = attempt() {
                let SyslogSettings { host, port, .. } = &self.settings;
                let fault = format!("the audit log does not reach {host}, port {port}: {error:#}");
                self.update(|progress| {
                    progress.behind_since.get_or_insert_with(Timestamp::now);
                    if progress.fault.replace(fault.clone()).is_none() {
                        tracing::warn!("{fault}");
                    }
                });
                sleep(RETRY);
            }
        }
    }

    fn open_feed(&self) -> Result<Feed> {
        let open =
            |cursor: Option<Cursor>| Feed::open(&self.folder, cursor.as_ref(), Some(&self.host));
        Cursor::read(&self.folder.join(CURSOR)).and_then(open).or_else(|error| {
            let feed = open(None)?;
            tracing::warn!("sending the whole audit log again: {error:#}");
            Ok(feed)
        })
    }

    /// Sends what comes during one connection's life, if there is anything now, and says whether so.
    fn send_some(&self, feed: &mut Feed) -> Result<bool> {
        let mut open: Option<(Connection, Instant)> = None;
        loop {
            let has_moved = feed.round(|entry, json| {
                let (connection, _) = match &mut open {
                    Some(open) => open,
                    None => {
                        let time = entry.time.parse().unwrap_or_else(|_| Timestamp::now());
                        self.update(|progress| {
                            progress.behind_since.get_or_insert(time.min(Timestamp::now()));
                        });
                        let tls = (self.tls)(&self.settings)?;
                        open.insert((Connection::open(&self.settings, tls)?, Instant::now()))
                    }
                };
                message::write(connection.writer(), &self.host, entry, json)
            })?;
            if let Some((connection, _)) = &mut open {
                connection.flush()?;
            }
            if !has_moved {
                sleep(POLL);
            }
            match open.take_if(|(_, opened)| opened.elapsed() >= CONNECTION_LIFE) {
                Some((connection, _)) => {
                    return connection
                        .close()
                        .map(|()| true)
                        .context("it may not have read everything");
                }
                None if open.is_none() => return Ok(false),
                None => {}
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        if let Some(progress) = self.progress.upgrade() {
            change(&mut progress.lock());
        }
    }
}
