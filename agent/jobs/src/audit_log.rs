//! The public key that verifies a node's audit log.

use anyhow::Result;

use crate::{Output, Session};

/// The key of the HSM's checkpoint signatures, in DER.
pub fn public_key(session: &Session) -> Result<Vec<u8>> {
    Ok(session.block_on(session.hsm()?.checkpoint_public_key())?)
}

pub fn show_public_key(session: &Session, out: &dyn Output) -> Result<()> {
    let block = pem::Pem::new("PUBLIC KEY", public_key(session)?);
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    write!(out, "{}", pem::encode_config(&block, style))
}
