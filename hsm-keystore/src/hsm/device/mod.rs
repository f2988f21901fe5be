//! Everything that calls PKCS#11. cryptoki's types do not leave this module and the worker.

mod codes;
mod gcm;
mod module;
mod oaep;
mod objects;
mod signing;
mod token;
mod wrapping;

pub use objects::KeyName;
pub use signing::{Algorithm, CHECKPOINT_LABEL, SigningKey};
pub use token::Token;
pub use wrapping::WrappingKey;
