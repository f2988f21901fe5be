//! The HSM handle and its worker, on real tokens.

mod mechanisms;
mod outages;
mod pins;
mod rig;
mod tpm;
mod vendors;
mod wrapping;
