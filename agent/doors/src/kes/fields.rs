//! Request bodies, read as leniently as KES reads them.
//!
//! Names match in any case, unknown fields are skipped, `null` is the same as absent, and
//! whatever follows the first JSON value is not read.

use std::fmt;

use base64::Engine;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::codec::BASE64;
pub use crate::codec::BULK_LIMIT;

/// The named fields of one object, in the order of their names.
pub fn object<'a, T, const N: usize>(body: &'a [u8], names: [&str; N]) -> Option<[T; N]>
where
    T: Deserialize<'a> + Default,
{
    Object(names, Default::default())
        .deserialize(&mut serde_json::Deserializer::from_slice(body))
        .ok()
}

pub enum BulkError {
    Malformed,
    TooMany,
}

/// The named fields of each object in an array of at most [`BULK_LIMIT`].
pub fn array<const N: usize>(body: &[u8], names: [&str; N]) -> Result<Vec<[Binary; N]>, BulkError> {
    let mut items = Vec::new();
    let outcome =
        serde_json::Deserializer::from_slice(body).deserialize_any(Array(names, &mut items));
    match outcome {
        Ok(()) => Ok(items),
        Err(_) if items.len() > BULK_LIMIT => Err(BulkError::TooMany),
        Err(_) => Err(BulkError::Malformed),
    }
}

/// Bytes, sent as base64 or as an array of numbers.
#[derive(Default)]
pub struct Binary(pub Vec<u8>);

impl<'de> Deserialize<'de> for Binary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // As bytes, a string is not checked for UTF-8; decoding it checks more than that.
        deserializer.deserialize_bytes(BinaryVisitor)
    }
}

struct BinaryVisitor;

impl<'de> Visitor<'de> for BinaryVisitor {
    type Value = Binary;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("base64")
    }

    fn visit_bytes<E: de::Error>(self, text: &[u8]) -> Result<Binary, E> {
        let decoded = BASE64.decode(text).or_else(|_| {
            let unwrapped = text.iter().copied().filter(|byte| !matches!(byte, b'\r' | b'\n'));
            BASE64.decode(unwrapped.collect::<Vec<_>>())
        });
        decoded.map(Binary).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<Binary, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(values)).map(Binary)
    }
}

#[derive(Clone, Copy)]
struct Object<'n, T, const N: usize>([&'n str; N], std::marker::PhantomData<T>);

impl<'de, T: Deserialize<'de> + Default, const N: usize> DeserializeSeed<'de> for Object<'_, T, N> {
    type Value = [T; N];

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<[T; N], D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, T: Deserialize<'de> + Default, const N: usize> Visitor<'de> for Object<'_, T, N> {
    type Value = [T; N];

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_unit<E>(self) -> Result<[T; N], E> {
        Ok(std::array::from_fn(|_| T::default()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<[T; N], A::Error> {
        let mut values = std::array::from_fn(|_| T::default());
        while let Some(position) = map.next_key_seed(Position(&self.0))? {
            match position {
                Some(index) => values[index] = map.next_value::<Option<T>>()?.unwrap_or_default(),
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(values)
    }
}

/// Finds a field's name among the wanted ones.
struct Position<'n>(&'n [&'n str]);

impl<'de> DeserializeSeed<'de> for Position<'_> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl Visitor<'_> for Position<'_> {
    type Value = Option<usize>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a field name")
    }

    fn visit_bytes<E>(self, name: &[u8]) -> Result<Self::Value, E> {
        Ok(self.0.iter().position(|wanted| wanted.as_bytes().eq_ignore_ascii_case(name)))
    }
}

struct Array<'a, const N: usize>([&'a str; N], &'a mut Vec<[Binary; N]>);

impl<'de, const N: usize> Visitor<'de> for Array<'_, N> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element_seed(Object(self.0, Default::default()))? {
            self.1.push(item);
            if self.1.len() > BULK_LIMIT {
                return Err(de::Error::custom("too many items"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(body: &str) -> Option<Vec<u8>> {
        object(body.as_bytes(), ["context"]).map(|[Binary(context)]| context)
    }

    #[test]
    fn takes_what_kes_takes() {
        for body in [
            r#"{"context":"aGk="}"#,
            r#"{"CONTEXT":"aGk=","version":"1","other":[{}]} and more"#,
            r#"{"context":"aG\r\nk="}"#,
            r#"{"context":"aGl="}"#,
            r#"{"context":[104,105]}"#,
            r#"{"\u0063ontext":"aGk\u003d"}"#,
        ] {
            assert_eq!(context(body).as_deref(), Some(&b"hi"[..]), "{body}");
        }
        for body in ["null", "{}", r#"{"context":null}"#, r#"{"context":""}"#] {
            assert_eq!(context(body), Some(vec![]), "{body}");
        }
    }

    #[test]
    fn refuses_what_kes_refuses() {
        let values = [r#""aGk""#, r#""-_-_""#, "1", "[256]", "{}", "\"aGk="];
        let bodies = values.map(|value| format!(r#"{{"context":{value}}}"#));
        for body in bodies.iter().map(String::as_str).chain(["", " ", "[]", "{", "\"\""]) {
            assert_eq!(context(body), None, "{body}");
        }
    }

    #[test]
    fn deep_nesting_in_an_unknown_field_does_not_overflow_the_stack() {
        let body = format!(r#"{{"x":{}{}}}"#, "[".repeat(400_000), "]".repeat(400_000));
        assert_eq!(context(&body), Some(vec![]));
    }
}
