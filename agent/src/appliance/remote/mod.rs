//! What an operator would do in a shell, done through the gateway.
//!
//! An operator alone may ask for what holds no secret and changes no key. Everything else is an
//! [`order::Order`] that two people sign. Control decides, and a [`task`] does the work.

mod audit_files;
pub mod kes_keys;
pub mod offer;
pub mod order;
mod report;
pub mod task;

use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::report::Report;
use super::channel::Channel;
use crate::audit::Cursor;

pub const MOST_LOG_LINES: u32 = 100_000;

/// Each is answered with [`Reply`] messages; the comments say what the last one holds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// The journal as data, and nothing.
    Logs { unit: Option<String>, since: Option<Timestamp>, lines: u32 },
    /// The export as data, and an [`Exported`](crate::audit::Exported).
    AuditExport(Option<Cursor>),
    /// A tar archive as data, and nothing.
    AuditFiles,
    /// A [`Report`].
    AuditKey,
    /// The backup as data, if there is one, and a [`Report`].
    Backup,
    /// A [`Report`].
    StoreCheck,
    /// An [`order::Loss`].
    Loss,
    /// Nothing.
    Stop,
    /// An [`offer::SignedOffer`].
    Offer,
    /// Followed by the signed bundle, and answered with nothing once that is accepted. Then
    /// followed by the released shares and the sealed input, and answered with a [`Report`].
    Order,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    /// Keeps the connection alive through hours of rewrapping.
    Working,
    /// A stream follows. It counts only if `Done` comes after it.
    Data,
    Done(T),
}

/// Waits for the end of an operation, and writes any data that comes first to `sink`.
pub fn receive_reply<T: DeserializeOwned>(
    channel: &mut Channel,
    mut sink: impl Write,
    limit: u64,
) -> Result<T> {
    loop {
        match channel.receive()? {
            Reply::Working => {}
            Reply::Data => channel.receive_stream(&mut sink, limit)?,
            Reply::Done(value) => return Ok(value),
        }
    }
}
