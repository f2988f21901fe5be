//! What the simulation's HSM answers. A record is its secret in the clear, after a hash
//! of its binding and the label of its key.

use std::cell::RefCell;

use super::operations::Operation;
use super::protocol::{Bytes, Request};
use super::{HsmError, KeyUri};
use crate::simulation::cable::Cable;

thread_local! {
    /// The ways to this thread's first HSM and to its standby.
    pub(crate) static PLUGGED_IN: RefCell<Option<[Cable; 2]>> = const { RefCell::new(None) };
}

pub(super) fn plugged_in(key: &KeyUri) -> Option<Cable> {
    let is_standby = key.label() == Some(b"standby");
    PLUGGED_IN
        .with_borrow(Clone::clone)
        .map(|[first, standby]| if is_standby { standby } else { first })
}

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
