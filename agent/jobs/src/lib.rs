//! The operator's jobs, as typed calls that the command line and the appliance share.
//!
//! A job reaches keys without passing the gate, so no door may depend on this crate. It works
//! through a [`Session`], and tells its operator what it did through an [`Output`].

pub mod audit_log;
pub mod backup;
pub mod custodians;
mod inheritance;
pub mod init;
pub mod migrate;
mod output;
pub mod recover;
pub mod rewrap;
mod session;
mod source;
pub mod standbys;
pub mod store;

pub use output::{Meter, Output};
pub use session::Session;
pub use source::Source;
