//! The encrypted state partition, and the TPM that opens it.
//!
//! The volume has three kinds of key: the TPM's, the custodians', and one kept inside it, with
//! which the running system replaces the others.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};
use zeroize::Zeroizing;

use super::bindings::{Boot, Volume};
use super::system::run;
use super::{CONTROL_STATE, RUNTIME, STATE, boot, stored};
use crate::files::{self, Access};

const PARTITION: &str = "/dev/disk/by-partlabel/kesbox-state";
const VOLUME: &str = "kesbox-state";
const INNER_KEY: &str = "disk.key";
/// The binding that opened the state in this boot. A container, which is handed its state, has none.
const OWN_BINDING: &str = "/run/kesbox/binding.json";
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

/// Sees to it that the running image, which must be confirmed, is the only one that opens the state.
pub fn shut_out_other_images() -> Result<()> {
    let Some(own) = stored::read(OWN_BINDING.as_ref())? else { return Ok(()) };
    // First, so that the boot loader never chooses an image that is shut out.
    boot::remove_other_kernels()?;
    volume().keep_only(&own, &inner_key(), |own| stored::write(OWN_BINDING.as_ref(), own))
}

/// For an image on trial, which can still give way if the TPM is full or has an owner's password.
pub fn check_can_shut_out(has_custodians: bool) -> Result<()> {
    let Some(own) = stored::read(OWN_BINDING.as_ref())? else { return Ok(()) };
    volume().check_can_keep_only(&own, has_custodians)
}

/// Lets the image with this kernel open the state too, until one of the two shuts the other out.
pub fn admit_image(kernel: &Path) -> Result<()> {
    let next = Boot::Next(boot::pcr_4_with(kernel)?);
    shut_out_other_images()?;
    volume().admit(next, &inner_key()).map(drop)
}

/// Makes a key for the custodians, and revokes any earlier one.
pub fn issue_recovery_key() -> Result<Zeroizing<String>> {
    let mut enrol = Command::new("systemd-cryptenroll");
    enrol.args([PARTITION, "--unlock-key-file"]).arg(inner_key());
    let printed = Zeroizing::new(run(enrol.args(["--recovery-key", "--wipe-slot=recovery"]))?);
    Ok(printed.trim().to_owned().into())
}

pub fn revoke_recovery_key() -> Result<()> {
    run(Command::new("systemd-cryptenroll").args([PARTITION, "--wipe-slot=recovery"])).map(drop)
}

/// Binds the volume to this TPM, firmware and image, in place of the old ones.
pub fn bind_anew(recovery_key: &str) -> Result<()> {
    require_secure_boot()?;
    let file = NamedTempFile::new_in(RUNTIME)?;
    std::fs::write(&file, recovery_key)?;
    let test = ["open", "--test-passphrase", "--disable-external-tokens", PARTITION, "--key-file"];
    run(Command::new("cryptsetup").args(test).arg(file.path()))
        .context("the custodians' key does not open the state")?;
    volume().bind_anew(file.path())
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
    let sealing = volume().prepare_creation(!std::fs::exists(PARTITION)?)?;
    run(Command::new("systemd-repart")
        .args(["--dry-run=no", "--offline=no", "--definitions=/usr/lib/kesbox/repart.d"])
        .args(["--copy-source".as_ref(), seed.path(), "--key-file".as_ref(), &key])
        .args(sealing))?;
    run(Command::new("udevadm").args(["wait", "--timeout=120", PARTITION])).map(drop)
}

fn attach() -> Result<()> {
    let own = volume().open(VOLUME).context("the TPM does not open the state")?;
    stored::write(OWN_BINDING.as_ref(), &own)
}

fn volume() -> Volume<'static> {
    Volume { partition: PARTITION.as_ref(), scratch: RUNTIME.as_ref(), run: &run }
}

fn inner_key() -> PathBuf {
    Path::new(CONTROL_STATE).join(INNER_KEY)
}
