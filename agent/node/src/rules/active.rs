//! The bundle in force, and the keys that it has been served under.

use jiff::Timestamp;
use kesbox_policy::{KeyVersion, VerifiedBundle};

use crate::status::LoadedBundle;

const SHOWN_FAULTS: usize = 10;

pub(super) struct Active {
    pub verified: VerifiedBundle,
    pub loaded_at: Timestamp,
    /// Its deny rules that forbid less than they appear to, which an earlier release accepted.
    pub rule_fault: Option<String>,
    /// The keys that this content has been served under since the start.
    signings: Vec<Signing>,
}

/// The signer and key version of each role.
type Signing = [(String, KeyVersion); 2];

impl Active {
    pub fn after(earlier: Option<&Self>, verified: VerifiedBundle) -> Self {
        let earlier = earlier.filter(|earlier| earlier.verified.digest() == verified.digest());
        let mut signings = earlier.map(|earlier| earlier.signings.clone()).unwrap_or_default();
        signings.push(keys_of(&verified));
        Self { rule_fault: rule_fault(&verified), verified, loaded_at: Timestamp::now(), signings }
    }

    /// Whether this is the active content under keys that it has had before, or under a signer's
    /// earlier key. Taking it would make that key needed again, and would let whoever can write to
    /// the artifact store fill the audit log by switching between copies.
    pub fn has_outgrown(&self, other: &VerifiedBundle) -> bool {
        let (ours, theirs) = (keys_of(&self.verified), keys_of(other));
        let has_earlier_key =
            theirs.iter().zip(&ours).any(|(new, old)| new.0 == old.0 && new.1 < old.1);
        other.digest() == self.verified.digest()
            && (has_earlier_key || self.signings.contains(&theirs))
    }
}

fn rule_fault(verified: &VerifiedBundle) -> Option<String> {
    let rules = verified.rules(None);
    let mut faults = rules.weak_denials();
    let mut shown =
        Vec::from_iter(faults.by_ref().take(SHOWN_FAULTS).map(|fault| fault.to_string()));
    shown.extend(
        Some(faults.count()).filter(|&more| more > 0).map(|more| format!("and {more} more")),
    );
    (!shown.is_empty()).then(|| format!("the active bundle needs mending: {}", shown.join("; ")))
}

fn keys_of(verified: &VerifiedBundle) -> Signing {
    let signatures = verified.attestations().each_ref().map(|attested| &attested.signature);
    signatures.map(|signature| (signature.signer.clone(), signature.key_version))
}

impl From<&Active> for LoadedBundle {
    fn from(Active { verified, loaded_at, .. }: &Active) -> Self {
        let manifest = verified.manifest();
        Self {
            digest: *verified.digest(),
            version: manifest.version,
            author: manifest.author.clone(),
            ticket: manifest.ticket.clone(),
            signatures: verified.attestations().to_vec(),
            loaded_at: *loaded_at,
        }
    }
}
