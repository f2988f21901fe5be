//! KMS v2's messages, and how gRPC frames them. Fields that the plugin does not use are left out.

use prost::Message;

/// Kubernetes allows 32 KiB of annotations beside a ciphertext and a key ID of 1 KiB each.
pub const LARGEST_MESSAGE: usize = 64 << 10;
/// A flag for compression, and a length.
pub const PREFIX: usize = 5;

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

/// gRPC's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidArgument = 3,
    NotFound = 5,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
}

#[derive(Message)]
pub struct StatusRequest {}

#[derive(Message)]
pub struct StatusResponse {
    #[prost(string, tag = "1")]
    pub version: String,
    #[prost(string, tag = "2")]
    pub healthz: String,
    #[prost(string, tag = "3")]
    pub key_id: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub struct EncryptRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub plaintext: Vec<u8>,
}

#[derive(Message)]
pub struct EncryptResponse {
    #[prost(bytes = "vec", tag = "1")]
    pub ciphertext: Vec<u8>,
    #[prost(string, tag = "2")]
    pub key_id: String,
}

#[derive(Message)]
pub struct DecryptRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub ciphertext: Vec<u8>,
    #[prost(string, tag = "3")]
    pub key_id: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub struct DecryptResponse {
    #[prost(bytes = "vec", tag = "1")]
    pub plaintext: Vec<u8>,
}

impl Code {
    pub fn because(self, message: impl ToString) -> Fault {
        Fault { code: self, message: message.to_string() }
    }
}

pub fn frame(message: &impl Message) -> Vec<u8> {
    let mut body = Vec::with_capacity(PREFIX + message.encoded_len());
    body.push(0);
    body.extend((message.encoded_len() as u32).to_be_bytes());
    message.encode(&mut body).expect("a vector grows");
    body
}

/// Reads a body that holds exactly one message.
pub fn unframe<T: Message + Default>(body: &[u8]) -> Result<T> {
    let invalid = |why| Code::InvalidArgument.because(why);
    let ([is_compressed, length @ ..], message) =
        body.split_first_chunk::<PREFIX>().ok_or_else(|| invalid("the request has no message"))?;
    if *is_compressed != 0 {
        return Err(Code::Unimplemented.because("compression is not supported"));
    }
    if u32::from_be_bytes(*length) as usize != message.len() {
        return Err(invalid("the request is not one whole message"));
    }
    T::decode(message).map_err(|_| invalid("the message is not this method's"))
}
