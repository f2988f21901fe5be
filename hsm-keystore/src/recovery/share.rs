//! One custodian's part of a recovery key: a line of JSON inside an age file.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zeroize::{Zeroize, ZeroizeOnDrop, Zeroizing};

use super::{
    Custodian, FORMAT, Fingerprint, PrivateKey, RecoveryError, RecoveryInfo, check_format,
    custodian,
};

/// A decrypted share.
#[derive(Serialize, Deserialize, Zeroize, ZeroizeOnDrop)]
pub struct Share {
    format: u8,
    #[zeroize(skip)]
    recovery_key: Fingerprint,
    /// The point, from 1, at which the polynomials were evaluated.
    number: u8,
    #[serde(with = "hex")]
    value: [u8; 32],
    /// The first release's shares have none.
    #[zeroize(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    purpose: Option<Purpose>,
}

/// What a share opens. It lies beside the value, so only someone who knows that can misstate it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "opens", rename_all = "kebab-case")]
pub enum Purpose {
    Store,
    ApplianceStore { fleet: String },
    ApplianceDisk { fleet: String, appliance: String },
}

/// An encrypted share, to be written out and handed to its custodian.
#[derive(Clone, Debug)]
pub struct ShareFile {
    /// A file name that is unique to the recovery key and the share.
    pub name: String,
    pub text: String,
}

const MAX_JSON_SIZE: usize = 1024;
/// For an appliance's store. A release that knows only format 1 would ignore the purpose, and
/// release such a share to any key.
const GUARDED_FORMAT: u8 = 2;

impl Share {
    pub fn decrypt(file: &[u8], keys: &[PrivateKey]) -> Result<Self, RecoveryError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u8,
        }

        let json = custodian::decrypt(file, keys, MAX_JSON_SIZE)?;
        let unreadable = |_| RecoveryError::NotAShare;
        let Versioned { format } = serde_json::from_slice(&json).map_err(unreadable)?;
        if format != GUARDED_FORMAT {
            check_format(format)?;
        }
        serde_json::from_slice(&json).map_err(unreadable)
    }

    pub fn encrypt(&self, to: &Custodian) -> Result<ShareFile, RecoveryError> {
        let mut json = Zeroizing::new(Vec::with_capacity(MAX_JSON_SIZE));
        serde_json::to_writer(&mut *json, self).expect("plain data always serialises");
        json.push(b'\n');
        let name = format!("share-{}-{}.age", hex::encode(&self.recovery_key.0[..4]), self.number);
        Ok(ShareFile { name, text: to.encrypt(&json)? })
    }

    /// Refuses a share that is not one of those issued for this recovery key.
    pub fn check(&self, info: &RecoveryInfo) -> Result<(), RecoveryError> {
        let (number, found, expected) = (self.number, self.recovery_key, info.fingerprint());
        if found != expected {
            return Err(RecoveryError::OtherRecoveryKey { number, found, expected });
        }
        match usize::from(number).checked_sub(1).and_then(|index| info.holders.get(index)) {
            Some(holder) if holder.share_digest == self.digest() => Ok(()),
            _ => Err(RecoveryError::WrongShare(number)),
        }
    }

    pub fn number(&self) -> u8 {
        self.number
    }

    pub fn recovery_key(&self) -> Fingerprint {
        self.recovery_key
    }

    pub fn purpose(&self) -> Option<&Purpose> {
        self.purpose.as_ref()
    }

    pub(super) fn from_point(
        recovery_key: Fingerprint,
        point: &blahaj::Share,
        purpose: Purpose,
    ) -> Self {
        let is_guarded = matches!(purpose, Purpose::ApplianceStore { .. });
        let format = if is_guarded { GUARDED_FORMAT } else { FORMAT };
        let value = std::array::from_fn(|index| point.y[index].0);
        Self { format, recovery_key, number: point.x.0, value, purpose: Some(purpose) }
    }

    pub(super) fn to_point(&self) -> blahaj::Share {
        let bytes = Zeroizing::new([&[self.number][..], &self.value].concat());
        blahaj::Share::try_from(bytes.as_slice()).expect("a point needs two bytes, and has 33")
    }

    pub(super) fn digest(&self) -> [u8; 32] {
        let hash = Sha256::new_with_prefix(b"kesbox recovery share");
        hash.chain_update([self.number]).chain_update(self.value).finalize().into()
    }
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store => f.write_str("every key in a key store"),
            Self::ApplianceStore { fleet } => {
                write!(f, "every key of the appliances in fleet {fleet}")
            }
            Self::ApplianceDisk { fleet, appliance } => {
                write!(f, "the disk of appliance {appliance} in fleet {fleet}")
            }
        }
    }
}
