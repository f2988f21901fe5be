//! Request bodies, read as loosely as Vault reads them.
//!
//! Each field is taken out as it is read, so what is left at the end is what was not understood.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use kesbox_base::inert::excerpt;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use smallvec::SmallVec;

use crate::codec::{BASE64, BULK_LIMIT};

const MOST_FIELDS: usize = 32;

/// The text of Vault's kind of error.
pub type Result<T> = std::result::Result<T, Cow<'static, str>>;

/// One object. A field that is `null` counts as absent, and of two with one name the last counts.
#[derive(Default)]
pub struct Fields<'a>(SmallVec<[(Cow<'a, str>, &'a str); 2]>);

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

struct Batch<'a>(Vec<Fields<'a>>);

impl<'a> Fields<'a> {
    /// No body, and `null`, mean `{}`.
    pub fn parse(body: &'a [u8]) -> Result<Self> {
        if body.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        // Checked once here, it need not be checked for each value.
        let body =
            str::from_utf8(body).map_err(|_| "failed to parse JSON input: it is not UTF-8")?;
        let fields: Option<Self> = serde_json::from_str(body).map_err(unreadable)?;
        Ok(fields.unwrap_or_default())
    }

    /// Numbers and switches are given as they were written.
    pub fn text(&mut self, name: &str) -> Result<Option<Cow<'a, str>>> {
        let Some(json) = self.take(name) else { return Ok(None) };
        match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(plain) if memchr::memchr(b'\\', plain.as_bytes()).is_none() => {
                Ok(Some(plain.into()))
            }
            Some(_) => serde_json::from_str(json).map(Some).map_err(|_| wrong(name, "text")),
            None if json.starts_with(['[', '{']) => Err(wrong(name, "text")),
            None => Ok(Some(json.into())),
        }
    }

    pub fn bytes(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let decoded = self.text(name)?.map(|text| decode(&text));
        decoded
            .map(|bytes| bytes.ok_or_else(|| format!("failed to base64-decode {name}").into()))
            .transpose()
    }

    /// Zero if it is absent or empty.
    pub fn number(&mut self, name: &str) -> Result<u64> {
        let text = self.text(name)?.filter(|text| !text.is_empty());
        text.map_or(Ok(0), |text| text.parse().map_err(|_| wrong(name, "a whole number")))
    }

    pub fn switch(&mut self, name: &str) -> Result<Option<bool>> {
        match self.text(name)?.as_deref() {
            None | Some("") => Ok(None),
            Some("true" | "True" | "TRUE" | "t" | "T" | "1") => Ok(Some(true)),
            Some("false" | "False" | "FALSE" | "f" | "F" | "0") => Ok(Some(false)),
            Some(_) => Err(wrong(name, "true or false")),
        }
    }

    pub fn batch(&mut self) -> Result<Option<Vec<Self>>> {
        let Some(json) = self.take("batch_input") else { return Ok(None) };
        match serde_json::from_str(json).map_err(unreadable)? {
            Batch(items) if items.is_empty() => Err("missing batch input to process".into()),
            Batch(items) => Ok(Some(items)),
        }
    }

    /// For fields that would change the result in Vault, unless they are off, zero or empty.
    pub fn refuse(&mut self, names: &[&str]) -> Result<()> {
        for name in names {
            let value = self.text(name)?;
            if !matches!(value.as_deref(), None | Some("" | "0" | "0s" | "false")) {
                return Err(format!("{name} is not supported here").into());
            }
        }
        Ok(())
    }

    /// Vault's warning about the fields that have not been read.
    pub fn warning(&self) -> Option<String> {
        let names = Vec::from_iter(self.0.iter().map(|(name, _)| excerpt(name)));
        let names = (!names.is_empty()).then(|| names.join(" "))?;
        Some(format!("Endpoint ignored these unrecognized parameters: [{names}]"))
    }

    fn take(&mut self, name: &str) -> Option<&'a str> {
        let index = self.0.iter().position(|(own, _)| own == name)?;
        Some(self.0.remove(index).1)
    }
}

/// Padded base64, in which line breaks are skipped.
pub fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64.decode(text).or_else(|_| BASE64.decode(text.replace(['\r', '\n'], ""))).ok()
}

fn wrong(name: &str, kind: &str) -> Cow<'static, str> {
    format!("Field validation failed: {name} must be {kind}").into()
}

/// serde quotes a value of the wrong type, which could be a secret.
fn unreadable(error: serde_json::Error) -> Cow<'static, str> {
    let text = error.to_string();
    let reason = text.rsplit_once("expected ").filter(|_| error.is_data());
    let reason = reason.map_or(text.clone(), |(_, wanted)| format!("expected {wanted}"));
    format!("failed to parse JSON input: {reason}").into()
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some((Name(name), value)) = map.next_entry::<_, Option<&RawValue>>()? {
            self.take(&name);
            self.0.extend(value.map(|value| (name, value.get())));
            if self.0.len() > MOST_FIELDS {
                return Err(A::Error::custom(format!("more than {MOST_FIELDS} fields")));
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Batch<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Batch<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array in batch_input")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> std::result::Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.0.len() == BULK_LIMIT {
                return Err(A::Error::custom(format!("more than {BULK_LIMIT} items in a batch")));
            }
            self.0.push(item);
        }
        Ok(self)
    }
}
