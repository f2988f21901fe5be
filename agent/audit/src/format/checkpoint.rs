//! The HSM's signature over the heads of all chains.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::format_time;
use super::{Chain, Position};

#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(flatten)]
    pub position: Position,
    /// A P-256 SubjectPublicKeyInfo, in base64.
    pub public_key: String,
    /// r ‖ s, in base64.
    pub signature: String,
    /// What the node calls itself. The next checkpoint covers it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub host: String,
}

impl Checkpoint {
    pub fn new(position: Position, public_key: &[u8], signature: &[u8], host: &str) -> Self {
        let [public_key, signature] = [public_key, signature].map(|b| BASE64_STANDARD.encode(b));
        Self { position, public_key, signature, host: host.to_owned() }
    }

    /// Whether the signature is by the key that the checkpoint names. Trust is the caller's matter.
    pub fn is_consistent(&self, time: Timestamp) -> bool {
        let decoded = [&self.public_key, &self.signature].map(|text| BASE64_STANDARD.decode(text));
        let [Ok(public_key), Ok(signature)] = decoded else { return false };
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, public_key)
            .verify(statement(time, &self.position).as_bytes(), &signature)
            .is_ok()
    }
}

/// The text whose SHA-256 is signed.
pub fn statement(time: Timestamp, position: &Position) -> String {
    let mut text = format!("kesbox audit checkpoint 1\n{}\n{}\n", position.log, format_time(time));
    for chain in Chain::ALL {
        let head = position.heads[chain];
        text += &format!("{chain} {} {}\n", head.batch, hex::encode(head.hash));
    }
    text
}
