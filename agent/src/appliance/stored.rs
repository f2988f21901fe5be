//! The small JSON files in which an appliance remembers things.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::files::{self, Access, MIB};

/// A release may write a higher one only once its boot is confirmed: until then the previous
/// release must be able to take over.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    content: T,
}

/// `None` only when the file is certainly absent.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let json = Zeroizing::new(files::read(path, 128 * MIB)?);
    let damaged = || format!("{} is damaged", path.display());
    let Envelope::<IgnoredAny> { format, .. } =
        serde_json::from_slice(&json).with_context(damaged)?;
    ensure!(
        format == FORMAT,
        "{} has format {format}, which needs a later release",
        path.display()
    );
    let Envelope { content, .. } = serde_json::from_slice(&json).with_context(damaged)?;
    Ok(Some(content))
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<()> {
    let json = Zeroizing::new(serde_json::to_vec(&Envelope { format: FORMAT, content })?);
    files::write(path, &json, Access::Owner)
}
