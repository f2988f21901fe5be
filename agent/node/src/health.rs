//! What a node says of itself: whether it is ready, and each fault under its own name.

use std::time::Duration;

use anyhow::anyhow;
use kesbox_base::files::MIB;
use kesbox_keystore::{KeyError, Moment, Status, StoreError};

use crate::failure::{Failure, Result};
use crate::status::{
    ConfiguredHsm, CopyStatus, DiskStatus, Fault, Faults, HsmStatus, NodeStatus, StoreStatus,
};
use crate::{Node, VERSION};

impl Node {
    /// Asks the store now, and renews the lease if it has ended.
    pub(crate) async fn readiness(&self) -> Result<()> {
        if self.stopping.is_cancelled() {
            return Err(Failure::Stopping);
        }
        if !self.audit.is_writable() {
            return Err(Failure::Unaudited(None));
        }
        self.keystore.ready().await?;
        let source = &self.rule_source;
        let has_lease = Moment::now() < source.lease.end() || source.renew().await.is_ok();
        let unconfirmed = || (!has_lease).then(|| "the rules are not confirmed yet".to_owned());
        let fault = source.not_serving().or_else(unconfirmed).or(source.report().reverify().err());
        fault.map_or(Ok(()), |why| Err(Failure::NoRules(Some(anyhow!(why)))))
    }

    /// Passes through an outage of the HSM or the store, for as long as cached keys are served.
    pub(crate) async fn warm_readiness(&self) -> Result<()> {
        let is_serving = !self.stopping.is_cancelled()
            && self.audit.is_writable()
            && !self.lease_left().is_zero()
            && self.rule_source.not_serving().is_none();
        if is_serving { Ok(()) } else { self.readiness().await }
    }

    /// What keeps the node from serving in full, going by its latest checks.
    pub(crate) fn known_fault(&self) -> Option<String> {
        let keys = self.keystore.status();
        let of_keys = keys.store.err().or(keys.hsm.err()).map(|error| error.to_string());
        self.audit.status().fault.or(of_keys).or_else(|| self.rule_source.not_serving())
    }

    /// How long warm keys would still be served if no check passed from now on.
    pub(crate) fn lease_left(&self) -> Duration {
        self.keystore.status().lease_left.min(self.rule_source.lease.end().since(Moment::now()))
    }

    /// Records of changes are never pruned. Once they are much of what fills the disk, they stop
    /// short of the room that records of requests may yet need, or every request would be refused.
    pub(crate) fn has_room_for_changes(&self) -> bool {
        self.disks.state().is_none_or(|disk| {
            let margin = (disk.size_bytes / 8).min(64 * MIB);
            disk.free_bytes >= self.audit.unused_budget() + margin
                || disk.free_bytes >= 8 * self.audit.changes().size()
        })
    }

    pub(crate) fn status(&self, not_ready: Option<String>) -> NodeStatus {
        let (keys, disks, acceptor) =
            (self.keystore.status(), self.disks.measure(), self.acceptor());
        let mut faults = Fault::of_storage(&keys, &disks);
        let configured = ConfiguredHsm::all(&self.hsms.serving(), &keys);
        faults.extend(Fault::of_hsms(&configured, &keys));
        // A store that went back refuses even names that never existed, and has its own remedy.
        if !keys.unreadable_keys.is_empty() && !keys.went_back {
            let names = keys.unreadable_keys.join(", ");
            let why = format!("these keys do not load whole: {names}; run `kesbox store check`");
            faults.insert(Fault::KeysUnreadable, why);
        }
        if !self.has_room_for_changes() {
            faults.insert(Fault::NoRoomForChanges, Failure::NoRoom.to_string());
        }
        if self.kes_move.was_under_way() {
            faults.insert(Fault::MovingFromKes, Failure::MovingFromKes.to_string());
        }
        let copy = self.keystore.copy_status();
        faults
            .extend(copy.as_ref().and_then(|copy| Some((Fault::CopyFailing, copy.fault.clone()?))));
        NodeStatus {
            version: VERSION.to_owned(),
            started_at: self.started_at,
            not_ready,
            reload_fault: self.reload_fault.lock().clone(),
            faults: faults.into_iter().map(|(fault, why)| (fault.name().into(), why)).collect(),
            hsm: HsmStatus {
                fault: keys.hsm.err().map(|error| error.to_string()),
                configured,
                versions_missing_a_copy: keys.missing_copies,
                rewrapping: keys.rewrapping,
                lease_seconds: self.lease_left().as_secs(),
                cached_keys: keys.cached_keys as u64,
            },
            store: StoreStatus {
                id: keys.store_id,
                fault: keys.store.err().map(|error| error.to_string()),
                went_back: keys.went_back,
                format: keys.format,
                accepts_earlier_key: keys.accepts_earlier_key,
                versions_in_no_backup: keys.versions_in_no_backup,
                last_backup: keys.last_backup,
                recovery_key: keys.recovery.map(|recovery| recovery.fingerprint().to_string()),
            },
            copy: copy.map(|copy| CopyStatus {
                place: copy.place,
                writes_behind: copy.behind,
                checked_at: copy.checked_at,
                repairs: copy.repairs,
            }),
            keys: self.key_findings.lock().status(),
            clients: self.clients_status(),
            disks,
            bundles: self.rule_source.report().status().cloned(),
            audit: self.audit.status(),
            certificate_expiry: acceptor.expiry,
            ca_expiry: acceptor.ca_expiry,
        }
    }
}

impl Fault {
    /// Those that make the loss of one more HSM worse than it should be.
    pub fn of_hsms(configured: &[ConfiguredHsm], keys: &Status) -> Faults {
        let lacking = (keys.missing_copies > 0).then(|| {
            let count = keys.missing_copies;
            format!("{count} key versions lack a copy under an HSM; servers make it when they can")
        });
        let shortfall = ConfiguredHsm::shortfall(configured, keys);
        let faults = [(Self::HsmMissing, shortfall), (Self::CopiesMissing, lacking)];
        faults.into_iter().filter_map(|(fault, why)| Some((fault, why?))).collect()
    }

    /// Those of the store, the node's memory of it, and the disks.
    pub fn of_storage(keys: &Status, disks: &[DiskStatus]) -> Faults {
        let hung = |error: &&KeyError| matches!(error, KeyError::Store(StoreError::Hung(_)));
        let of_store =
            keys.store.as_ref().err().filter(hung).into_iter().chain(keys.writes.as_ref().err());
        let of_store = of_store.map(|error| match error {
            KeyError::Store(StoreError::Hung(_)) => (Self::StoreHung, error.to_string()),
            KeyError::Store(StoreError::Full(_)) => (Self::StoreFull, error.to_string()),
            KeyError::Store(StoreError::ReadOnly(_)) => (Self::StoreReadOnly, error.to_string()),
            _ => (Self::StoreUnwritable, format!("the key store takes no write: {error}")),
        });
        let of_seen =
            keys.seen.as_ref().err().map(|error| (Self::MemoryUnwritable, error.to_string()));
        let of_disks =
            disks.iter().filter_map(DiskStatus::warning).reduce(|a, b| format!("{a}; {b}"));
        of_store.chain(of_seen).chain(of_disks.map(|why| (Self::DiskNearlyFull, why))).collect()
    }
}
