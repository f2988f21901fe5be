//! What one item of a request asks for: its bytes, and what binds them.

use std::borrow::Cow;

use kesbox_node::gate::transit;

use super::fields::{Fields, Result, decode};

#[derive(Default)]
pub struct Item {
    /// The plaintext, the input, or the ciphertext without its label.
    pub bytes: Vec<u8>,
    /// What the cipher authenticates.
    pub context: Vec<u8>,
    /// The number in the ciphertext's label.
    pub label: u64,
    /// The version that must encrypt, or zero for the current one.
    pub key_version: u64,
}

impl Item {
    pub fn to_encrypt(fields: &mut Fields) -> Result<Self> {
        let bytes = fields.bytes("plaintext")?.ok_or("missing plaintext to encrypt")?;
        Ok(Self { bytes, ..Self::to_generate(fields)? })
    }

    pub fn to_generate(fields: &mut Fields) -> Result<Self> {
        fields.refuse(&["nonce", "convergent_encryption", "padding_scheme"])?;
        let key_version = fields.number("key_version")?;
        Ok(Self { context: context(fields)?, key_version, ..Self::default() })
    }

    pub fn to_open(fields: &mut Fields) -> Result<Self> {
        let text = fields.text("ciphertext")?.filter(|text| !text.is_empty());
        let (label, bytes) = unlabelled(&text.ok_or("missing ciphertext to decrypt")?)?;
        Ok(Self { bytes, label, ..Self::to_generate(fields)? })
    }

    pub fn to_sign(fields: &mut Fields) -> Result<Self> {
        let bytes = fields.bytes("input")?.ok_or("missing input for HMAC")?;
        Ok(Self { bytes, ..Self::default() })
    }

    pub fn check_opened_by(&self, version: u32) -> Result<()> {
        let label = self.label;
        let mislabelled = || format!("invalid ciphertext: version {version} made it, not {label}");
        if label == u64::from(version) { Ok(()) } else { Err(mislabelled().into()) }
    }

    pub fn check_sealed_by(&self, version: u32) -> Result<()> {
        let refusal = || format!("only the latest version encrypts here, which is {version}");
        let is_wanted = self.key_version == 0 || self.key_version == u64::from(version);
        if is_wanted { Ok(()) } else { Err(refusal().into()) }
    }
}

fn context(fields: &mut Fields) -> Result<Vec<u8>> {
    let context = fields.bytes("context")?.unwrap_or_default();
    let associated = fields.bytes("associated_data")?.unwrap_or_default();
    Ok(transit::join(context, &associated))
}

fn unlabelled(text: &str) -> Result<(u64, Vec<u8>)> {
    let invalid = |why| Cow::from(format!("invalid ciphertext: {why}"));
    let rest = text.strip_prefix("vault:v").ok_or_else(|| invalid("no prefix"))?;
    let (label, encoded) = rest.split_once(':').ok_or_else(|| invalid("wrong number of fields"))?;
    let label: u64 = label.parse().map_err(|_| invalid("version number could not be decoded"))?;
    let bytes = decode(encoded).ok_or_else(|| invalid("could not decode base64"))?;
    // Vault once counted from zero.
    Ok((label.max(1), bytes))
}
