//! Chores beside the requests: declared keys, early warnings, readiness and systemd's watchdog.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kesbox_keystore::KeyError;
use sd_notify::NotifyState;
use tokio::time::{sleep, timeout};

use super::node::Node;
use crate::audit::{Action, Change};
use crate::config::Config;
use crate::tls::EXPIRY_WARNING;

/// Follows each load of the configuration.
pub(super) async fn apply(node: &Arc<Node>, config: &Config) {
    warn_of_expiry(node);
    let owner = config.root().ok().flatten().map(|root| root.to_string());
    let creating = tokio::spawn(create_declared(node.clone(), config.keys.clone(), owner));
    // They are there for the first request, unless the HSM or the store is down.
    if node.known_fault().is_none() {
        let _ = timeout(Duration::from_secs(5), creating).await;
    }
}

/// Never returns.
pub(super) async fn run(node: &Node) {
    let watchdog = async {
        let Some(period) = sd_notify::watchdog_enabled() else { return };
        loop {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            sleep(period / 3).await;
        }
    };
    let warnings = async {
        loop {
            sleep(Duration::from_hours(6)).await;
            warn_of_expiry(node);
        }
    };
    tokio::join!(watchdog, warnings, report_readiness(node));
}

/// Tells the log and systemd of each change, from what the node's own checks have found.
async fn report_readiness(node: &Node) {
    let mut reported = None;
    loop {
        let status = match node.known_fault() {
            None => "ready".to_owned(),
            Some(fault) => format!("not ready: {}", fault.replace('\n', " ")),
        };
        if reported.as_ref() != Some(&status) {
            let _ = sd_notify::notify(&[NotifyState::Status(&status)]);
            tracing::info!("the node is {status}");
            reported = Some(status);
        }
        sleep(Duration::from_millis(500)).await;
    }
}

fn warn_of_expiry(node: &Node) {
    for (setting, expiry) in node.settings.load().acceptor.expiries() {
        if Timestamp::now().duration_until(expiry) < EXPIRY_WARNING {
            tracing::warn!("the certificate in {setting} expires at {expiry}; replace the file");
        }
    }
}

async fn create_declared(node: Arc<Node>, names: BTreeSet<String>, owner: Option<String>) {
    for name in names {
        while let Err(error) = create_if_new(&node, &name, owner.clone()).await {
            tracing::error!("cannot create the declared key {name} yet: {error:#}");
            sleep(Duration::from_secs(5)).await;
        }
    }
}

async fn create_if_new(node: &Node, name: &str, owner: Option<String>) -> anyhow::Result<()> {
    match node.keystore.describe(name).await {
        Err(KeyError::NotFound) => {}
        found => return Ok(found.map(drop)?),
    }
    let change = Change::new(Action::KeyCreate).key(name).with("declared", true);
    match node.audit.changes().apply(change, node.keystore.create(name, owner)).await? {
        Err(KeyError::AlreadyExists) => Ok(()),
        created => Ok(created?),
    }
}
