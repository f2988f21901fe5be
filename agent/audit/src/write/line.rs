//! The text of a request's record. It is written by hand because every request pays for it.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use kesbox_policy::{Digest, Identity, IssuedClient};

use crate::format::event::{format_time, write_json};

/// Longer than any path that names a key, a policy or an identity.
const PATH_LIMIT: usize = 256;
const METHOD_LIMIT: usize = 16;
const RULE_LIMIT: usize = 1024;

/// Who is on a connection, formatted once for all its requests.
pub struct Client {
    pub(super) identity: Option<Identity>,
    fields: String,
    kes_fields: String,
}

impl Client {
    pub fn new(identity: Option<Identity>, address: IpAddr) -> Self {
        let address = address.to_canonical();
        let quoted = identity.map(|identity| format!("\"{identity}\""));
        let or_null = quoted.as_deref().unwrap_or("null");
        let fields = format!(r#","identity":{or_null},"address":"{address}","method":"#);
        let if_any = quoted.map(|quoted| format!(r#""identity":{quoted},"#)).unwrap_or_default();
        let kes_fields = format!(r#","request":{{"ip":"{address}",{if_any}"path":"#);
        Self { identity, fields, kes_fields }
    }

    /// A client that the rules name by its issuer. Its `key` is on record, and rations nothing.
    pub fn issued(client: &IssuedClient, key: Identity, address: IpAddr) -> Self {
        let mut this = Self::new(Some(client.identity), address);
        let name = serde_json::json!(client.name.as_str());
        let more = format!(r#","client_name":{name},"client_key":"{key}","address":"#);
        this.fields = this.fields.replacen(r#","address":"#, &more, 1);
        this
    }
}

pub struct RequestRecord<'a> {
    pub time: SystemTime,
    pub client: &'a Client,
    /// Whether the client is root or has a policy, and is not blocked.
    pub known: bool,
    /// `None` for KES's.
    pub door: Option<&'a str>,
    pub method: &'a str,
    pub path: &'a str,
    pub status: u16,
    pub duration: Duration,
    /// The key version that encrypted or decrypted.
    pub key_version: Option<u32>,
    /// The versions that decrypted in a rewrap or a bulk call.
    pub opened_versions: &'a [u32],
    pub rule: &'a str,
    pub bundle: Option<&'a Digest>,
}

impl RequestRecord<'_> {
    /// A request that names a version has used the key, whatever came of it afterwards.
    pub(super) fn has_failed(&self) -> bool {
        self.status >= 300 && self.key_version.is_none() && self.opened_versions.is_empty()
    }

    pub(super) fn micros(&self) -> i64 {
        self.time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
    }
}

/// Remembers the text of what seldom changes between requests: the second and the bundle.
#[derive(Default)]
pub struct Formatter {
    second: Option<i64>,
    /// A line up to the decimal point of its time.
    opening: String,
    bundle: Option<Option<Digest>>,
    closing: String,
}

impl Formatter {
    pub fn write(&mut self, out: &mut Vec<u8>, record: &RequestRecord, micros: i64) {
        self.write_opening(out, micros);
        out.extend_from_slice(record.client.fields.as_bytes());
        write_text(out, record.method, METHOD_LIMIT);
        out.extend_from_slice(br#","path":"#);
        write_text(out, record.path, PATH_LIMIT);
        if record.path.len() > PATH_LIMIT {
            write_number(out, br#","path_length":"#, record.path.len() as u64);
        }
        write_number(out, br#","status":"#, record.status.into());
        write_number(out, br#","duration_us":"#, record.duration.as_micros() as u64);
        if let Some(door) = record.door {
            out.extend_from_slice(br#","door":"#);
            write_text(out, door, METHOD_LIMIT);
        }
        if let Some(version) = record.key_version {
            write_number(out, br#","key_version":"#, version.into());
        }
        if !record.opened_versions.is_empty() {
            out.extend_from_slice(br#","opened_versions":"#);
            write_json(out, &record.opened_versions);
        }
        out.extend_from_slice(br#","rule":"#);
        write_text(out, record.rule, RULE_LIMIT);
        if self.bundle.as_ref().map(Option::as_ref) != Some(record.bundle) {
            let digest = record.bundle.map_or("null".into(), |digest| format!("\"{digest}\""));
            self.closing = format!(",\"policy_bundle_sha256\":{digest}}}\n");
            self.bundle = Some(record.bundle.copied());
        }
        out.extend_from_slice(self.closing.as_bytes());
    }

    /// The line that KES's clients expect from `/v1/log/audit`.
    pub fn write_kes(&mut self, out: &mut Vec<u8>, record: &RequestRecord, micros: i64) {
        self.write_opening(out, micros);
        out.extend_from_slice(record.client.kes_fields.as_bytes());
        write_text(out, record.path, PATH_LIMIT);
        write_number(out, br#"},"response":{"code":"#, record.status.into());
        write_number(out, br#","time":"#, record.duration.as_nanos() as u64);
        out.extend_from_slice(b"}}\n");
    }

    fn write_opening(&mut self, out: &mut Vec<u8>, micros: i64) {
        let (second, fraction) = (micros / 1_000_000, micros % 1_000_000);
        if self.second != Some(second) {
            let time = format_time(Timestamp::from_second(second).unwrap_or_default());
            self.opening = format!(r#"{{"time":"{}"#, time.trim_end_matches("000000Z"));
            self.second = Some(second);
        }
        out.extend_from_slice(self.opening.as_bytes());
        // The added million keeps the leading zeros.
        out.extend_from_slice(&itoa::Buffer::new().format(1_000_000 + fraction).as_bytes()[1..]);
        out.extend_from_slice(b"Z\"");
    }
}

fn write_number(out: &mut Vec<u8>, field: &[u8], number: u64) {
    out.extend_from_slice(field);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn write_text(out: &mut Vec<u8>, text: &str, limit: usize) {
    let text = &text[..text.floor_char_boundary(limit)];
    // The last block overlaps the others, so that no bytes are left to be tested one by one.
    let is_plain = match text.as_bytes().last_chunk::<16>() {
        Some(last) => text.as_bytes().as_chunks().0.iter().chain([last]).all(|it| is_plain(it)),
        None => is_plain(text.as_bytes()),
    };
    if is_plain {
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        out.push(b'"');
    } else {
        write_json(out, text);
    }
}

/// With no early exit, the compiler tests many bytes at once.
#[inline(always)]
fn is_plain(bytes: &[u8]) -> bool {
    bytes.iter().fold(true, |plain, &byte| {
        plain & (b' '..=b'~').contains(&byte) & (byte != b'"') & (byte != b'\\')
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_special_character_is_escaped_wherever_it_stands() {
        for (before, after) in (0..40).flat_map(|before| (0..20).map(move |after| (before, after)))
        {
            for special in ["", "\"", "\\", "\n", "\u{7f}", "\u{202e}"] {
                let text = ["a".repeat(before), "b".repeat(after)].join(special);
                let (mut quick, mut thorough) = (Vec::new(), Vec::new());
                write_text(&mut quick, &text, PATH_LIMIT);
                write_json(&mut thorough, &text);
                assert_eq!(quick, thorough, "{text:?}");
            }
        }
    }
}
