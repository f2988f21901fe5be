//! Values that may come from standard input, where other users cannot see them.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use zeroize::Zeroizing;

/// No request body may be larger.
const LIMIT: usize = 1_000_000;

/// The argument or, if it is absent or `-`, all of standard input. A terminal is asked for one
/// line, without echo.
pub fn argument_or_stdin(argument: Option<String>, what: &str) -> Result<Zeroizing<Vec<u8>>> {
    if let Some(argument) = argument.filter(|argument| argument != "-") {
        return Ok(argument.into_bytes().into());
    }
    if io::stdin().is_terminal() {
        return Ok(rpassword::prompt_password(format!("Enter the {what}: "))?.into_bytes().into());
    }
    // Sized up front, so that growing leaves no copy behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(LIMIT + 1));
    (io::stdin().take(LIMIT as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the {what} from standard input"))?;
    ensure!(bytes.len() <= LIMIT, "the {what} is over the limit of {LIMIT} bytes");
    Ok(bytes)
}

/// Like [`argument_or_stdin`], for text: without a byte-order mark or surrounding blanks.
pub fn text_or_stdin(argument: Option<String>, what: &str) -> Result<Zeroizing<String>> {
    let bytes = argument_or_stdin(argument, what)?;
    let text = str::from_utf8(&bytes).map_err(|_| anyhow!("the {what} is not UTF-8 text"))?;
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(!text.is_empty(), "no {what} was given; pass it on standard input or as an argument");
    Ok(text.to_owned().into())
}

/// Decodes base64, which may be wrapped over several lines. No error repeats the text.
pub fn decode_base64(text: &str, what: &str) -> Result<Zeroizing<Vec<u8>>> {
    let mut joined = Zeroizing::new(text.as_bytes().to_vec());
    joined.retain(|byte| !byte.is_ascii_whitespace());
    BASE64_STANDARD.decode(&*joined).map(Zeroizing::new).map_err(|_| {
        anyhow!("the {what} is not standard base64 with padding; encode it with `base64`")
    })
}
