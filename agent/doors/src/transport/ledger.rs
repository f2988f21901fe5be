//! The hard bound on what connections hold: past it, the one that holds most is closed.
//!
//! Room slows only clients that finish their bodies and read their replies. This stops the rest.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kesbox_policy::Identity;
use parking_lot::Mutex;
use tokio::task::{AbortHandle, Id};

/// Whose share a connection counts towards. Strangers can make up any number of identities.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Holder {
    Client(Identity),
    Stranger(IpAddr),
}

impl std::fmt::Display for Holder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Client(identity) => identity.fmt(formatter),
            Self::Stranger(address) => address.fmt(formatter),
        }
    }
}

pub(super) struct Ledger {
    for_each: usize,
    for_all: usize,
    accounts: Mutex<Accounts>,
    is_overdrawn: AtomicBool,
}

#[derive(Default)]
struct Accounts {
    by_holder: HashMap<Holder, Account>,
    /// Includes connections that are being closed, whose memory is not yet free.
    total: usize,
    closing: usize,
    entries: u64,
}

/// A holder's connections that are not being closed.
#[derive(Default)]
struct Account {
    total: usize,
    connections: HashMap<Id, Entry>,
}

struct Entry {
    bytes: usize,
    changed: u64,
    task: AbortHandle,
}

impl Ledger {
    pub(super) fn new(for_each: usize, for_all: usize) -> Self {
        Self { for_each, for_all, accounts: Mutex::default(), is_overdrawn: false.into() }
    }

    /// True only until the connections that were closed for it have been dropped.
    pub(super) fn is_overdrawn(&self) -> bool {
        self.is_overdrawn.load(Relaxed)
    }

    /// Records that `task` holds `now` bytes in place of `before`. Returns who lost a connection.
    pub(super) fn update(
        &self,
        holder: Holder,
        task: &AbortHandle,
        before: usize,
        now: usize,
    ) -> Option<Holder> {
        let accounts = &mut *self.accounts.lock();
        accounts.total = accounts.total - before + now;
        if before > 0 && accounts.remove(holder, task.id()).is_none() {
            accounts.closing = accounts.closing - before + now;
        } else if now > 0 {
            accounts.entries += 1;
            let entry = Entry { bytes: now, changed: accounts.entries, task: task.clone() };
            let account = accounts.by_holder.entry(holder).or_default();
            account.total += now;
            account.connections.insert(task.id(), entry);
        }
        let mut loser = None;
        while accounts.total - accounts.closing > self.for_all
            || accounts.by_holder.get(&holder).is_some_and(|own| own.total > self.for_each)
        {
            loser = accounts.close_largest_of_greediest();
        }
        // Every connection reads this at each turn, so it is written only when it changes.
        if self.is_overdrawn() != (accounts.total > self.for_all) {
            self.is_overdrawn.store(accounts.total > self.for_all, Relaxed);
        }
        loser
    }
}

impl Accounts {
    fn remove(&mut self, holder: Holder, task: Id) -> Option<Entry> {
        let account = self.by_holder.get_mut(&holder)?;
        let entry = account.connections.remove(&task)?;
        account.total -= entry.bytes;
        if account.connections.is_empty() {
            self.by_holder.remove(&holder);
        }
        Some(entry)
    }

    /// Among equals, the one that has been stuck longest goes.
    fn close_largest_of_greediest(&mut self) -> Option<Holder> {
        let (&holder, account) = self.by_holder.iter().max_by_key(|(_, account)| account.total)?;
        let connections = account.connections.iter();
        let (&task, _) = connections.max_by_key(|(_, held)| (held.bytes, Reverse(held.changed)))?;
        let entry = self.remove(holder, task)?;
        self.closing += entry.bytes;
        entry.task.abort();
        Some(holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_greediest_holder_loses_its_largest_connection() {
        let [a, b, c] = [1, 2, 3].map(|last| Holder::Stranger([127, 0, 0, last].into()));
        let tasks = [(); 5].map(|()| tokio::spawn(std::future::pending::<()>()).abort_handle());
        let ledger = Ledger::new(10, 16);
        assert!(ledger.update(a, &tasks[0], 0, 6).is_none());
        assert!(ledger.update(a, &tasks[1], 0, 3).is_none());
        assert!(ledger.update(b, &tasks[2], 0, 7).is_none());
        assert!(ledger.update(c, &tasks[3], 0, 1) == Some(a) && ledger.is_overdrawn());
        // What a closed connection still holds costs nobody else theirs.
        assert!(ledger.update(a, &tasks[0], 6, 9).is_none() && ledger.is_overdrawn());
        assert!(ledger.update(a, &tasks[0], 9, 0).is_none() && !ledger.is_overdrawn());
        assert!(ledger.update(b, &tasks[4], 0, 4) == Some(b) && !ledger.is_overdrawn());
        tokio::task::yield_now().await;
        assert_eq!(tasks.map(|task| task.is_finished()), [true, false, true, false, false]);
    }
}
