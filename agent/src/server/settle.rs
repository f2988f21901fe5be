//! Completing the audit log's account of the key changes that a crash cut short.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kesbox_keystore::KeyError;

use super::node::Node;

const RETRY: Duration = Duration::from_secs(30);

/// Call it before the first change of this run. It works in the background.
pub(super) fn start(node: Arc<Node>) {
    let started = Timestamp::now();
    let keystore = node.keystore.clone();
    let versions = move |name: String| {
        let keystore = keystore.clone();
        async move {
            match keystore.versions(&name).await {
                Err(KeyError::NotFound) => Ok(Vec::new()),
                found => Ok(found?),
            }
        }
    };
    tokio::spawn(async move {
        while let Err(error) = node.audit.changes().settle(started, &versions).await {
            tracing::warn!("cannot yet log what came of changes before the last crash: {error:#}");
            tokio::time::sleep(RETRY).await;
        }
    });
}
