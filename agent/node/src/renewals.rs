//! Following known clients' certificates, to say which of them are about to expire.

use std::collections::HashMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kesbox_policy::{Identity, Rules};

use crate::Node;
use crate::gate::Caller;
use crate::peer::Peer;
use crate::status::{ClientsStatus, ExpiringClient};
use crate::tls::{EXPIRY_WARNING, Term};

const LOOK_AGAIN: Duration = Duration::from_secs(15);
const LISTED: usize = 20;

impl Node {
    /// Follows an open connection's certificate. It ends when a client that is named by its issuer
    /// should connect again, since only a new handshake can show a renewed certificate.
    pub async fn until_renewal_is_due(&self, caller: &Caller) {
        let Some(peer) = caller.peer.as_deref() else { return std::future::pending().await };
        let connected = Timestamp::now();
        loop {
            let due = self.observe(peer, connected);
            let left = due.map(|due| due.duration_since(Timestamp::now()));
            let left = left.map_or(LOOK_AGAIN, |left| left.try_into().unwrap_or_default());
            tokio::time::sleep(left.min(LOOK_AGAIN)).await;
            let rules = self.rules.load();
            // It may have another certificate by now, in place of one that is refused.
            let is_refused = !rules.knows(&peer.identity_under(&rules));
            if due.is_some_and(|due| due <= Timestamp::now())
                || (is_refused && peer.names_under(&rules).claims_one)
            {
                return;
            }
        }
    }

    pub(crate) fn clients_status(&self) -> ClientsStatus {
        let (rules, acceptor, now) = (self.rules.load(), self.acceptor(), Timestamp::now());
        // A certificate that `tls.ca` holds is known before its client has ever connected.
        for (key, term) in acceptor.terms.iter().filter(|(key, _)| rules.knows(key)) {
            self.seen_clients.note(*key, *key, term.end, term.due);
        }
        let due = self.seen_clients.due_at(now).into_iter();
        let mut ends = HashMap::<_, _>::from_iter(due.map(|(client, end)| (client, (end, false))));
        for client in rules.issued_clients() {
            if client.issuer.expiry.duration_since(now) < EXPIRY_WARNING {
                let end = ends.entry(client.identity).or_insert((Timestamp::MAX, false));
                *end = std::cmp::min_by_key((client.issuer.expiry, true), *end, |(at, _)| *at);
            }
        }
        let matters = |client: &Identity| {
            rules.knows(client)
                && (acceptor.authorities.is_some() || rules.issued_client(client).is_some())
        };
        let mut ends = Vec::from_iter(ends.into_iter().filter(|(client, _)| matters(client)));
        ends.sort_unstable_by_key(|(identity, end)| (*end, *identity));
        let listed = ends.iter().take(LISTED).map(|&(identity, (expiry, is_of_issuer))| {
            ExpiringClient { identity, label: label_of(&rules, &identity), expiry, is_of_issuer }
        });
        ClientsStatus { expiring_count: ends.len() as u64, expiring: listed.collect() }
    }

    /// Returns when the connection should end, if that is for this module to say.
    fn observe(&self, peer: &Peer, connected: Timestamp) -> Option<Timestamp> {
        let rules = self.rules.load();
        let (identity, first) = (peer.identity_under(&rules), peer.chain.first()?);
        let term_until = |end| Term::cut_short(first, end).ok();
        if !rules.knows(&identity) {
            let complaint = peer.names_under(&rules).complaint.take();
            if let Some(why) = complaint.filter(|_| self.log_limit.allows()) {
                tracing::warn!(req.identity = %peer.key, "a client's name does not count: {why}");
            }
            return None;
        }
        if identity == peer.key {
            // Under `tls.auth: off` there is no end, since the key alone counts.
            let acceptor = Some(self.acceptor()).filter(|it| it.authorities.is_some())?;
            let term = term_until(acceptor.trusted_until(&peer.chain).ok()?)?;
            self.seen_clients.note(identity, peer.key, term.end, term.due);
            return None;
        }
        let term = term_until(peer.names_under(&rules).end?)?;
        // Such a client may have renewed unseen, or be a job that has ended. It is late only if it
        // connects with a certificate that is due.
        let is_late = connected >= term.due;
        let warn_from = if is_late { term.due } else { Timestamp::MAX };
        self.seen_clients.note(identity, peer.key, term.end, warn_from);
        let past_the_end = term.end.checked_add(SignedDuration::from_secs(1)).ok();
        if is_late { past_the_end } else { Some(term.due) }
    }
}

fn label_of(rules: &Rules, identity: &Identity) -> Option<String> {
    rules.policy_of(identity)?.label(identity).map(str::to_owned)
}
