//! What an appliance's console shows, for people to copy by hand.

use std::fmt;
use std::str::FromStr;

use kesbox_policy::{Digest, Identity};

/// The first 128 bits of the identity of an appliance's certificate: few enough to copy by hand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint([u8; 16]);

/// What the console shows while no operator is known: 80 random bits, new at each boot.
#[derive(Clone, Copy)]
pub struct Code([u8; 10]);

impl Fingerprint {
    pub fn of(identity: &Identity) -> Self {
        Self(std::array::from_fn(|index| identity.as_bytes()[index]))
    }
}

impl Code {
    pub fn generate() -> Self {
        Self(kesbox_keystore::crypto::random())
    }

    /// Comparing digests tells an observer of the timing nothing about the code.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.0)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&grouped(&self.0))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&grouped(&self.0))
    }
}

impl FromStr for Fingerprint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        ungrouped(text).map(Self)
    }
}

impl FromStr for Code {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        ungrouped(text).map(Self)
    }
}

fn grouped(bytes: &[u8]) -> String {
    bytes.chunks(2).map(hex::encode).collect::<Vec<_>>().join("-")
}

fn ungrouped<const N: usize>(text: &str) -> Result<[u8; N], String> {
    let digits: String = text.chars().filter(|&c| c != '-' && !c.is_whitespace()).collect();
    let mut bytes = [0; N];
    hex::decode_to_slice(digits, &mut bytes)
        .map_err(|_| format!("expected {} groups of four hex digits, as on the console", N / 2))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_may_be_typed_in_any_case_and_grouping() {
        let code: Code = "00ab-11cd-22ef-3344-5566".parse().unwrap();
        assert_eq!(code.to_string(), "00ab-11cd-22ef-3344-5566");
        assert_eq!("00AB 11CD 22EF33445566\r\n".parse::<Code>().unwrap().digest(), code.digest());
        assert!("00ab-11cd-22ef-3344".parse::<Code>().is_err());
    }
}
