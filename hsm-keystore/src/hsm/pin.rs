//! A token's PIN, and the file that holds it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use zeroize::Zeroizing;

use super::HsmError;

const MAX_FILE_LEN: usize = 4096;

/// Opaque text: some tokens expect `user:password`, and spaces count.
pub struct Pin(Zeroizing<String>);

impl Pin {
    pub fn new(pin: String) -> Self {
        Self(Zeroizing::new(pin))
    }

    /// Reads a PIN without the byte-order mark and line ends that editors add. Anything else that
    /// looks wrong is refused here, because offering it to the token would cost an attempt.
    pub fn read(path: &Path) -> Result<Self, HsmError> {
        let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_FILE_LEN + 1));
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_LEN as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| format!("cannot be read: {error}"))
            .and_then(|_| Self::parse(&bytes))
            .map_err(|why| {
                HsmError::Misconfigured(format!("the PIN file {} {why}", path.display()))
            })
    }

    pub(super) fn expose(&self) -> &str {
        &self.0
    }

    /// What to add when a token rejects this PIN, if it has spaces that nobody sees in an editor.
    pub(super) fn hint(&self) -> &'static str {
        if self.0.trim() == *self.0 { "" } else { ", whose line begins or ends with a space" }
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > MAX_FILE_LEN {
            return Err(format!("is over the limit of {MAX_FILE_LEN} bytes"));
        }
        let text = (str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')))
            .ok_or("is not UTF-8 text; save it again as UTF-8")?;
        let text = text.trim_start_matches('\u{feff}');
        match text.split_once(['\r', '\n']).unwrap_or((text, "")) {
            (_, rest) if !rest.trim().is_empty() => {
                Err("has a second line; it must hold only the PIN".into())
            }
            ("", _) => Err("is empty".into()),
            (pin, _) => Ok(Self::new(pin.to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_as_editors_save_them_give_the_same_pin() {
        for text in ["u:p w", "u:p w\n", "u:p w\r\n", "u:p w\n  \n", "\u{feff}u:p w\r\n\r\n"] {
            assert_eq!(Pin::parse(text.as_bytes()).unwrap().expose(), "u:p w");
        }
    }

    #[test]
    fn a_stray_space_counts_and_is_pointed_out() {
        let pin = Pin::parse(b"1234 \n").unwrap();
        assert!(pin.expose() == "1234 " && pin.hint().contains("space"));
        assert_eq!(Pin::parse(b"12 34\n").unwrap().hint(), "");
    }

    #[test]
    fn files_that_would_waste_an_attempt_are_refused() {
        for (bytes, reason) in [
            (&b"\n"[..], "empty"),
            (b"1234\n5678\n", "second line"),
            (b"\xff\xfe1\x002\x00", "UTF-8"),
            (b"1\x002\x00", "UTF-8"),
            (&[b'1'; MAX_FILE_LEN + 1], "limit"),
        ] {
            assert!(Pin::parse(bytes).err().unwrap().contains(reason));
        }
    }
}
