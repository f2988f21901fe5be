//! The configuration file.

pub mod scalar;
