//! Putting a doubly signed bundle where its fleet finds it.

use anyhow::Result;
use kesbox_policy::{Digest, Expected, Trust, UnverifiedBundle};

use super::BlockingArtifacts;

pub enum Publication {
    /// The fleet's first bundle, a newer one, or the same again.
    InOrder,
    /// The pointer named a bundle whose version proves nothing, because it does not verify.
    Displaced(Digest, anyhow::Error),
}

/// Verifies a bundle, stores it by digest and then points its fleet at it.
pub fn publish(
    bundle: &UnverifiedBundle,
    trust: &Trust,
    artifacts: &BlockingArtifacts,
) -> Result<Publication> {
    let verified = trust.verify(bundle, Expected::policy(None))?;
    let fleet = &verified.manifest().fleet;
    let pointer = artifacts.pointer(fleet)?;
    let publication = match pointer {
        None => {
            verified.may_follow(None)?;
            Publication::InOrder
        }
        Some(digest) => {
            let expected = Expected::policy(Some(fleet));
            match artifacts.fetch(&digest)?.and_then(|last| Ok(trust.verify(&last, expected)?)) {
                // Nodes would refuse an older bundle too, but only after the pointer had moved.
                Ok(last) => {
                    verified.may_follow(Some(last.bundle().candidate()))?;
                    Publication::InOrder
                }
                // A damaged store or a revoked key must not stand in the way of the repair.
                Err(reason) => {
                    if digest != *bundle.digest() {
                        verified.check_as_new(true)?;
                    }
                    Publication::Displaced(digest, reason)
                }
            }
        }
    };
    artifacts.put(&verified)?;
    artifacts.move_pointer(pointer, &verified)?;
    Ok(publication)
}
