//! Who the rules take a connection's certificate for.
//!
//! The key is fixed by the handshake. Which of the certificate's names count depends on the bundle
//! and the date, so whatever judges a request asks here, with the very rules that it judges by.

use jiff::Timestamp;
use kesbox_policy::{Digest, Identity, IssuedClient, Quoted, Rules};
use parking_lot::{Mutex, MutexGuard};
use rustls::pki_types::CertificateDer;

use crate::tls::{Authorities, certificate};

/// Each entry that a certificate matches costs a validation, which anyone could ask for.
const MOST_MATCHES: usize = 16;

/// A client that has proved that it holds a key.
pub struct Peer {
    pub(crate) key: Identity,
    /// As it was presented. Under `tls.auth: off`, the handshake has checked none of it.
    pub(crate) chain: Vec<CertificateDer<'static>>,
    names: Mutex<Names>,
}

/// What validating the chain under one bundle has shown.
#[derive(Default)]
pub(crate) struct Names {
    bundle: Option<Digest>,
    /// The entries whose issuer vouches for the certificate.
    vouched: Vec<Identity>,
    /// The last second for which all of them are known to.
    pub end: Option<Timestamp>,
    /// Whether it has any entry's name, rightly or not.
    pub claims_one: bool,
    /// Why an entry that it matches does not count.
    pub complaint: Option<String>,
}

impl Peer {
    pub(crate) fn new(key: Identity, chain: Vec<CertificateDer<'static>>) -> Self {
        Self { key, chain, names: Mutex::default() }
    }

    #[inline]
    pub(crate) fn identity_under(&self, rules: &Rules) -> Identity {
        if !rules.has_issued_clients() {
            return self.key;
        }
        rules.identify(self.key, &self.names_under(rules).vouched)
    }

    /// Validates again only for another bundle, or once a certificate on a path has expired.
    pub(crate) fn names_under(&self, rules: &Rules) -> MutexGuard<'_, Names> {
        let mut names = self.names.lock();
        let has_ended = names.end.is_some_and(|end| Timestamp::now().as_second() > end.as_second());
        if has_ended || names.bundle.as_ref() != rules.bundle() {
            *names = Names::of(&self.chain, rules);
        }
        names
    }
}

impl Names {
    #[cold]
    fn of(chain: &[CertificateDer], rules: &Rules) -> Self {
        let mut names = Self { bundle: rules.bundle().copied(), ..Self::default() };
        let Some(first) = chain.first().filter(|_| rules.has_issued_clients()) else {
            return names;
        };
        let listed = certificate::client_names_of(first);
        let matches = listed.iter().flat_map(|name| rules.issued_with(name));
        // One name may be listed under any number of CAs, of which a chain mentions few.
        let issuers = certificate::issuers_in(chain);
        let (near, far): (Vec<_>, Vec<_>) =
            matches.partition(|client| issuers.contains(&client.issuer.subject));
        names.claims_one = !near.is_empty() || !far.is_empty();
        if near.len() > MOST_MATCHES {
            names.complaint = Some(format!("it matches more than {MOST_MATCHES} entries"));
            return names;
        }
        // For a chain that mentions none, one attempt words the complaint.
        let tried = if near.is_empty() { &far[..far.len().min(1)] } else { &near };
        tried.iter().for_each(|client| names.validate(chain, client));
        names.vouched.sort_unstable();
        if !names.vouched.is_empty() && rules.one_of(&names.vouched).is_none() {
            names.complaint = Some("its names are in different policies".into());
        }
        names
    }

    fn validate(&mut self, chain: &[CertificateDer], client: &IssuedClient) {
        match Authorities::vouch_for_client(&client.issuer.der, chain) {
            Ok(end) => {
                self.vouched.push(client.identity);
                self.end = Some(self.end.map_or(end, |other| other.min(end)));
            }
            Err(distrust) => {
                self.complaint = Some(format!("as {}, {distrust}", Quoted(client.name.as_str())));
            }
        }
    }
}
