//! Moving every key to the wrapping key in `hsm.next`.

use anyhow::{Context, Result};
use kesbox_audit::{Action, Change};
use kesbox_keystore::Rewrapped;
use kesbox_keystore::hsm::{Hsm, HsmError};

use crate::{Output, Session};

/// Only creates the key, so that every node can reach it before the move.
pub fn prepare(session: &Session, out: &dyn Output) -> Result<()> {
    let (next, new) = next_hsm(session)?;
    let is_new = session.block_on(next.create_or_adopt_keys()).context("hsm.next")?;
    let verb = if is_new { "Created" } else { "Found" };
    writeln!(out, "{verb} {new}. Give every node this `hsm.next`, then run this without --prepare.")
}

pub fn run(session: &Session, out: &dyn Output) -> Result<()> {
    let (next, new) = next_hsm(session)?;
    // A mistyped label must not become a key that no other node has.
    session.block_on(next.check()).map_err(|error| match error {
        HsmError::Misconfigured(_) => anyhow::Error::new(error)
            .context("cannot use `hsm.next`; if its key is new, run with --prepare first"),
        _ => anyhow::Error::new(error).context("cannot use `hsm.next`"),
    })?;
    session.block_on(next.create_or_adopt_keys()).context("hsm.next")?;

    let old = session.config.hsms[0].key.to_string();
    let change = Change::new(Action::Rewrap).with("from", old).with("to", &new);
    let (hsm, standbys) = (session.hsm()?, &session.serving_hsms()?[1..]);
    let moving = session.keystore()?.rewrap(hsm, next, standbys, out.meter("keys"));
    let Rewrapped { names, versions } = (session.apply(change, moving))
        .context("the rewrap is unfinished; keep both keys, and run it again to resume")?;
    writeln!(
        out,
        "Moved {versions} versions. All {names} keys, deleted ones included, now need only {new}.\n\
         Make `hsm.next` the `hsm` of every node, and take a new backup: earlier ones need the \
         old key, or the recovery shares."
    )
}

/// With the name of its key.
fn next_hsm(session: &Session) -> Result<(&Hsm, String)> {
    // No key is made for a store that this node cannot open.
    session.keystore()?;
    let next = (session.next_hsm()?)
        .context("name the new wrapping key under `hsm.next` in the configuration of every node")?;
    Ok((next, next.key().to_string()))
}
