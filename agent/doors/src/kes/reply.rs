//! Successful replies. JSON is compact and ends in a newline, as KES's does.

use std::array::from_fn;
use std::sync::LazyLock;

use axum::body::Body;
use axum::response::Response;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::wire::{KEY_VERSION_HEADER, OPENED_VERSIONS_HEADER};
use crate::codec::push_base64;
pub(super) use crate::codec::{JSON, json, json_line, typed};

pub(super) fn empty() -> Response {
    Response::new(Body::empty())
}

/// For the busy routes. Most keys have few versions, and copying their headers spares hashing them.
pub(super) fn of_version(json: Vec<u8>, version: Option<u32>) -> Response {
    static HEADERS: LazyLock<[HeaderMap; 10]> = LazyLock::new(|| from_fn(|it| headers(it as u32)));
    let Some(version) = version else { return typed(JSON, json) };
    let mut response = Response::new(json.into());
    *response.headers_mut() =
        HEADERS.get(version as usize).map_or_else(|| headers(version), Clone::clone);
    response
}

fn headers(version: u32) -> HeaderMap {
    let mut response = typed(JSON, Body::empty());
    name_version(&mut response, version);
    response.into_parts().0.headers
}

pub(super) fn name_version(response: &mut Response, version: u32) {
    const NAME: HeaderName = HeaderName::from_static(KEY_VERSION_HEADER);
    // Static text has no count of references, over which the cores would contend.
    let digit = "0123456789".get(version as usize..=version as usize);
    response
        .headers_mut()
        .insert(NAME, digit.map_or_else(|| version.into(), HeaderValue::from_static));
}

pub(super) fn name_opened_versions(response: &mut Response, versions: &[u32]) {
    let list = Vec::from_iter(versions.iter().map(u32::to_string)).join(", ");
    response.headers_mut().insert(OPENED_VERSIONS_HEADER, list.try_into().expect("it is plain"));
}

/// An object whose values are all bytes. Base64 needs no escaping, so it is written in place.
pub(super) fn binary(fields: &[(&'static str, &[u8])]) -> Response {
    typed(JSON, binary_json(fields))
}

pub(super) fn binary_json(fields: &[(&'static str, &[u8])]) -> Vec<u8> {
    let mut json = Vec::new();
    push_object(&mut json, fields);
    json.push(b'\n');
    json
}

/// An array of such objects.
pub(super) struct BinaryArray(Vec<u8>);

impl BinaryArray {
    pub(super) fn new() -> Self {
        Self(vec![b'['])
    }

    pub(super) fn push(&mut self, fields: &[(&'static str, &[u8])]) {
        if self.0.len() > 1 {
            self.0.push(b',');
        }
        push_object(&mut self.0, fields);
    }

    pub(super) fn finish(mut self) -> Response {
        self.0.extend_from_slice(b"]\n");
        typed(JSON, self.0)
    }
}

fn push_object(json: &mut Vec<u8>, fields: &[(&'static str, &[u8])]) {
    let encoded_len = |bytes: &[u8]| bytes.len().div_ceil(3) * 4;
    let lengths = fields.iter().map(|(name, bytes)| name.len() + encoded_len(bytes) + 6);
    json.reserve(lengths.sum::<usize>() + 2);
    for (index, (name, bytes)) in fields.iter().enumerate() {
        json.extend_from_slice(if index == 0 { b"{\"" } else { b",\"" });
        json.extend_from_slice(name.as_bytes());
        json.extend_from_slice(b"\":\"");
        push_base64(json, bytes);
        json.push(b'"');
    }
    json.push(b'}');
}
