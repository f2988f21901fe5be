//! Successful replies. JSON is compact and ends in a newline, as KES's does.

use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue};
use serde::Serialize;

use super::fields::BASE64;
use super::wire::{KEY_VERSION_HEADER, OPENED_VERSIONS_HEADER};

pub(super) const JSON: &str = "application/json";

pub(super) fn empty() -> Response {
    Response::new(Body::empty())
}

pub(super) fn typed(media_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

pub(super) fn name_version(response: &mut Response, version: u32) {
    const NAME: HeaderName = HeaderName::from_static(KEY_VERSION_HEADER);
    // Most keys have few versions, whose numbers then need no allocation.
    let digit = "0123456789".get(version as usize..=version as usize);
    response
        .headers_mut()
        .insert(NAME, digit.map_or_else(|| version.into(), HeaderValue::from_static));
}

pub(super) fn name_opened_versions(response: &mut Response, versions: &[u32]) {
    let list = Vec::from_iter(versions.iter().map(u32::to_string)).join(", ");
    response.headers_mut().insert(OPENED_VERSIONS_HEADER, list.try_into().expect("it is plain"));
}

pub(super) fn json(value: &impl Serialize) -> Response {
    typed(JSON, json_line(value))
}

pub(super) fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("wire types have only strings for keys");
    line.push(b'\n');
    line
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
        let start = json.len();
        json.resize(start + encoded_len(bytes), 0);
        BASE64.encode_slice(bytes, &mut json[start..]).expect("the room was just made");
        json.push(b'"');
    }
    json.push(b'}');
}
