//! The state of each part of the node, for its operators.

use super::service::readiness;
use crate::server::VERSION;
use crate::server::node::Node;
use crate::wire::{HsmStatus, NodeStatus, StoreStatus};

pub(super) async fn of(node: &Node) -> NodeStatus {
    let not_ready = readiness(node).await.err().map(|error| error.to_string());
    let keys = node.keystore.status();
    let settings = node.settings.load();
    NodeStatus {
        version: VERSION.to_owned(),
        started_at: node.started_at,
        not_ready,
        reload_fault: node.reload_fault.lock().clone(),
        hsm: HsmStatus {
            fault: keys.hsm.err().map(|error| error.to_string()),
            rewrapping: keys.rewrapping,
            lease_seconds: keys.lease_left.as_secs(),
            cached_keys: keys.cached_keys as u64,
        },
        store: StoreStatus {
            id: keys.store_id,
            fault: keys.store.err().map(|error| error.to_string()),
            went_back: keys.went_back,
            versions_in_no_backup: keys.versions_in_no_backup,
            last_backup: keys.last_backup,
            recovery_key: keys.recovery.map(|recovery| recovery.fingerprint().to_string()),
        },
        bundles: node.governor.report().status().cloned(),
        audit: node.audit.status(),
        certificate_expiry: settings.acceptor.expiry,
        ca_expiry: settings.acceptor.ca_expiry,
    }
}
