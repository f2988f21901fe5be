//! What each file of the settings may be. The author's command checks this to catch mistakes, and
//! the appliance checks it again, because a bundle can be packed by hand.

use anyhow::{Context, Result, ensure};

use super::paths::{SEALED_SUFFIX, is_secret, own_path};
use super::{CONFIG, SHEET, TRUST, openness};

/// Signers cannot read the agent's variables, so none may be one that a program acts on by itself.
const SECRET_PREFIX: &str = "SECRET_";

pub(super) fn check(path: &str, content: &[u8]) -> Result<()> {
    let own = own_path(path);
    ensure!(own == path || ![SHEET, TRUST].contains(&own), "{path}: a fleet has only one {own}");
    let is_private_key = memchr::memmem::find(content, b"PRIVATE KEY-----").is_some();
    ensure!(
        is_secret(path) || !is_private_key,
        "{path} holds a private key; move it into a folder named `secrets`"
    );
    // Signers are shown only the hash of a file that is sealed, or is not text.
    ensure!(
        is_secret(path) || !path.ends_with(SEALED_SUFFIX),
        "{path}: only a file in a folder named `secrets` may end in {SEALED_SUFFIX}"
    );
    let text = || str::from_utf8(content).with_context(|| format!("{path} is not UTF-8 text"));
    match own.split_once('/') {
        Some(("secrets", "environment")) => check_variables(path, text()?, SECRET_PREFIX),
        Some(("hsm" | "hsm-next", file)) if file.rsplit('/').next() == Some("worker.env") => {
            ensure!(!is_secret(path), "{path}: signers must be able to read a worker's variables");
            check_variables(path, text()?, "")
        }
        Some(("network", name)) => {
            ensure!(
                !name.contains('/') && (name.ends_with(".network") || name.ends_with(".netdev")),
                "{path}: `network` holds only systemd-networkd's .network and .netdev files"
            );
            text().map(drop)
        }
        // A vendor's library may need files of any kind.
        Some(("hsm" | "hsm-next", _)) => Ok(()),
        None if own == CONFIG => openness::check(text()?).with_context(|| path.to_owned()),
        _ if is_secret(path) => Ok(()),
        _ => text().map(drop),
    }
}

/// systemd would skip a bad line, and copy it into a log that operators read.
fn check_variables(path: &str, text: &str, prefix: &str) -> Result<()> {
    let is_name = |name: &str| {
        name.starts_with(prefix)
            && name.starts_with(|c: char| !c.is_ascii_digit())
            && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
    };
    let is_valid = |line: &str| {
        let is_setting = line.split_once('=').is_some_and(|(name, _)| is_name(name.trim_ascii()));
        is_setting || line.is_empty() || line.starts_with('#')
    };
    for (line, number) in text.lines().zip(1..) {
        // For systemd a lone carriage return ends a line too.
        ensure!(
            line.split('\r').map(str::trim_ascii).all(is_valid),
            "{path}, line {number}: write {prefix}NAME=value"
        );
    }
    Ok(())
}
