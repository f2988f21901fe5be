//! What the simulation's HSM answers. A record is its secret in the clear, after a hash
//! of its binding and the label of its key.

use super::operations::Operation;
use super::protocol::{Bytes, Request};
use super::{HsmError, KeyUri};
use crate::simulation::Cable;

pub(super) async fn perform(
    cable: &Cable,
    key: &KeyUri,
    operation: Operation,
) -> Result<Bytes, HsmError> {
    if !cable.carries().await {
        return Err(HsmError::Unavailable("as simulated".into()));
    }
    let label = key.label().unwrap_or_default();
    let reply = match operation {
        Operation::Check | Operation::Request(Request::CreateKeys) => Vec::new(),
        Operation::Request(Request::Wrap { secret, binding }) => {
            [&binding.associated_data(label)[..], &secret].concat()
        }
        Operation::Request(Request::Unwrap { wrapped, binding }) => {
            let secret = wrapped.as_bytes().strip_prefix(&binding.associated_data(label));
            secret.ok_or(HsmError::RecordRefused)?.to_vec()
        }
        Operation::Request(_) => return Err(HsmError::Misconfigured("it only wraps".into())),
    };
    Ok(reply.into())
}
