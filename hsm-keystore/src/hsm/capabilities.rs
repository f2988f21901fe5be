//! What a token turned out to do when it was tried.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Mechanism;

/// The median time of an operation, or why it failed.
pub type Outcome<Time = Duration> = Result<Time, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Capabilities {
    /// The token's attributes, by their names in a URI.
    pub token: Vec<(String, String)>,
    pub max_sessions: Option<u64>,
    /// The time to wrap and to unwrap under each mechanism, best mechanism first.
    pub mechanisms: Vec<(Mechanism, Outcome<(Duration, Duration)>)>,
    pub p256: Outcome,
    pub ed25519: Outcome,
    /// How many operations the token seemed to run at once, from 1 to 8.
    pub parallelism: u32,
    /// Unwrapping with the configured key and mechanism; `None` if the token has no such key.
    pub configured_key: Option<Outcome>,
    /// Labels of scratch keys that the token would not destroy.
    pub leftovers: Vec<String>,
}

impl Capabilities {
    /// The first mechanism that worked.
    pub fn best_mechanism(&self) -> Option<Mechanism> {
        let best = self.mechanisms.iter().find(|(_, outcome)| outcome.is_ok());
        best.map(|(mechanism, _)| *mechanism)
    }
}
