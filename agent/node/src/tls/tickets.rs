//! Session tickets that do not hide a renewed certificate.
//!
//! A resumed session has the chain of the first handshake, and earns a new ticket. So each ticket
//! carries the time from which a full handshake is needed, and hands it on to the next.

use std::cell::Cell;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::CertificateDer;
use rustls::server::ProducesTickets;
use zeroize::Zeroizing;

use super::{Term, certificate};

/// A certificate with a name may be replaced early, because its key or its CA is given up.
const WITH_A_NAME: SignedDuration = SignedDuration::from_mins(5);

tokio::task_local! {
    /// For the handshake in progress, in seconds since 1970.
    pub(super) static RESUMABLE_UNTIL: Cell<i64>;
}

#[derive(Debug)]
pub(super) struct Tickets(pub Arc<dyn ProducesTickets>);

/// Call it in a full handshake, with the client's certificate.
pub(super) fn limit_to(first: &CertificateDer) {
    let mut until = Term::of(first).map_or(Timestamp::UNIX_EPOCH, |term| term.due);
    if !certificate::client_names_of(first).is_empty() {
        until = until.min(Timestamp::now() + WITH_A_NAME);
    }
    let _ = RESUMABLE_UNTIL.try_with(|limit| limit.set(until.as_second()));
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        self.0.enabled()
    }

    fn lifetime(&self) -> u32 {
        self.0.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let until = RESUMABLE_UNTIL.try_with(Cell::get).ok()?;
        self.0.encrypt(&Zeroizing::new([&until.to_be_bytes(), session].concat()))
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let plain = Zeroizing::new(self.0.decrypt(ticket)?);
        let (until, session) = plain.split_first_chunk()?;
        let until = i64::from_be_bytes(*until);
        if Timestamp::now().as_second() >= until {
            return None;
        }
        RESUMABLE_UNTIL.try_with(|limit| limit.set(until)).ok()?;
        Some(session.to_vec())
    }
}
