//! Enrolment: the one time that settings bring their own trust file, from whoever reads the console.
//!
//! The appliance cannot know who the right signers are. It logs every attempt with its signatures,
//! and they look for their own there.
//!
//! A failed attempt deletes nothing, so no token, store or share can be lost by trying again.

use std::collections::BTreeMap;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Expected, Quoted, is_valid_name};
use zeroize::Zeroizing;

use super::callers::Caller;
use super::trial::Purpose;
use super::{Control, state};
use crate::appliance::channel::Channel;
use crate::appliance::disk_recovery::SealedDiskKey;
use crate::appliance::protocol::{Enrolment, Shares};
use crate::appliance::settings::{self, File, Settings};
use crate::appliance::{SHARES, stored, system};
use crate::audit::Action;
use crate::files;

const PIN: &str = "hsm/secrets/pin";
const TOKENS: &str = "/var/lib/kesbox/hsm";

impl Control {
    pub(super) fn enrol(
        &self,
        caller: &Caller,
        enrolment: Enrolment,
        channel: &mut Channel,
    ) -> Result<()> {
        let bundle = channel.receive_bundle()?;
        let mut turn = self.begin_change(caller)?;
        let key = &self.state()?.sealing_key;
        ensure!(
            self.view().confirmed.is_none(),
            "this appliance is enrolled; it now takes only signed bundles"
        );
        let name = &enrolment.name;
        ensure!(
            is_valid_name(name),
            "the name {} must be 1 to 80 of A-Z a-z 0-9 _ -",
            Quoted(name)
        );

        let mut settings = Settings::of_bundle(bundle.candidate(), name, key, None)?;
        let verified =
            settings.trust.verify(&bundle, Expected { kind: settings::KIND, fleet: None })?;
        ensure!(
            settings.sheet.operators.contains(&caller.identity),
            "you ({}) are not among the `operators` in appliance.yaml",
            caller.identity
        );
        let files = &mut settings.content.files;
        ensure!(
            files.contains_key(PIN) != enrolment.trial_token,
            "give either {PIN} or --trial-token"
        );
        if enrolment.trial_token {
            let pin = trial_token().context("cannot create the trial token")?;
            files.insert(PIN.to_owned(), File(pin.as_bytes().into()));
        }
        let change = caller.brings(Action::Settings, &verified).with("enrolment", &enrolment);
        self.begin_trial(&mut turn, settings, Purpose::Enrolment(enrolment), change, channel)
    }

    pub(super) fn shares(&self) -> Result<Shares> {
        let mut store = BTreeMap::new();
        if self.enrolled().is_ok() && std::fs::exists(SHARES)? {
            for entry in std::fs::read_dir(SHARES)? {
                let entry = entry?;
                store.insert(
                    entry.file_name().display().to_string(),
                    files::read_text(&entry.path(), files::MIB)?,
                );
            }
        }
        Ok(Shares {
            store,
            disk: SealedDiskKey::published()?.map(|key| key.shares).unwrap_or_default(),
        })
    }
}

/// Returns the PIN of the built-in token, which is made on first use.
fn trial_token() -> Result<Zeroizing<String>> {
    let random_pin = || Zeroizing::new(hex::encode(kesbox_keystore::crypto::random::<16>()));
    let pin_file = state::path("trial-pin.json");
    let pin = stored::read(&pin_file)?.unwrap_or_else(random_pin);
    stored::write(&pin_file, &pin)?;

    let worker = system::user("kesbox-hsm")?;
    let (uid, gid) = (worker.uid.as_raw(), worker.gid.as_raw());
    files::create_private_folder(TOKENS.as_ref())?;
    chown(TOKENS, Some(uid), Some(gid))?;
    if Path::new(TOKENS).read_dir()?.next().is_none() {
        let mut create = Command::new("softhsm2-util");
        create.uid(uid).gid(gid).env("SOFTHSM2_CONF", "/usr/share/kesbox/softhsm2.conf");
        create.args([
            "--init-token",
            "--free",
            "--label",
            "kesbox",
            "--pin",
            &pin,
            "--so-pin",
            &random_pin(),
        ]);
        system::run(&mut create)?;
    }
    Ok(pin)
}
