//! The three ways in which KES has packaged a ciphertext.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use rmp::decode::{read_array_len, read_bin_len, read_str_len};
use serde::Deserialize;

use super::{Cipher, NotAuthentic};

/// How much longer than its plaintext a new ciphertext is.
pub const OVERHEAD: usize = size_of::<Tag>() + size_of::<Iv>() + size_of::<Nonce>();

pub(super) type Tag = [u8; 16];
pub(super) type Iv = [u8; 16];
pub(super) type Nonce = [u8; 12];

/// A ciphertext taken apart, not yet authenticated.
pub struct Ciphertext<'a> {
    /// Only the legacy forms name their cipher.
    pub(super) label: Option<Cipher>,
    pub(super) body: Cow<'a, [u8]>,
    pub(super) tag: Tag,
    pub(super) iv: Iv,
    pub(super) nonce: Nonce,
}

impl<'a> Ciphertext<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, NotAuthentic> {
        let legacy = match bytes.first() {
            Some(0x95) => Self::message_pack(bytes),
            Some(b'{') => Self::json(bytes),
            _ => None,
        };
        // The current form has no header, so one in 128 begins like a legacy form by chance.
        legacy.or_else(|| Self::current(bytes)).ok_or(NotAuthentic)
    }

    /// `body ‖ tag ‖ iv ‖ nonce`
    fn current(bytes: &'a [u8]) -> Option<Self> {
        let (rest, &nonce) = bytes.split_last_chunk()?;
        let (rest, &iv) = rest.split_last_chunk()?;
        let (body, &tag) = rest.split_last_chunk()?;
        Some(Self { label: None, body: body.into(), tag, iv, nonce })
    }

    /// `[label, key ID, iv, nonce, body ‖ tag]`
    fn message_pack(mut bytes: &'a [u8]) -> Option<Self> {
        read_array_len(&mut bytes).ok()?;
        let label = Cipher::from_label(str::from_utf8(take_text(&mut bytes)?).ok()?)?;
        let _key_id = take_text(&mut bytes)?;
        let iv = take_binary(&mut bytes)?.try_into().ok()?;
        let nonce = take_binary(&mut bytes)?.try_into().ok()?;
        let (body, &tag) = take_binary(&mut bytes)?.split_last_chunk()?;
        bytes.is_empty().then_some(Self { label: Some(label), body: body.into(), tag, iv, nonce })
    }

    fn json(bytes: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Fields {
            aead: String,
            iv: String,
            nonce: String,
            bytes: String,
        }

        let fields: Fields = serde_json::from_slice(bytes).ok()?;
        let label = match fields.aead.as_str() {
            "AES-256-GCM-HMAC-SHA-256" => Cipher::Aes256,
            "ChaCha20Poly1305" => Cipher::ChaCha20,
            _ => return None,
        };
        let decode = |text| BASE64_STANDARD.decode(text).ok();
        let iv = decode(fields.iv)?.try_into().ok()?;
        let nonce = decode(fields.nonce)?.try_into().ok()?;
        let sealed = decode(fields.bytes)?;
        let (body, &tag) = sealed.split_last_chunk()?;
        Some(Self { label: Some(label), body: body.to_vec().into(), tag, iv, nonce })
    }
}

fn take_text<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = read_str_len(bytes).ok()?;
    bytes.split_off(..length as usize)
}

fn take_binary<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = read_bin_len(bytes).ok()?;
    bytes.split_off(..length as usize)
}
