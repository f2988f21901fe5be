//! The keys and ciphertexts in `tests/kes-vectors`, which real KES releases made.

use std::path::PathBuf;

use serde_json::Value;

/// One list of `vectors.json`, which must have exactly `count` entries.
pub fn list(name: &str, count: usize) -> Vec<Value> {
    let all: Value = serde_json::from_str(include_str!("../../kes-vectors/vectors.json")).unwrap();
    let list = all[name].as_array().unwrap().clone();
    assert_eq!(list.len(), count, "entries in {name}");
    list
}

/// The KES `fs` store that holds the vectors' keys.
pub fn keystore() -> PathBuf {
    crate::repository().join("tests/kes-vectors/keystore")
}

pub fn text<'a>(vector: &'a Value, field: &str) -> &'a str {
    vector[field].as_str().unwrap_or_else(|| panic!("no {field} in {vector}"))
}

pub fn bytes(vector: &Value, field: &str) -> Vec<u8> {
    crate::unb64(&vector[field])
}
