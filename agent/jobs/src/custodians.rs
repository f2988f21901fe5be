//! Giving a store a new recovery key, at first and when its custodians are replaced.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_audit::{Action, Change};
use kesbox_base::files::{self, Access};
use kesbox_base::inert::Inert;
use kesbox_keystore::KeyError;
use kesbox_keystore::recovery::{Custodian, Kit, Purpose, RecoveryInfo, RecoveryKey, Sealer};

use crate::{Output, Session, store};

/// Who is to hold a new recovery key.
pub struct Appointment {
    pub custodians: Vec<Custodian>,
    /// What the operator calls each of them.
    pub names: Vec<String>,
    pub threshold: u8,
    pub purpose: Purpose,
    /// Where their encrypted shares are written.
    pub folder: PathBuf,
}

/// The store's recovery key. The survey proves the header authentic, so `None` can be believed.
pub fn in_force(session: &Session) -> Result<Option<RecoveryInfo>> {
    Ok(store::survey(session)?.copy.recovery()?)
}

/// Seals every key to new custodians. Without any it seals to the present recovery key, which
/// finishes an interrupted run. `combine` puts that key together, if the store has one.
pub fn replace(
    session: &Session,
    combine: impl FnOnce(&RecoveryInfo) -> Result<RecoveryKey>,
    new: Option<&Appointment>,
    out: &dyn Output,
) -> Result<()> {
    let old = in_force(session)?;
    if old.is_some() && new.is_some() && session.keystore()?.status().format == Some(1) {
        // The keystore would refuse too, but only after the new shares had been written.
        return Err(KeyError::NeedsUpgrade("a change of custodians").into());
    }
    session.block_on(session.keystore()?.require_every_hsm())?;
    let present = old.as_ref().map(combine).transpose()?;
    let sealer = match new {
        Some(new) => new.issue(present.as_ref(), out)?,
        None => present.context("give --custodian KEY… and --threshold K")?.sealer().clone(),
    };
    let change = Change::new(Action::Custodians)
        .with("replaces", old.as_ref().map(|info| info.fingerprint()))
        .with("recovery", sealer.info());
    let reseal = session.keystore()?.reseal(old.as_ref(), &sealer, out.meter("keys"));
    let resealed = session.apply(change, reseal).context(
        "not every key is sealed to the new recovery key; keep both sets of shares, and see \
         `kesbox recover show` for the one that is in force",
    )?;
    let (names, fingerprint) = (resealed.names, sealer.info().fingerprint());
    writeln!(out, "All {names} keys are sealed to recovery key {fingerprint}.")?;
    writeln!(out, "Take a new backup and rehearse with it. Older backups need the older shares.")
}

impl Appointment {
    /// Makes the recovery key. Its shares are on the disk when this returns.
    pub(crate) fn issue(&self, replaces: Option<&RecoveryKey>, out: &dyn Output) -> Result<Sealer> {
        let Self { custodians, names, threshold, purpose, folder } = self;
        let Kit { sealer, shares } = Kit::issue(custodians, *threshold, purpose, replaces)?;
        files::create_private_folder(folder)?;
        for share in &shares {
            files::write(&folder.join(&share.name), share.text.as_bytes(), Access::Owner)?;
        }
        let (fingerprint, count) = (sealer.info().fingerprint(), shares.len());
        writeln!(out, "Recovery key {fingerprint} takes {threshold} of {count} shares.")?;
        writeln!(out, "Give each file to its custodian. The store holds no copy.")?;
        for (share, name) in shares.iter().zip(names) {
            let path = folder.join(&share.name);
            writeln!(out, "  {}  {:.120}", Inert(path.display()), Inert(name))?;
        }
        Ok(sealer)
    }
}
