//! Whole nodes, from the gate down to the journal, on a fake HSM and store with paused time.
//!
//! `world` runs the nodes, `calls` asks things of them, and `invariants` judges what they answered.
//! `histories` does that at random, and the other modules follow one story each.

mod calls;
mod histories;
mod invariants;
mod promises;
mod shares;
mod signers;
mod standbys;
mod world;

use std::time::Duration;

use kesbox_policy::Identity;

const LEASE: Duration = Duration::from_secs(4);
const SECOND: Duration = Duration::from_secs(1);

/// Root under every bundle.
const ADMIN: Identity = Identity::from_bytes([1; 32]);
/// Clients that bundles may name.
const APPS: [Identity; 2] = [Identity::from_bytes([2; 32]), Identity::from_bytes([3; 32])];
const STRANGER: Identity = Identity::from_bytes([4; 32]);
