//! Creating a store, and joining one.

use anyhow::{Result, ensure};
use kesbox_audit::{Action, AuditLog, Change};
use kesbox_keystore::Keystore;
use kesbox_node::config::Config;

use crate::custodians::Appointment;
use crate::{Output, Session, standbys};

/// Without custodians, the store has no recovery key.
pub fn create(session: &Session, custodians: Option<&Appointment>, out: &dyn Output) -> Result<()> {
    let Config { store, state, hsms, .. } = &session.config;
    session.block_on(Keystore::check_unused(store, state))?;
    session.create_state_folder()?;
    let hsm = session.hsm()?;
    // Before the shares, so that a wrong PIN leaves none for a store that was never made.
    let is_new = session.block_on(hsm.create_or_adopt_keys())?;
    standbys::prepare(session)?;
    let sealer = custodians.map(|custodians| custodians.issue(None, out)).transpose()?;

    let key = hsms[0].key.to_string();
    let recovery = sealer.as_ref().map(|sealer| sealer.info());
    let change = Change::new(Action::Init).with("wrapping_key", &key).with("recovery", recovery);
    session.apply(change, Keystore::init(store, hsm, sealer.as_ref(), state))?;
    let origin = if is_new { "new" } else { "existing" };
    writeln!(out, "Created the key store, under the {origin} wrapping key {key}.")?;
    if sealer.is_none() {
        writeln!(out, "There is no recovery key: if the HSM is lost, so is every key.")?;
    }
    standbys::add_to_new_store(session, out)
}

/// Fails for a node that has served and lost its memory of the store: a person must rejoin that.
pub fn is_new_node(session: &Session) -> Result<bool> {
    let (state, is_new) = (&session.config.state, !session.has_joined()?);
    ensure!(
        !(is_new && AuditLog::has_served(state)?),
        "a node has served from {}, and its store-seen.db is lost, so it would not notice a store \
         that went back; run `kesbox store check` on another node, and then run `kesbox init \
         --join` here or give this node an empty state folder",
        state.display()
    );
    Ok(is_new)
}

pub fn join(session: &Session, out: &dyn Output) -> Result<()> {
    session.create_state_folder()?;
    let join = Keystore::join(&session.config.store, session.hsms()?, &session.config.state);
    session.apply(Change::new(Action::Join), join)?;
    writeln!(out, "This node has joined the key store.")
}
