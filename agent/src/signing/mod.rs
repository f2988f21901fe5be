//! The signers' side of dual control: making keys, signing, publishing and rotation.
//!
//! Everything here blocks, and must not be called from an async task.

mod blocking_artifacts;
mod key_home;
mod keys;
mod publish;
mod resign;
mod rotation;
mod show;
mod sign;
mod signed_before;
mod signer_file;
mod token;
mod transit;
mod trust;
mod vault_policy;

pub use blocking_artifacts::BlockingArtifacts;
pub use key_home::KeyHome;
pub use keys::Keys;
pub use publish::{Publication, publish};
pub use resign::{Resigner, Step};
pub use rotation::{Retirement, Scope, rotate};
pub use show::{show_content, show_signatures};
pub use sign::{SigningRequest, has_both_signatures};
pub use signed_before::SignedBefore;
pub use signer_file::SignerFile;
pub use token::KeyType;
pub use trust::{add_signer, current_key, remove_signer, write_trust};
pub use vault_policy::{approval_policy, resigner_policy};
