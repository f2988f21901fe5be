//! The two forms in which KES stores a key: base64 of a protobuf message, and legacy JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use prost::Message;
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, ZeroizeOnDrop, Zeroizing};

use crate::crypto::{Cipher, HmacKey, MasterKey};

/// The longest entry that is read. KES writes about 230 bytes.
pub const MAX_SIZE: usize = 4096;

/// Everything that KES keeps about a key, apart from its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KesKey {
    pub master: MasterKey,
    /// Keys in the legacy form have none.
    pub hmac: Option<HmacKey>,
    pub created_at: Option<Timestamp>,
    pub created_by: Option<String>,
}

/// Why an entry is not a key. No variant quotes the entry, which may hold a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("it is empty")]
    Empty,
    #[error("it is over the limit of {MAX_SIZE} bytes")]
    TooLong,
    #[error("it is neither of KES's key formats (base64 of protobuf, or JSON)")]
    UnknownForm,
    #[error("it is JSON but not a plain KES key (see line {line}, column {column})")]
    Json { line: usize, column: usize },
    #[error("its {0} is missing or is not 32 bytes long")]
    KeyLength(&'static str),
    #[error("its {0} has an unknown algorithm")]
    Algorithm(&'static str),
    #[error("its creation time is not a valid date")]
    Date,
}

pub fn parse(entry: &[u8]) -> Result<KesKey, ParseError> {
    if entry.len() > MAX_SIZE {
        return Err(ParseError::TooLong);
    }
    let entry = entry.strip_prefix("\u{feff}".as_bytes()).unwrap_or(entry).trim_ascii();
    let mut key = match entry.first() {
        None => Err(ParseError::Empty),
        Some(b'{') => parse_json(entry),
        Some(_) => parse_protobuf(entry),
    }?;
    key.created_at.take_if(|time| time.as_second() == GO_ZERO_TIME);
    key.created_by.take_if(|identity| identity.is_empty());
    Ok(key)
}

/// Uses the current form, except for a key without an HMAC key, which only JSON can hold.
pub fn write(key: &KesKey) -> Zeroizing<String> {
    match &key.hmac {
        Some(hmac) => write_protobuf(key, hmac),
        None => write_json(key),
    }
}

/// 0001-01-01T00:00:00Z, which KES writes for "no date".
const GO_ZERO_TIME: i64 = -62_135_596_800;
const MASTER: &str = "master key";
const HMAC: &str = "HMAC key";

#[derive(Message)]
struct ProtoKey {
    #[prost(message, required, tag = "1")]
    master: ProtoSecret,
    #[prost(message, required, tag = "2")]
    hmac: ProtoSecret,
    #[prost(message, optional, tag = "3")]
    created_at: Option<ProtoTime>,
    #[prost(string, tag = "4")]
    created_by: String,
}

#[derive(Message, Zeroize, ZeroizeOnDrop)]
struct ProtoSecret {
    #[prost(bytes = "vec", tag = "1")]
    bytes: Vec<u8>,
    #[prost(uint32, tag = "2")]
    algorithm: u32,
}

#[derive(Message)]
struct ProtoTime {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanoseconds: i32,
}

const PROTO_AES256: u32 = 1;
const PROTO_CHACHA20: u32 = 2;
const PROTO_SHA256: u32 = 1;

fn parse_protobuf(entry: &[u8]) -> Result<KesKey, ParseError> {
    let message = decode_base64(entry).ok_or(ParseError::UnknownForm)?;
    let key = ProtoKey::decode(message.as_slice()).map_err(|_| ParseError::UnknownForm)?;
    let master = key_bytes(&key.master.bytes, MASTER)?;
    let hmac = key_bytes(&key.hmac.bytes, HMAC)?;
    let cipher = match key.master.algorithm {
        PROTO_AES256 => Cipher::Aes256,
        PROTO_CHACHA20 => Cipher::ChaCha20,
        _ => return Err(ParseError::Algorithm(MASTER)),
    };
    if key.hmac.algorithm != PROTO_SHA256 {
        return Err(ParseError::Algorithm(HMAC));
    }
    let created_at = key.created_at.map(|time| Timestamp::new(time.seconds, time.nanoseconds));
    Ok(KesKey {
        master: MasterKey::from_bytes(cipher, master),
        hmac: Some(HmacKey::from_bytes(hmac)),
        created_at: created_at.transpose().map_err(|_| ParseError::Date)?,
        created_by: Some(key.created_by),
    })
}

fn write_protobuf(key: &KesKey, hmac: &HmacKey) -> Zeroizing<String> {
    let algorithm = match key.master.cipher() {
        Cipher::Aes256 | Cipher::Untyped => PROTO_AES256,
        Cipher::ChaCha20 => PROTO_CHACHA20,
    };
    let message = ProtoKey {
        master: ProtoSecret { bytes: key.master.expose().to_vec(), algorithm },
        hmac: ProtoSecret { bytes: hmac.expose().to_vec(), algorithm: PROTO_SHA256 },
        created_at: Some(ProtoTime {
            seconds: key.created_at.map_or(GO_ZERO_TIME, Timestamp::as_second),
            nanoseconds: key.created_at.map_or(0, Timestamp::subsec_nanosecond),
        }),
        created_by: key.created_by.clone().unwrap_or_default(),
    };
    BASE64_STANDARD.encode(Zeroizing::new(message.encode_to_vec())).into()
}

#[derive(Serialize, Deserialize)]
struct JsonKey {
    bytes: Zeroizing<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    algorithm: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    created_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    created_by: Option<String>,
}

fn parse_json(entry: &[u8]) -> Result<KesKey, ParseError> {
    let key: JsonKey = serde_json::from_slice(entry)
        .map_err(|error| ParseError::Json { line: error.line(), column: error.column() })?;
    let cipher = match key.algorithm.as_deref() {
        None | Some("") => Cipher::Untyped,
        Some(label) => Cipher::from_label(label).ok_or(ParseError::Algorithm(MASTER))?,
    };
    let master = decode_base64(key.bytes.as_bytes()).ok_or(ParseError::KeyLength(MASTER))?;
    Ok(KesKey {
        master: MasterKey::from_bytes(cipher, key_bytes(&master, MASTER)?),
        hmac: None,
        created_at: key.created_at,
        created_by: key.created_by,
    })
}

fn write_json(key: &KesKey) -> Zeroizing<String> {
    // The long labels are the ones that every release knows.
    let algorithm = match key.master.cipher() {
        Cipher::Aes256 => Some("AES256-GCM_SHA256"),
        Cipher::ChaCha20 => Some("XCHACHA20-POLY1305"),
        Cipher::Untyped => None,
    };
    let json = JsonKey {
        bytes: BASE64_STANDARD.encode(key.master.expose()).into(),
        algorithm: algorithm.map(String::from),
        created_at: key.created_at,
        created_by: key.created_by.clone(),
    };
    // Sized up front, so that growing leaves no copy of the key behind.
    let mut text = Vec::with_capacity(MAX_SIZE);
    serde_json::to_writer(&mut text, &json).expect("strings always serialise");
    String::from_utf8(text).expect("JSON is UTF-8").into()
}

/// Skips line breaks as KES does, since `base64` and mail programs wrap long lines.
fn decode_base64(text: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    let mut text = Zeroizing::new(text.to_vec());
    text.retain(|byte| !matches!(byte, b'\r' | b'\n'));
    BASE64_STANDARD.decode(&text).ok().map(Zeroizing::new)
}

fn key_bytes<'a>(bytes: &'a [u8], which: &'static str) -> Result<&'a [u8; 32], ParseError> {
    bytes.try_into().map_err(|_| ParseError::KeyLength(which))
}
