//! `kesbox setup`: a node's folder, from nothing to a rehearsed recovery.
//!
//! Each step can be repeated, and the file that it writes last shows that it is done. A step that
//! is done never runs again, so nothing that an operator has removed since comes back.

mod client;
mod credentials;
mod edit;
mod folder;
mod fresh;
mod package;
mod plan;
mod scaffold;
mod store;
pub mod templates;

pub use client::{Added, Credential, NewClient};
pub use folder::{Folder, PACKAGE_FOLDER};
pub use plan::{Holder, Plan};
pub use scaffold::{check_vacant, is_scaffolded, keep_pin, scaffold};
pub use store::{create_store, end_rehearsal};
pub use templates::ROLES;
