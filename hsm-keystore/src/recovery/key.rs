//! Splitting a new recovery key among custodians, and putting it together again.

use std::collections::{BTreeMap, HashMap};

use blahaj::Sharks;
use zeroize::Zeroizing;

use super::info::Holder;
use super::seal::Root;
use super::{
    Custodian, Fingerprint, MAX_CUSTODIANS, Purpose, RecoveryError, RecoveryInfo, Sealer, Share,
    ShareFile,
};
use crate::crypto::{kernel, random};

/// All that remains of a new recovery key: the means to seal to it, and its shares.
pub struct Kit {
    pub sealer: Sealer,
    /// In the order of the custodians. Save them before anything is sealed.
    pub shares: Vec<ShareFile>,
}

/// A recovery key put together from its shares.
pub struct RecoveryKey {
    sealer: Sealer,
    /// Its own root first, then those of the keys that it replaced.
    roots: Vec<Root>,
}

const PREDECESSORS_BINDING: &[u8] = b"kesbox recovery predecessors";

impl Kit {
    /// A store's first recovery key.
    pub fn new(custodians: &[Custodian], threshold: u8) -> Result<Self, RecoveryError> {
        Self::issue(custodians, threshold, &Purpose::Store, None)
    }

    /// Makes a recovery key that any `threshold` of the custodians can put together. Its shares
    /// also open what was sealed to the key that it `replaces`, whose shares open nothing new.
    pub fn issue(
        custodians: &[Custodian],
        threshold: u8,
        purpose: &Purpose,
        replaces: Option<&RecoveryKey>,
    ) -> Result<Self, RecoveryError> {
        check_custodians(custodians, threshold)?;
        let root = Root::new(&Zeroizing::new(random()));
        let fingerprint = Fingerprint::of(&root.public_key);

        let (mut holders, mut shares) = (Vec::new(), Vec::new());
        let (sharks, mut kernel) = (Sharks(threshold), kernel());
        for (custodian, point) in
            custodians.iter().zip(sharks.dealer_rng(&*root.bytes, &mut kernel))
        {
            let share = Share::from_point(fingerprint, &point, purpose.clone());
            shares.push(share.encrypt(custodian)?);
            holders
                .push(Holder { public_key: custodian.to_string(), share_digest: share.digest() });
        }

        let predecessors = replaces.iter().flat_map(|key| &key.roots);
        let predecessors: Vec<&[u8]> = predecessors.map(|root| &root.bytes[..]).collect();
        let predecessors = root.seal(&Zeroizing::new(predecessors.concat()), PREDECESSORS_BINDING);
        let secret = &root.sealing_secret;
        let info = RecoveryInfo::new(root.public_key, threshold, holders, predecessors, secret);
        Ok(Self { sealer: Sealer::new(info, secret.expose())?, shares })
    }
}

impl RecoveryKey {
    /// Puts the key together, and proves that `info` is the description it was issued with.
    pub fn combine(info: &RecoveryInfo, shares: &[Share]) -> Result<Self, RecoveryError> {
        info.check_format()?;
        let mut points = BTreeMap::new();
        for share in shares {
            share.check(info)?;
            points.insert(share.number(), share.to_point());
        }
        let too_few = RecoveryError::TooFewShares { have: points.len(), need: info.threshold() };
        let bytes = Sharks(info.threshold()).recover(points.values()).map_err(|_| too_few)?;
        let root = Root::new(&Zeroizing::new(bytes).as_chunks().0[0]);

        let sealer = Sealer::new(info.clone(), root.sealing_secret.expose())?;
        let predecessors = root
            .open(&info.predecessors, PREDECESSORS_BINDING)
            .ok_or(RecoveryError::InfoNotAuthentic)?;
        let mut roots = vec![root];
        roots.extend(predecessors.as_chunks().0.iter().map(Root::new));
        Ok(Self { sealer, roots })
    }

    /// Opens a seal made to this key, or to one that it replaced.
    pub fn open(&self, seal: &[u8], binding: &[u8]) -> Result<Zeroizing<Vec<u8>>, RecoveryError> {
        let opened = self.roots.iter().find_map(|root| root.open(seal, binding));
        opened.ok_or(RecoveryError::SealNotAuthentic)
    }

    pub fn sealer(&self) -> &Sealer {
        &self.sealer
    }
}

fn check_custodians(custodians: &[Custodian], threshold: u8) -> Result<(), RecoveryError> {
    if !(1..=MAX_CUSTODIANS).contains(&custodians.len()) {
        return Err(RecoveryError::CustodianCount(custodians.len()));
    }
    if !(1..=custodians.len()).contains(&threshold.into()) {
        return Err(RecoveryError::Threshold { threshold, custodians: custodians.len() });
    }
    let mut seen = HashMap::new();
    for (custodian, number) in custodians.iter().zip(1..) {
        if let Some(first) = seen.insert(custodian.to_string(), number) {
            return Err(RecoveryError::SameCustodian(first, number));
        }
    }
    Ok(())
}
