//! Moving from KES: its keys, and the meaning of its configuration.

mod kes_config;
mod keys;
mod rules;
mod settings;
pub mod source;

pub use keys::{Report, Selection, Target, move_keys};
pub use settings::{Equivalent, KesFacts};
