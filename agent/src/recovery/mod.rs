//! What can be done with a copy of the store once its recovery key is put together.

mod export;
mod inventory;

pub use export::{Exported, export_to_kes};
pub use inventory::Inventory;
