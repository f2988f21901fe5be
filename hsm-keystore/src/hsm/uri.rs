//! PKCS#11 URIs (RFC 7512), which select a token and a key by their attributes.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

const MAX_LEN: usize = 2048;
const KEY_ATTRIBUTES: [&str; 3] = ["object", "id", "type"];
const TOKEN_ATTRIBUTES: [&str; 10] = [
    "token",
    "manufacturer",
    "model",
    "serial",
    "slot-id",
    "slot-description",
    "slot-manufacturer",
    "library-description",
    "library-manufacturer",
    "library-version",
];

/// Selects a token: `pkcs11:token=prod`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenUri {
    text: String,
    attributes: BTreeMap<&'static str, Vec<u8>>,
}

/// Selects a key in a token: `pkcs11:token=prod;object=wrap-1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyUri(TokenUri);

/// Never quotes a value, which could be a misplaced PIN.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a usable PKCS#11 URI: {0}")]
pub struct UriError(String);

impl TokenUri {
    /// Whether a token with these attributes is selected.
    pub(super) fn selects(&self, token: &[(&str, String)]) -> bool {
        token.iter().all(|(name, value)| self.get(name).is_none_or(|want| want == value.as_bytes()))
    }

    fn get(&self, name: &str) -> Option<&[u8]> {
        self.attributes.get(name).map(Vec::as_slice)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.len() > MAX_LEN {
            return Err(format!("it is over the limit of {MAX_LEN} bytes"));
        }
        let path = match text.split_once(':') {
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("pkcs11") => path,
            _ => return Err("it must look like pkcs11:token=NAME;object=LABEL".into()),
        };
        if path.contains('?') {
            return Err("remove the part from `?` on; the PIN file and the module have settings \
                        of their own"
                .into());
        }
        let mut attributes = BTreeMap::new();
        for pair in path.split(';').filter(|pair| !pair.is_empty()) {
            let (name, value) = parse_attribute(pair)?;
            if attributes.insert(name, value).is_some() {
                return Err(format!("`{name}` is given twice"));
            }
        }
        Ok(Self { text: text.to_owned(), attributes })
    }
}

impl KeyUri {
    pub(super) fn token(&self) -> &TokenUri {
        &self.0
    }

    pub(crate) fn label(&self) -> Option<&[u8]> {
        self.0.get("object")
    }

    pub(super) fn id(&self) -> Option<&[u8]> {
        self.0.get("id")
    }
}

impl FromStr for TokenUri {
    type Err = UriError;

    fn from_str(text: &str) -> Result<Self, UriError> {
        let uri = Self::parse(text).map_err(UriError)?;
        match KEY_ATTRIBUTES.into_iter().find(|name| uri.get(name).is_some()) {
            Some(name) => Err(UriError(format!("only a token is wanted here; remove `{name}`"))),
            None => Ok(uri),
        }
    }
}

impl FromStr for KeyUri {
    type Err = UriError;

    fn from_str(text: &str) -> Result<Self, UriError> {
        let uri = Self(TokenUri::parse(text).map_err(UriError)?);
        if uri.label().or(uri.id()).is_none_or(<[u8]>::is_empty) {
            return Err(UriError("it names no key; add ;object=LABEL".into()));
        }
        if !matches!(uri.0.get("type"), None | Some(b"secret-key" | b"private")) {
            return Err(UriError("`type` must be secret-key or private, or be left out".into()));
        }
        Ok(uri)
    }
}

impl fmt::Display for TokenUri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Display for KeyUri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn parse_attribute(pair: &str) -> Result<(&'static str, Vec<u8>), String> {
    let (given, value) = pair.split_once('=').ok_or("each attribute must be NAME=VALUE")?;
    // Ignoring a misspelt attribute would widen the selection.
    let name = (TOKEN_ATTRIBUTES.into_iter().chain(KEY_ATTRIBUTES))
        .find(|known| known.eq_ignore_ascii_case(given))
        .ok_or_else(|| format!("{given:?} is not an attribute that selects a token or key"))?;
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if value.contains(char::is_control) || !value.split('%').skip(1).all(is_escape) {
        return Err(format!("`{name}` has a control character or a bad escape; write % as %25"));
    }
    // Numbers are compared as text, so they get one spelling. Version 3 means 3.0.
    let number = |text: &str| text.parse::<u64>().map_err(|_| format!("`{name}` must be a number"));
    let value = match name {
        "slot-id" => number(value)?.to_string().into(),
        "library-version" => {
            let (major, minor) = value.split_once('.').unwrap_or((value, "0"));
            format!("{}.{}", number(major)?, number(minor)?).into()
        }
        _ => percent_decode_str(value).collect(),
    };
    Ok((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_decoded_and_numbers_normalised() {
        let uri: KeyUri = "PKCS11:token=My%20HSM%3b&1;object=a=b;id=%01%fF;type=secret-key;\
                           slot-id=007;library-version=3\n"
            .parse()
            .unwrap();
        assert_eq!(uri.label(), Some(&b"a=b"[..]));
        assert_eq!(uri.id(), Some(&[1, 255][..]));
        let token = |label: &str| {
            [("token", label), ("slot-id", "7"), ("library-version", "3.0"), ("serial", "any")]
                .map(|(name, value)| (name, value.to_owned()))
        };
        assert!(uri.token().selects(&token("My HSM;&1")));
        assert!(!uri.token().selects(&token("My HSM")));
        assert_eq!(uri.to_string().parse(), Ok(uri));
    }

    #[test]
    fn doubtful_uris_are_refused_without_quoting_a_pin() {
        for (text, reason) in [
            ("token=a;object=b", "must look like"),
            ("pkcs11:token=a", "names no key"),
            ("pkcs11:token=a;object=", "names no key"),
            ("pkcs11:tokn=a;object=b", "\"tokn\" is not"),
            ("pkcs11:object=a;object=b", "twice"),
            ("pkcs11:object=a;s3cret", "NAME=VALUE"),
            ("pkcs11:object=a;pin-value=s3cret", "is not an attribute"),
            ("pkcs11:object=a?pin-value=s3cret", "remove the part"),
            ("pkcs11:object=a?module-path=/tmp/x.so", "remove the part"),
            ("pkcs11:id=%0", "bad escape"),
            ("pkcs11:id=%zz", "bad escape"),
            ("pkcs11:object=a\u{1b}b", "control character"),
            ("pkcs11:object=a;type=cert", "`type` must be"),
            ("pkcs11:object=a;slot-id=0x1", "must be a number"),
            (&format!("pkcs11:object={}", "a".repeat(MAX_LEN)), "over the limit"),
        ] {
            let message = text.parse::<KeyUri>().unwrap_err().to_string();
            assert!(message.contains(reason) && !message.contains("s3cret"), "{text}: {message}");
        }
        assert!("pkcs11:token=a;object=b".parse::<TokenUri>().is_err());
    }
}
