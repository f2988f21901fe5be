//! The public keys that verify a node's audit log, and archiving its changes.

use anyhow::{Result, ensure};
use kesbox_audit::Archive;
use kesbox_node::config::hsm_setting;

use crate::{Output, Session};

/// The key of each HSM's checkpoint signatures, in DER, for `hsm` and then each standby. It is
/// `None` for one that does not answer, and if none does, this fails.
pub fn public_keys(session: &Session) -> Result<Vec<Option<Vec<u8>>>> {
    let hsms = session.serving_hsms()?;
    let keys = Vec::from_iter(hsms.iter().map(|hsm| session.block_on(hsm.checkpoint_public_key())));
    if !keys.iter().any(Result::is_ok) {
        keys[0].clone()?;
    }
    Ok(keys.into_iter().map(Result::ok).collect())
}

pub fn show_public_key(session: &Session, out: &dyn Output) -> Result<()> {
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    public_keys(session)?.into_iter().enumerate().try_for_each(|(place, key)| match key {
        Some(key) => {
            write!(out, "{}", pem::encode_config(&pem::Pem::new("PUBLIC KEY", key), style))
        }
        None => writeln!(out, "{} did not answer, so its key is not here.", hsm_setting(place)),
    })
}

/// Removes from the log the changes that `archive` holds. Nodes serve throughout.
pub fn archive(session: &Session, archive: &Archive, out: &dyn Output) -> Result<()> {
    ensure!(
        !session.block_on(session.keystore()?.needs_upgrade())?,
        "the first release cannot read a log whose changes are archived; \
         run `kesbox store upgrade` first"
    );
    let bytes = archive.remove_from(&session.config.state)?;
    writeln!(out, "Removed {bytes} bytes of changes. Keep the exports: they are now the only copy.")
}
