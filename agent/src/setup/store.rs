//! The key store with its shares and its continuous copy, and the key for the rehearsal.

use std::fs;

use anyhow::{Context, Result};
use kesbox_jobs::{Output, Session, init};
use kesbox_keystore::recovery::Custodian;
use zeroize::Zeroizing;

use super::fresh::{self, Readers};
use super::scaffold::pin_file;
use super::{Folder, Plan};
use crate::files::{self, MIB};

/// Does nothing the second time, even if the store has gone: a new one would hide the loss.
pub fn create_store(folder: &Folder, plan: &Plan, out: &dyn Output) -> Result<()> {
    if folder.is_rehearsed()? || folder.has(Folder::ONCE_PUBLIC)? {
        return Ok(());
    }
    if folder.has(Folder::ONCE_KEY)? {
        return publish_rehearsal_key(folder);
    }
    let config = folder.file(Folder::CONFIG);
    let create = || {
        let session = Session::new(&config)?;
        if !session.has_joined()? {
            init::create(&session, Some(&plan.appointment(folder)?), out)?;
        }
        session.block_on(session.keystore()?.begin_copy())?;
        writeln!(out, "The continuous copy has begun.")
    };
    folder.as_server(create).with_context(|| {
        let (config, pin) = (config.display(), pin_file(folder));
        let places = format!("the settings are in {config}, and the PIN in {}", pin.display());
        format!("run `kesbox setup` again once this is mended ({places})")
    })?;

    let (private, _) = Custodian::generate();
    files::create_private_folder(&folder.file(Folder::HANDOVER))?;
    fresh::create(&folder.file(Folder::ONCE_KEY), &private, Readers::Only(None))?;
    publish_rehearsal_key(folder)
}

/// From the private half, since shares may have been released to it while the public one was away.
fn publish_rehearsal_key(folder: &Folder) -> Result<()> {
    let path = folder.file(Folder::ONCE_KEY);
    let private = Zeroizing::new(files::read_text(&path, MIB)?);
    let public = private.lines().find_map(|line| line.strip_prefix("# public key: "));
    let public = public.with_context(|| format!("{} has been changed", path.display()))?;
    fresh::create(&folder.file(Folder::ONCE_PUBLIC), &format!("{public}\n"), Readers::Everyone)
}

/// Destroys the rehearsal's key, which with the released shares would open every master key.
pub fn end_rehearsal(folder: &Folder) -> Result<()> {
    fresh::create(&folder.file(Folder::REHEARSED), "", Readers::Everyone)?;
    for path in [Folder::ONCE_KEY, Folder::ONCE_PUBLIC].map(|name| folder.file(name)) {
        if path.try_exists()? {
            fs::remove_file(&path).with_context(|| format!("cannot delete {}", path.display()))?;
        }
    }
    Ok(())
}
