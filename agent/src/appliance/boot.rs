//! The kernel images that the boot loader offers, and what the firmware measures of them.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kesbox_policy::Digest;
use serde::Deserialize;

use super::system::{self, run};

const KERNELS: &str = "/boot/EFI/Linux";
const PCRLOCK: &str = "/usr/lib/systemd/systemd-pcrlock";
/// Where the firmware measures each program before it starts it.
const PROGRAMS_PCR: u8 = 4;

/// A record of the TCG's canonical event log.
#[derive(Deserialize)]
struct Event {
    pcr: Option<u8>,
    digests: Vec<Measurement>,
}

#[derive(Deserialize)]
struct Measurement {
    #[serde(rename = "hashAlg")]
    algorithm: String,
    #[serde(with = "hex")]
    digest: Vec<u8>,
}

/// Leaves the boot loader no choice but the running image, which must be confirmed.
pub fn remove_other_kernels() -> Result<()> {
    let own = format!("kesbox_{}.efi", system::version()?);
    // Until an image is confirmed, its name has a count of tries in it.
    ensure!(Path::new(KERNELS).join(&own).try_exists()?, "{own} is not on the boot partition");
    for entry in fs::read_dir(KERNELS)? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        if name.starts_with("kesbox_") && name != own {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(nix::unistd::syncfs(File::open(KERNELS)?)?)
}

/// What PCR 4 would hold, had this boot ended in `kernel`.
pub fn pcr_4_with(kernel: &Path) -> Result<Digest> {
    #[derive(Deserialize)]
    struct Prediction {
        records: Vec<Event>,
    }
    let mut programs = programs_in(serde_json::from_str(&run(Command::new(PCRLOCK).arg("cel"))?)?);
    let actual = fs::read_to_string(format!("/sys/class/tpm/tpm0/pcr-sha256/{PROGRAMS_PCR}"))?;
    ensure!(
        hex::decode(actual.trim())? == replay(&programs).as_bytes(),
        "the firmware's log of this boot does not agree with the TPM"
    );
    programs.pop().context("the firmware does not measure the programs that it starts")?;
    let predicted = run(Command::new(PCRLOCK).arg("lock-pe").arg(kernel))?;
    programs.extend(programs_in(serde_json::from_str::<Prediction>(&predicted)?.records));
    Ok(replay(&programs))
}

fn programs_in(events: Vec<Event>) -> Vec<Vec<u8>> {
    let events = events.into_iter().filter(|event| event.pcr == Some(PROGRAMS_PCR));
    let measurements = events.flat_map(|event| event.digests);
    measurements.filter(|each| each.algorithm == "sha256").map(|each| each.digest).collect()
}

fn replay(digests: &[Vec<u8>]) -> Digest {
    let extend =
        |pcr: Digest, digest: &Vec<u8>| Digest::of(&[pcr.as_bytes(), &digest[..]].concat());
    digests.iter().fold(Digest::from_bytes([0; 32]), extend)
}
