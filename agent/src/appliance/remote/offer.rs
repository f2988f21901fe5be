//! What an appliance says of itself for its next order, and its signature on that.
//!
//! The signature lets a signer or a custodian who cannot reach the appliance tell its one-time key
//! from one that the order's author made up.

use anyhow::{Result, ensure};
use aws_lc_rs::signature::{ECDSA_P384_SHA384_ASN1, UnparsedPublicKey};
use kesbox_policy::{Digest, Identity, Trust};
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use serde::{Deserialize, Serialize};

use crate::appliance::credentials::Fingerprint;
use crate::appliance::settings::Custodians;
use crate::appliance::signers::Signers;

/// The gateway's key also signs TLS handshakes, which this sets an offer apart from.
const CONTEXT: &str = "kesbox appliance offer 1";

/// What the appliance's next order must name.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub fleet: String,
    pub version: u64,
    pub target: Target,
}

/// The appliance, and everything about it that decides who ends up with the keys.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub name: String,
    /// The digest of the settings in force.
    pub settings: Digest,
    /// The age key to which shares and inputs are encrypted. It exists only in control's memory.
    pub one_time_key: String,
    pub keys: KeyPlaces,
    #[serde(flatten)]
    pub custodians: Custodians,
}

/// Where the configuration puts keys.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyPlaces {
    pub store: String,
    pub wrapping_key: String,
    pub next_wrapping_key: Option<String>,
    /// Left out when empty, as the first release's commands refuse a field that they do not know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standby_wrapping_keys: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SignedOffer {
    #[serde(flatten)]
    pub offer: Offer,
    pub signature: OfferSignature,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OfferSignature {
    /// Those whom the appliance obeys. Whoever enrolled it chose them.
    signers: Signers,
    /// The gateway's, of which the fingerprint on the console is a hash.
    #[serde(with = "hex")]
    public_key: Vec<u8>,
    #[serde(with = "hex")]
    signature: Vec<u8>,
}

impl Offer {
    pub fn sign(self, trust: &Trust, gateway_key: &KeyPair) -> Result<SignedOffer> {
        let (signers, public_key) = (Signers::of(trust), gateway_key.subject_public_key_info());
        let signature = gateway_key.sign(&self.statement(&signers)?)?;
        Ok(SignedOffer {
            offer: self,
            signature: OfferSignature { signers, public_key, signature },
        })
    }

    /// Checks that this appliance made the offer, and that it obeys no signer outside `trust`.
    pub fn verify(&self, by: &OfferSignature, appliance: Fingerprint, trust: &Trust) -> Result<()> {
        ensure!(
            Fingerprint::of(&Identity::of_public_key(&by.public_key)) == appliance,
            "the order is not from the appliance with fingerprint {appliance}"
        );
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_ASN1, &by.public_key);
        ensure!(
            key.verify(&self.statement(&by.signers)?, &by.signature).is_ok(),
            "the order is not what the appliance offered: its one-time key or another field was altered"
        );
        ensure!(
            by.signers.are_among(&Signers::of(trust)),
            "the appliance obeys a signer's key that is not in your trust file; if that key is \
             retired, first apply settings without it"
        );
        Ok(())
    }

    fn statement(&self, signers: &Signers) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&(CONTEXT, self, signers))?)
    }
}
