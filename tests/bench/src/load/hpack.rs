//! HTTP/2 header blocks (RFC 7541).
//!
//! As with Go's client, a connection's first request enters its headers in the server's table,
//! and later ones refer to them. Paths that vary would not fit there, and are spelt out each time.
//! No request has a `content-length`, as with KES's SDK.

use super::Load;

const STATIC_ENTRIES: usize = 61;
const METHOD_POST: u8 = 0x83;
const SCHEME_HTTPS: u8 = 0x87;
const STATUS_200: u8 = 0x88;

const INDEXED: u8 = 0x80;
const LITERAL_TO_INDEX: u8 = 0x40;
const LITERAL: u8 = 0x00;

pub(super) fn first_block(load: &Load, call: usize) -> Vec<u8> {
    let (mut block, constant) = start(load, call);
    constant
        .iter()
        .for_each(|(name, value)| put_literal(&mut block, LITERAL_TO_INDEX, name, value));
    block
}

pub(super) fn later_block(load: &Load, call: usize) -> Vec<u8> {
    let (mut block, constant) = start(load, call);
    block.extend((1..=constant.len()).rev().map(|age| INDEXED | (STATIC_ENTRIES + age) as u8));
    block
}

/// Servers send this status as its static entry, so reading it takes no decoder.
pub(super) fn starts_with_status_200(block: &[u8]) -> bool {
    block.first() == Some(&STATUS_200)
}

/// The start of a block, and the headers still to add, which are the same in every request.
fn start(load: &Load, call: usize) -> (Vec<u8>, Vec<(&'static str, String)>) {
    let (mut block, path) = (vec![METHOD_POST, SCHEME_HTTPS], &load.calls[call].path);
    let mut constant = vec![(":authority", load.endpoint.address.clone())];
    match load.calls.len() {
        1 => constant.push((":path", path.clone())),
        _ => put_literal(&mut block, LITERAL, ":path", path),
    }
    constant.extend(load.endpoint.api.headers());
    (block, constant)
}

fn put_literal(block: &mut Vec<u8>, kind: u8, name: &str, value: &str) {
    block.push(kind);
    for text in [name, value] {
        assert!(text.len() < 127, "{name} is too long for a one-byte length");
        block.push(text.len() as u8);
        block.extend(text.as_bytes());
    }
}
