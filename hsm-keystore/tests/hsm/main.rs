//! The HSM handle and its worker, on real tokens.

mod rig;
mod wrapping;
