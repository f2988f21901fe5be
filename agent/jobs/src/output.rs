//! How a job talks to its operator. Its messages are for people, and no program reads them.

use std::fmt;

use anyhow::Result;
use kesbox_keystore::Progress;

/// Shows how far one step has come, until it is dropped.
pub type Meter = Box<dyn Fn(Progress)>;

pub trait Output {
    /// Lets `writeln!` take an `Output`. Text from outside must be wrapped in `Inert`.
    fn write_fmt(&self, text: fmt::Arguments) -> Result<()>;

    /// `unit` is what is counted, in the plural.
    fn meter(&self, unit: &'static str) -> Meter;
}
