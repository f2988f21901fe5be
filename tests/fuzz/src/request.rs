//! A request's path and body. The body's parser must agree with a plain reading by serde_json.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use kesbox_doors::kes::fields::{self, BULK_LIMIT, Binary};
use kesbox_doors::kes::path::corrected;
use kesbox_policy::{Request, is_valid_name};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

const NAMES: [&str; 2] = ["ciphertext", "context"];

type Fields = [Vec<u8>; 2];

pub fn check(input: &[u8]) -> bool {
    check_body(input) | str::from_utf8(input).is_ok_and(check_path)
}

fn check_path(path: &str) -> bool {
    let Some(target) = corrected(path) else { return Request::parse(path).is_some() };
    // The server skips the correction for such a path.
    assert!(!Request::parse(path).is_some_and(|request| is_valid_name(request.argument())));
    assert!(target.starts_with('/') && !target.contains("//"), "{target} may name another host");
    assert_eq!(corrected(&target), None, "the redirects do not end");
    Request::parse(&target).is_some()
}

fn check_body(body: &[u8]) -> bool {
    let bytes = |fields: [Binary; 2]| fields.map(|Binary(bytes)| bytes);
    let single = fields::object(body, NAMES).map(bytes);
    let bulk = fields::array(body, NAMES).ok();
    let bulk = bulk.map(|items| Vec::from_iter(items.into_iter().map(bytes)));

    // As KES does, we read only the first value. Where that is not sound JSON we may be more
    // lenient: names and base64 are not checked for UTF-8, or for raw line breaks.
    let first = || serde_json::Deserializer::from_slice(body);
    if let (Ok(_), Ok(json)) =
        (Value::deserialize(&mut first()), <&RawValue>::deserialize(&mut first()))
    {
        assert_eq!(single, plain_object(json));
        assert_eq!(bulk, plain_array(json));
    }
    single.is_some() || bulk.is_some()
}

fn plain_array(json: &RawValue) -> Option<Vec<Fields>> {
    let items =
        serde_json::from_str::<Option<Vec<&RawValue>>>(json.get()).ok()?.unwrap_or_default();
    (items.len() <= BULK_LIMIT).then(|| items.into_iter().map(plain_object).collect())?
}

fn plain_object(json: &RawValue) -> Option<Fields> {
    let members = serde_json::from_str::<Option<Members>>(json.get()).ok()?.unwrap_or_default();
    let mut fields = Fields::default();
    for (name, value) in members.0 {
        if let Some(index) = NAMES.iter().position(|wanted| *wanted == name.to_ascii_lowercase()) {
            fields[index] = plain_bytes(value)?;
        }
    }
    Some(fields)
}

fn plain_bytes(value: Value) -> Option<Vec<u8>> {
    let as_in_go = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
    match value {
        Value::Null => Some(Vec::new()),
        Value::String(text) => {
            GeneralPurpose::new(&STANDARD, as_in_go).decode(text.replace(['\r', '\n'], "")).ok()
        }
        numbers => serde_json::from_value(numbers).ok(),
    }
}

/// An object's members in their order, repeats included, which a [`Value`] does not keep.
#[derive(Default)]
struct Members(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Members {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Members {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
