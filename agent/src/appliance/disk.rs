//! The encrypted state partition, and the TPM that opens it.
//!
//! The volume has three keys: the TPM's, the custodians', and one kept inside it, with which the
//! running system replaces the custodians'.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};
use zeroize::Zeroizing;

use super::system::run;
use super::{CONTROL_STATE, RUNTIME, STATE};
use crate::files::{self, Access};

const PARTITION: &str = "/dev/disk/by-partlabel/kesbox-state";
const VOLUME: &str = "kesbox-state";
const INNER_KEY: &str = "disk.key";
const SECURE_BOOT: &str =
    "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c";

/// Mounts the state. The first boot creates it, along with the second system slot.
pub fn open() -> Result<()> {
    let state = Path::new(STATE);
    std::fs::create_dir_all(state)?;
    if state.metadata()?.dev() != files::folder_of(state).metadata()?.dev() {
        return Ok(());
    }
    require_secure_boot()?;
    let attached = partition().context("cannot partition the disk").and_then(|()| attach());
    // From here on the TPM opens nothing, so a volume that someone put in our place cannot be
    // used as a foothold from which to open the real one.
    let closed = run(Command::new("/usr/lib/systemd/systemd-pcrextend").args(["--pcr=15", VOLUME]));
    attached.and(closed)?;
    let volume = format!("/dev/mapper/{VOLUME}");
    run(Command::new("mount").args(["-t", "ext4", "-o", "nodev,nosuid,noexec", &volume, STATE]))?;
    Ok(())
}

/// Makes a key for the custodians, and revokes any earlier one.
pub fn issue_recovery_key() -> Result<Zeroizing<String>> {
    let mut enrol = enrol_with(&Path::new(CONTROL_STATE).join(INNER_KEY));
    let printed = Zeroizing::new(run(enrol.args(["--recovery-key", "--wipe-slot=recovery"]))?);
    Ok(printed.trim().to_owned().into())
}

pub fn revoke_recovery_key() -> Result<()> {
    wipe("recovery")
}

/// Binds the volume to this TPM and this firmware, in place of the old ones.
pub fn bind_anew(recovery_key: &str) -> Result<()> {
    require_secure_boot()?;
    let file = NamedTempFile::new_in(RUNTIME)?;
    std::fs::write(&file, recovery_key)?;
    let test = ["open", "--test-passphrase", "--disable-external-tokens", PARTITION, "--key-file"];
    run(Command::new("cryptsetup").args(test).arg(file.path()))
        .context("the custodians' key does not open the state")?;
    // In one step, an unchanged policy would count as enrolled already, even on another TPM.
    wipe("tpm2")?;
    run(enrol_with(file.path()).args(tpm_policy())).map(drop)
}

fn require_secure_boot() -> Result<()> {
    ensure!(
        std::fs::read(SECURE_BOOT).is_ok_and(|variable| variable.last() == Some(&1)),
        "Secure Boot is off; turn it on in the firmware, with the image's certificate enrolled"
    );
    Ok(())
}

/// Adds what is missing. The table is written last, so a power cut leaves no half-made volume.
fn partition() -> Result<()> {
    let seed = TempDir::new_in(RUNTIME)?;
    let key = seed.path().join(INNER_KEY);
    let text = Zeroizing::new(hex::encode(kesbox_keystore::crypto::random::<32>()));
    files::write(&key, text.as_bytes(), Access::Owner)?;
    run(Command::new("systemd-repart")
        .args(["--dry-run=no", "--offline=no", "--definitions=/usr/lib/kesbox/repart.d"])
        .args(["--copy-source".as_ref(), seed.path(), "--key-file".as_ref(), &key])
        .args(tpm_policy()))?;
    run(Command::new("udevadm").args(["wait", "--timeout=120", PARTITION])).map(drop)
}

fn attach() -> Result<()> {
    let arguments = ["attach", VOLUME, PARTITION, "none", "tpm2-device=auto,headless=yes"];
    let attached = run(Command::new("systemd-cryptsetup").args(arguments));
    attached.map(drop).context("the TPM does not open the state")
}

/// Our Secure Boot keys (PCR 7) and an image that we signed (11), with nothing added to its
/// command line, credentials or initrd (12, 13), and no volume opened yet (15).
fn tpm_policy() -> [String; 4] {
    let untouched = |pcr| format!("{pcr}:sha256={}", "0".repeat(64));
    [
        "--tpm2-device=auto".into(),
        format!("--tpm2-pcrs=7:sha256+{}", [12, 13, 15].map(untouched).join("+")),
        "--tpm2-public-key=/run/systemd/tpm2-pcr-public-key.pem".into(),
        "--tpm2-public-key-pcrs=11".into(),
    ]
}

fn enrol_with(key: &Path) -> Command {
    let mut command = Command::new("systemd-cryptenroll");
    command.args([PARTITION.as_ref(), "--unlock-key-file".as_ref(), key]);
    command
}

fn wipe(kind: &str) -> Result<()> {
    run(Command::new("systemd-cryptenroll").args([PARTITION, "--wipe-slot", kind])).map(drop)
}
