//! Giving the store's keys to more HSMs, and taking them away again.

use anyhow::{Context, Result, bail, ensure};
use kesbox_audit::{Action, Change};
use kesbox_base::inert::Inert;
use kesbox_keystore::hsm::{Hsm, HsmError};
use kesbox_keystore::{KeyError, Keystore};
use kesbox_node::config::hsm_setting;

use crate::{Output, Session, store};

/// Wraps every version under each configured HSM that lacks the store's keys. One that does not
/// answer is left as it is, since it may be the very one that is being replaced.
pub fn add(session: &Session, out: &dyn Output) -> Result<()> {
    let keystore = session.keystore()?;
    let (mut silent, mut has_added) = (Vec::new(), false);
    for (place, hsm) in session.serving_hsms()?.iter().enumerate() {
        let setting = hsm_setting(place);
        let may_be_retired = place == 0 && session.config.next_hsm.is_some();
        match session.block_on(prepare_if_new(keystore, hsm, may_be_retired)) {
            Ok(false) => {}
            Ok(true) => {
                let key = hsm.key().to_string();
                let change = Change::new(Action::HsmAdd).with("wrapping_key", &key);
                session.apply(change, keystore.add_hsm(hsm)).context(setting.clone())?;
                writeln!(out, "Added {setting}, {key}.")?;
                has_added = true;
            }
            Err(KeyError::Hsm(fault)) => {
                writeln!(out, "Left {setting} as it is: {}.", Inert(fault))?;
                silent.push(setting);
            }
            Err(fault) => return Err(fault).context(setting),
        }
    }
    let lacking = session.block_on(keystore.fill_copies(out.meter("keys")))?;
    if !silent.is_empty() {
        let silent = silent.join(" and ");
        ensure!(has_added, "no HSM was added, and {silent} could not be used");
        return writeln!(out, "{lacking} key versions lack a copy while {silent} is away.");
    }
    if lacking > 0 {
        bail!("{lacking} key versions still lack a copy under an HSM; see `kesbox doctor`");
    }
    writeln!(out, "Every key version is wrapped under each HSM.")
}

/// Drops each of the store's wrapping keys that no configured HSM holds.
pub fn remove(session: &Session, out: &dyn Output) -> Result<()> {
    let keystore = session.keystore()?;
    let doomed = session.block_on(keystore.keys_outside(&session.hsms()?)).context(
        "every HSM in the configuration must answer, or a key that should stay could be dropped; \
         take the one that is to go out of it",
    )?;
    if doomed.is_empty() {
        // An earlier run may have been cut short while it was replacing the store key.
        if keystore.status().accepts_earlier_key {
            store::upgrade(session, out)?;
        }
        return writeln!(
            out,
            "The configuration names each of the store's HSMs, so none is removed."
        );
    }
    let staying = Vec::from_iter(session.config.hsms.iter().map(|hsm| hsm.key.to_string()));
    let change = Change::new(Action::HsmRemove).with("removed", &doomed).with("staying", staying);
    (session.apply(change, keystore.remove_hsms(&doomed, out.meter("keys"))))
        .context("the removal is unfinished; put right what is wrong, and run it again")?;
    writeln!(
        out,
        "Removed {} of the store's wrapping keys, and replaced the store key.\n\
         Take a new backup: a removed HSM still opens earlier ones.",
        doomed.len()
    )
}

/// Returns false if the HSM has the store's keys already.
async fn prepare_if_new(
    keystore: &Keystore,
    hsm: &Hsm,
    may_be_retired: bool,
) -> Result<bool, KeyError> {
    match keystore.key_in(hsm).await {
        Ok(Some(_)) => {
            // A token that was given a copy of the wrapping key may have no checkpoint key yet.
            if let Err(HsmError::Misconfigured(_)) = hsm.checkpoint_public_key().await {
                hsm.create_or_adopt_keys().await?;
            }
            return Ok(false);
        }
        // The second is what a token says that has no such key yet.
        Ok(None) | Err(KeyError::Hsm(HsmError::Misconfigured(_))) => {}
        Err(fault) => return Err(fault),
    }
    if may_be_retired {
        return Err(KeyError::Setup(
            "its key is not in force and `hsm.next` is set, so a rewrap may have retired it; nothing \
             has been added. Make `hsm.next` the `hsm` first, once `kesbox hsm rewrap` has succeeded"
                .into(),
        ));
    }
    keystore.check_room_for_hsm().await?;
    hsm.create_or_adopt_keys().await?;
    Ok(true)
}

/// Before a store is made, so that a standby that does not work leaves nothing half done.
pub(crate) fn prepare(session: &Session) -> Result<()> {
    for (place, hsm) in session.serving_hsms()?.iter().enumerate().skip(1) {
        session.block_on(hsm.create_or_adopt_keys()).context(hsm_setting(place))?;
    }
    Ok(())
}

/// For a store that has just been made under `hsm`.
pub(crate) fn add_to_new_store(session: &Session, out: &dyn Output) -> Result<()> {
    if session.config.hsms.len() == 1 {
        return Ok(());
    }
    add(session, out).context("the store is there, without its standbys; run `kesbox hsm add`")
}
