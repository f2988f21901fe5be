//! The certificates and keys that known clients have connected with.

use std::collections::{HashMap, VecDeque};

use jiff::Timestamp;
use kesbox_policy::Identity;
use parking_lot::Mutex;

const REMEMBERED_KEYS: usize = 64;

/// What this node has seen since its start. Only identities that the rules name get an entry.
#[derive(Default)]
pub(crate) struct SeenClients(Mutex<HashMap<Identity, Seen>>);

#[derive(Default)]
struct Seen {
    /// The end of the certificate that lasts longest, and when to warn of it.
    latest: Option<(Timestamp, Timestamp)>,
    /// The keys that a client named by its issuer has used, the newest last.
    keys: VecDeque<Identity>,
}

impl SeenClients {
    /// The client, named by its issuer, that has lately used this key.
    pub fn user_of(&self, key: &Identity) -> Option<Identity> {
        self.0.lock().iter().find(|(_, seen)| seen.keys.contains(key)).map(|(client, _)| *client)
    }

    /// The clients to warn of, and when their certificates end.
    pub fn due_at(&self, now: Timestamp) -> Vec<(Identity, Timestamp)> {
        let due = |seen: &Seen| seen.latest.filter(|(_, warn_from)| *warn_from <= now);
        self.0.lock().iter().filter_map(|(client, seen)| Some((*client, due(seen)?.0))).collect()
    }

    pub fn note(&self, identity: Identity, key: Identity, end: Timestamp, warn_from: Timestamp) {
        let mut all = self.0.lock();
        let seen = all.entry(identity).or_default();
        seen.outlast(end, warn_from);
        if key != identity && !seen.keys.contains(&key) {
            seen.keys.push_back(key);
            if seen.keys.len() > REMEMBERED_KEYS {
                seen.keys.pop_front();
            }
        }
    }
}

impl Seen {
    fn outlast(&mut self, end: Timestamp, warn_from: Timestamp) {
        if self.latest.is_none_or(|(last, from)| end > last || (end == last && warn_from < from)) {
            self.latest = Some((end, warn_from));
        }
    }
}
