//! What control keeps on the encrypted partition.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::appliance::protocol::Fingerprint;
use crate::appliance::settings::{SealingKey, Settings};
use crate::appliance::{AGENT_STATE, CONTROL_STATE, RUNTIME, STATE, disk, stored, system};
use crate::files::{self, Access};
use crate::tls::{certificate, pem};

const KEYS: &str = "keys.json";
const SETTINGS: &str = "settings.json";

/// Proof that the partition is mounted.
pub(super) struct State {
    pub sealing_key: SealingKey,
    gateway_pem: Zeroizing<String>,
}

#[derive(Serialize, Deserialize)]
struct Keys {
    sealing: Zeroizing<String>,
    gateway: Zeroizing<String>,
}

impl State {
    /// Also returns the confirmed settings, which a new appliance does not have.
    pub fn open() -> Result<(Self, Option<Settings>)> {
        disk::open()?;
        if let Err(error) = keep_journal() {
            tracing::error!("logs will not outlive a reboot: {error:#}");
        }
        // A lost file must not reopen enrolment where an agent has been at work.
        if !std::fs::exists(AGENT_STATE)? && !path(SETTINGS).try_exists()? {
            files::create_private_folder(CONTROL_STATE.as_ref())?;
            let keys =
                Keys { sealing: SealingKey::generate().expose(), gateway: new_gateway_pem()? };
            stored::write(&path(KEYS), &keys)?;
            stored::write(&path(SETTINGS), &None::<()>)?;
        }
        let keys: Keys = stored::read(&path(KEYS))?.context("the appliance's keys are missing")?;
        let settings = stored::read(&path(SETTINGS))?.context("the settings are missing")?;
        Ok((Self { sealing_key: keys.sealing.parse()?, gateway_pem: keys.gateway }, settings))
    }

    pub fn gateway_key(&self) -> Result<rcgen::KeyPair> {
        Ok(rcgen::KeyPair::from_pem(&self.gateway_pem)?)
    }

    pub fn commit(&self, settings: &Settings) -> Result<()> {
        stored::write(&path(SETTINGS), &settings.content)
    }
}

pub(super) fn path(name: &str) -> PathBuf {
    Path::new(CONTROL_STATE).join(name)
}

/// Puts the gateway's key where its unit loads it from. A locked appliance makes one up.
pub(super) fn publish_gateway_key(state: Option<&State>) -> Result<Fingerprint> {
    let text = state.map_or_else(new_gateway_pem, |state| Ok(state.gateway_pem.clone()))?;
    let file = Path::new(RUNTIME).join("gateway.pem");
    files::write(&file, text.as_bytes(), Access::Owner)?;
    Ok(Fingerprint::of(&certificate::identity_of(&pem::read_certificates(&file)?[0])?))
}

fn new_gateway_pem() -> Result<Zeroizing<String>> {
    // The key also signs offers, which signers verify on this curve and no other.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384)?;
    let certificate = rcgen::CertificateParams::new(["kesbox".to_owned()])?.self_signed(&key)?;
    Ok((key.serialize_pem() + &certificate.pem()).into())
}

/// The machine ID changes at each boot, and journald's folder is named after it.
fn keep_journal() -> Result<()> {
    let machine = files::read_text("/etc/machine-id".as_ref(), 64)?;
    let (link, folder) =
        (Path::new("/var/log/journal").join(machine.trim()), Path::new(STATE).join("journal"));
    if !link.is_symlink() {
        files::create_private_folder(&folder)?;
        files::create_private_folder(files::folder_of(&link))?;
        symlink(folder, link)?;
    }
    system::run(Command::new("journalctl").arg("--flush")).map(drop)
}
