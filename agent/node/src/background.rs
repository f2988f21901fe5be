//! Chores beside the requests: declared keys, early warnings, readiness and systemd's watchdog.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kesbox_keystore::{KeyError, Keystore};
use sd_notify::NotifyState;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::node::Node;
use crate::config::Config;
use crate::failure::{Failure, Result};
use crate::tls::EXPIRY_WARNING;
use kesbox_audit::{Action, Change};

/// The unit's `StatusErrno` while the node is not ready. Programs read that, and people the text.
pub const NOT_READY: u32 = nix::libc::EAGAIN as u32;

/// Follows each load of the configuration.
pub async fn apply(node: &Arc<Node>, config: &Config) {
    warn_of_expiry(node);
    let owner = config.root().ok().flatten().map(|root| root.to_string());
    let creating = tokio::spawn(create_declared(node.clone(), config.keys.clone(), owner));
    // They are there for the first request, unless the HSM or the store is down.
    if node.known_fault().is_none() {
        let _ = timeout(Duration::from_secs(5), creating).await;
    }
}

/// Loads the keys that were in use before a restart. After a second it goes on in the background,
/// since a request for a key that is still cold loses less than that.
pub async fn warm_up(node: &Node) {
    let (keystore, status) = (node.keystore.clone(), node.keystore.status());
    if status.store.is_ok() && status.hsm.is_ok() {
        let warming = tokio::spawn(async move {
            if let Err(error) = keystore.warm_up().await {
                tracing::warn!("cannot load the keys that were in use before the start: {error}");
            }
        });
        let _ = timeout(Duration::from_secs(1), warming).await;
    }
}

/// Completes the audit log's account of the key changes that a crash cut short. Call it before the
/// first change of this run. It works in the background.
pub fn close_interrupted(node: Arc<Node>) {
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
        while let Err(error) = node.audit.changes().close_interrupted(started, &versions).await {
            tracing::warn!("cannot yet log what came of changes before the last crash: {error:#}");
            sleep(Duration::from_secs(30)).await;
        }
    });
}

/// Keeps the rules and the lease up to date until the task is aborted. It must outlast the requests.
pub fn follow_rules(node: &Node) -> JoinHandle<()> {
    let source = node.rule_source.clone();
    tokio::spawn(async move { source.run().await })
}

/// Never returns.
pub async fn run(node: &Arc<Node>) {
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
    tokio::join!(
        watchdog,
        warnings,
        report_readiness(node),
        upgrade_audit_log(node),
        node.watch_keys(),
        node.keystore.keep_copies(),
        node.keystore.keep_continuous_copy(),
        node.kes_move.follow(&node.keystore),
        node.keep_saving_uses()
    );
}

/// Until its store is past format 1, a node may go back to the first release and its log format.
async fn upgrade_audit_log(node: &Node) {
    while node.keystore.status().format.is_none_or(|format| format < 2) {
        sleep(Duration::from_millis(200)).await;
    }
    node.audit.upgrade();
}

/// Tells the log and systemd of each change, from what the node's own checks have found.
async fn report_readiness(node: &Node) {
    let mut reported = None;
    loop {
        let (errno, status) = match node.known_fault() {
            None => (0, "ready".to_owned()),
            Some(fault) => (NOT_READY, format!("not ready: {}", fault.replace('\n', " "))),
        };
        if reported.as_ref() != Some(&status) {
            let _ = sd_notify::notify(&[NotifyState::Errno(errno), NotifyState::Status(&status)]);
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
    let settings = Arc::downgrade(&node.settings.load());
    for name in names {
        while let Err(error) = create_if_new(&node, &name, owner.clone()).await {
            tracing::error!(
                "cannot create the declared key {name} yet: {:#}",
                anyhow::Error::from(error)
            );
            sleep(Duration::from_secs(5)).await;
            // A reload declares keys of its own, which need not be these.
            if settings.as_ptr() != Arc::as_ptr(&node.settings.load()) {
                return;
            }
        }
    }
}

async fn create_if_new(node: &Arc<Node>, name: &str, owner: Option<String>) -> Result<()> {
    let change = Change::new(Action::KeyCreate).key(name).with("declared", true);
    let create = async |keys: Keystore| keys.create_once(name, owner).await.map(drop);
    match node.clone().change_key(change, None, create).await.0 {
        Err(Failure::Key(KeyError::AlreadyExists)) => Ok(()),
        created => created,
    }
}
