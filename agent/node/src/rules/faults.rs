//! How the sources of change are doing.

use jiff::Timestamp;
use kesbox_base::inert::Inert;

#[derive(Default)]
pub(super) struct Health {
    pub artifact: Fault,
    pub record: Fault,
    pub trust: Fault,
    pub last_good_poll: Option<Timestamp>,
    pub failed_polls: u64,
    pub loads: u64,
    pub trust_changes: u64,
}

/// A standing fault. It is logged when it begins or changes, not at every retry.
#[derive(Default)]
pub(super) struct Fault(pub Option<String>);

impl Fault {
    /// Returns whether that changed anything.
    pub(super) fn set(&mut self, error: Option<&anyhow::Error>) -> bool {
        let fault = error.map(|error| Inert(format_args!("{error:#}")).to_string());
        let has_changed = fault != self.0;
        match (&fault, &self.0) {
            (Some(fault), _) if has_changed => tracing::error!("{fault}"),
            (None, Some(earlier)) => tracing::info!("this fault is over: {earlier}"),
            _ => {}
        }
        self.0 = fault;
        has_changed
    }

    pub(super) fn clear(&mut self) {
        self.set(None);
    }
}
