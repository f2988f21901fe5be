//! Who is at the other end of a connection.

use std::cell::{Cell, RefCell, RefMut};
use std::net::IpAddr;
use std::sync::Arc;

use kesbox_audit::Client;
use kesbox_policy::{Identity, Rules};
use rustls::pki_types::CertificateDer;

use crate::peer::Peer;

pub struct Caller {
    /// `None` for a probe that has no certificate.
    pub(crate) peer: Option<Arc<Peer>>,
    pub(super) address: IpAddr,
    pub(super) has_tried_rescue: Cell<bool>,
    /// For the identity that it last had.
    for_audit: RefCell<(Option<Identity>, Client)>,
}

impl Caller {
    /// One that has only a key, and so no name.
    pub fn new(key: Option<Identity>, address: IpAddr) -> Self {
        Self::with_chain(key, Vec::new(), address)
    }

    /// `key` is that of the chain's first certificate, and the handshake has proved it.
    pub fn with_chain(
        key: Option<Identity>,
        chain: Vec<CertificateDer<'static>>,
        address: IpAddr,
    ) -> Self {
        let peer = key.map(|key| Arc::new(Peer::new(key, chain)));
        let for_audit = (key, Client::new(key, address)).into();
        Self { peer, address, has_tried_rescue: false.into(), for_audit }
    }

    pub fn chain(&self) -> &[CertificateDer<'static>] {
        self.peer.as_ref().map_or(&[], |peer| &peer.chain)
    }

    #[inline]
    pub(crate) fn identity_under(&self, rules: &Rules) -> Option<Identity> {
        self.peer.as_ref().map(|peer| peer.identity_under(rules))
    }

    /// `identity` is who `rules` took it for.
    #[inline]
    pub(super) fn for_audit(
        &self,
        identity: Option<Identity>,
        rules: &Rules,
    ) -> RefMut<'_, Client> {
        let mut last = self.for_audit.borrow_mut();
        if last.0 != identity {
            let issued = identity.and_then(|identity| rules.issued_client(&identity));
            let client = match issued.zip(self.peer.as_ref()) {
                Some((issued, peer)) => Client::issued(issued, peer.key, self.address),
                None => Client::new(identity, self.address),
            };
            *last = (identity, client);
        }
        RefMut::map(last, |(_, client)| client)
    }
}
