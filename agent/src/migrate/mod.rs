//! Moving from KES: its keys, and the meaning of its configuration.

mod kes_config;
mod rules;
mod running;
mod settings;
pub mod source;

#[doc(hidden)] // For tests/fuzz, which must read a store's settings without opening it.
pub use kes_config::Store as KesStore;
pub use running::RunningKes;
pub use settings::{Equivalent, KesFacts};
