//! `kesbox recover`: everything that takes the custodians' shares.

mod custodians;

pub use custodians::CustodianArgs;
