//! A record as RFC 5424 messages, each after its length as RFC 5425 has it.

use std::io::Write;

use anyhow::Result;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::format::event::write_json;
use crate::read::entry::Entry;

/// The facility "log audit", with the severity "informational".
const PRIORITY: u8 = 13 * 8 + 6;
/// With its header, a message then fits the 8,096 bytes beyond which rsyslog by default cuts it.
const JSON_LIMIT: usize = 7600;
/// A record has no control character, so quoting it at most doubles it.
const PART_SIZE: usize = 3500;

pub fn write(out: &mut impl Write, host: &str, entry: &Entry, json: &[u8]) -> Result<()> {
    let mut send = |kind: &str, json: &[u8]| -> Result<()> {
        let header = format!("<{PRIORITY}>1 {} {host} kesbox - {kind} - ", entry.time);
        write!(out, "{} {header}", header.len() + json.len())?;
        Ok(out.write_all(json)?)
    };
    let kind = entry.event.unwrap_or("request");
    if json.len() <= JSON_LIMIT {
        return send(kind, json);
    }

    // Mostly a bundle. Its short fields go first, for a SIEM that does not join the parts.
    let (mut parts, mut rest) = (Vec::new(), str::from_utf8(json)?);
    while !rest.is_empty() {
        let part;
        (part, rest) = rest.split_at(rest.floor_char_boundary(PART_SIZE));
        parts.push(part);
    }
    let sha256 = hex::encode(Sha256::digest(json));
    let mut summary: Map<String, Value> = serde_json::from_slice(json)?;
    summary.retain(|_, value| text_of(value).len() <= PART_SIZE / 8);
    summary.extend([("parts".into(), parts.len().into()), ("sha256".into(), json!(sha256))]);
    send(kind, &text_of(&summary.into()))?;
    parts.into_iter().zip(1..).try_for_each(|(text, part)| {
        let fields = json!({"time": entry.time, "event": "part", "sha256": sha256, "part": part, "text": text});
        send("part", &text_of(&fields))
    })
}

fn text_of(value: &Value) -> Vec<u8> {
    let mut text = Vec::new();
    write_json(&mut text, value);
    text
}
