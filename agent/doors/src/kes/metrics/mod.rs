//! Metrics: counted per core, summed when asked for, and served in two forms.

mod exposition;
mod full;
mod kes;
mod process;

pub(super) use full::in_full;
pub(super) use kes::for_kes;
pub(super) use process::Process;
