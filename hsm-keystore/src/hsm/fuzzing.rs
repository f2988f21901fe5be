//! How `tests/fuzz` reaches the private decoders. Each gives back what it read, encoded again.

use std::io::Read;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::record::Record;
use super::{Wrapped, protocol};

pub fn record(bytes: &[u8]) -> Option<Vec<u8>> {
    Record::decode(&Wrapped::from_bytes(bytes.into()))
        .map(|record| record.encode().as_bytes().into())
}

pub fn request(frame: &[u8]) -> Option<Vec<u8>> {
    message::<protocol::Request>(frame)
}

pub fn reply(frame: &[u8]) -> Option<Vec<u8>> {
    message::<protocol::Reply>(frame)
}

fn message<T: Serialize + DeserializeOwned>(mut frame: &[u8]) -> Option<Vec<u8>> {
    let mut inbox = protocol::Inbox::new();
    frame.read(inbox.room()).and_then(|count| inbox.filled(count)).ok()?;
    let (id, message) = inbox.take::<T>().ok()??;
    Some(protocol::frame(id, &message).to_vec())
}
