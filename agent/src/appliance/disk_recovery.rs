//! The way back when the TPM no longer opens the state: a disk key split among the custodians.
//!
//! The shares are encrypted to their custodians, and lie on the boot partition with the sealed
//! key. A locked appliance can therefore hand out all that is needed but their private keys.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use kesbox_keystore::recovery::{Kit, Purpose, RecoveryInfo, RecoveryKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::settings::{Recovery, Settings};
use super::{CONTROL_STATE, disk, stored};
use crate::files::{self, Access};

const PUBLIC_COPY: &str = "/boot/kesbox-recovery.json";
const TRIAL_COPY: &str = "/boot/kesbox-recovery.room";
/// Present once someone has seen the key, until it has been replaced.
const USED: &str = "/boot/kesbox-recovery.used";
const BINDING: &[u8] = b"kesbox appliance disk key";

#[derive(PartialEq, Serialize, Deserialize)]
pub struct SealedDiskKey {
    pub info: RecoveryInfo,
    #[serde(with = "hex")]
    seal: Vec<u8>,
    pub shares: BTreeMap<String, String>,
    /// What the shares say that they open. Those of the first release say nothing, and are replaced.
    #[serde(default)]
    purpose: Option<Purpose>,
}

impl SealedDiskKey {
    pub fn open(&self, recovery_key: &RecoveryKey) -> Result<Zeroizing<String>> {
        let key = recovery_key.open(&self.seal, BINDING)?;
        Ok(str::from_utf8(&key)?.to_owned().into())
    }

    pub(super) fn published() -> Result<Option<Self>> {
        stored::read(PUBLIC_COPY.as_ref())
    }

    fn publish(&self) -> Result<()> {
        stored::write(PUBLIC_COPY.as_ref(), self)?;
        // On FAT a renamed file stays empty after a power cut, though it and its folder were synced.
        Ok(nix::unistd::syncfs(std::fs::File::open(PUBLIC_COPY)?)?)
    }

    fn is_for(&self, recovery: &Recovery, purpose: &Purpose) -> bool {
        self.purpose.as_ref() == Some(purpose)
            && self.info.threshold() == recovery.threshold
            && self.info.custodians().eq(recovery.custodians.iter().map(ToString::to_string))
    }
}

/// Sees to it that the custodians in these settings, and only they, hold a key that nobody has seen.
///
/// Our own copy is removed first and written last, so an interrupted change is made again.
pub(super) fn entrust(Settings { sheet, content, .. }: &Settings) -> Result<()> {
    let purpose =
        Purpose::ApplianceDisk { fleet: sheet.fleet.clone(), appliance: content.name.clone() };
    let own_copy = Path::new(CONTROL_STATE).join("disk-recovery.json");
    let issued: Option<SealedDiskKey> = stored::read(&own_copy)?;
    match (&sheet.recovery, issued) {
        (None, None) => Ok(()),
        (None, Some(_)) => {
            disk::revoke_recovery_key()?;
            [PUBLIC_COPY.as_ref(), &*own_copy].into_iter().try_for_each(remove)
        }
        (Some(recovery), Some(issued))
            if issued.is_for(recovery, &purpose) && !std::fs::exists(USED)? =>
        {
            let is_intact =
                SealedDiskKey::published().is_ok_and(|copy| copy.as_ref() == Some(&issued));
            if is_intact { Ok(()) } else { issued.publish() }
        }
        (Some(recovery), _) => {
            let Kit { sealer, shares } =
                Kit::issue(&recovery.custodians, recovery.threshold, &purpose, None)?;
            // Issuing revokes the key whose shares are published, so first see that these will fit.
            let size = shares.iter().map(|share| share.text.len()).sum::<usize>() * 2;
            files::write(TRIAL_COPY.as_ref(), &vec![0; size], Access::Owner)?;
            [TRIAL_COPY.as_ref(), &*own_copy].into_iter().try_for_each(remove)?;
            let issued = SealedDiskKey {
                info: sealer.info().clone(),
                seal: sealer.seal(disk::issue_recovery_key()?.as_bytes(), BINDING),
                shares: shares.into_iter().map(|share| (share.name, share.text)).collect(),
                purpose: Some(purpose),
            };
            issued.publish()?;
            remove(USED.as_ref())?;
            stored::write(&own_copy, &issued)
        }
    }
}

/// Makes the TPM open the state from the next boot on. That boot replaces the key.
pub(super) fn unlock(recovery_key: &str) -> Result<()> {
    files::write(USED.as_ref(), b"", Access::Owner)?;
    disk::bind_anew(recovery_key)
}

fn remove(path: &Path) -> Result<()> {
    if path.try_exists()? {
        std::fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
        std::fs::File::open(files::folder_of(path))?.sync_all()?;
    }
    Ok(())
}
