//! The operator's answers. They hold no secret, and are kept so that a later run can go on.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kesbox_jobs::custodians::Appointment;
use kesbox_keystore::hsm::TokenUri;
use kesbox_keystore::recovery::{Custodian, Kit, Purpose};
use kesbox_policy::{Quoted, Role, Signer, Trust, is_valid_name};
use serde::{Deserialize, Serialize};

use super::Folder;
use super::fresh::{self, Readers};
use crate::artifacts::Location;
use crate::files::{self, MIB};
use crate::signing::add_signer;

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub format: u32,
    pub fleet: String,
    pub address: SocketAddr,
    pub hosts: Vec<String>,
    pub token: String,
    /// The package's worker may have been given its library already.
    pub module: Option<PathBuf>,
    pub hsm_env: Vec<(String, String)>,
    pub copy_to: String,
    pub signers: Vec<Signer>,
    pub custodians: Vec<Holder>,
    pub threshold: u8,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    pub name: String,
    pub public_key: String,
}

impl Plan {
    pub const FORMAT: u32 = 1;

    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        if !folder.has(Folder::PLAN)? {
            return Ok(None);
        }
        let path = folder.file(Folder::PLAN);
        let plan: Self = serde_json::from_str(&files::read_text(&path, 4 * MIB)?)
            .with_context(|| path.display().to_string())?;
        ensure!(plan.format == Self::FORMAT, "{} is from a later release", path.display());
        Ok(Some(plan))
    }

    /// Refuses what would fail later, while an answer can still be changed by giving another.
    pub fn check(&self, folder: &Folder) -> Result<()> {
        ensure!(is_valid_name(&self.fleet), "{} is not a valid fleet name", Quoted(&self.fleet));
        self.token.parse::<TokenUri>().context("the token")?;
        ensure!(folder.is_packaged() || self.module.is_some(), "give --module");
        self.trust()?;
        Role::BOTH.into_iter().try_for_each(|role| self.holder_of(role).map(drop))?;
        ensure!(self.threshold > 1, "the threshold must be 2 or more, or one custodian has all");
        let Appointment { custodians, threshold, purpose, .. } = self.appointment(folder)?;
        Kit::issue(&custodians, threshold, &purpose, None)?;
        match self.copy_to.parse() {
            Ok(Location::Folder(copy)) => {
                let is_vacant = match copy.exists() {
                    true => copy.read_dir()?.next().is_none(),
                    false => files::folder_of(&copy).is_dir(),
                };
                let remedy = "name an empty folder, or a new one in a folder that exists";
                ensure!(is_vacant, "the copy cannot go to {}; {remedy}", copy.display());
            }
            other => ensure!(
                matches!(other, Ok(Location::S3 { .. })),
                "the copy goes to a folder or to s3://BUCKET/PREFIX"
            ),
        }
        Ok(())
    }

    pub(super) fn save(&self, folder: &Folder) -> Result<()> {
        let json = serde_json::to_string_pretty(self)? + "\n";
        fresh::create(&folder.file(Folder::PLAN), &json, Readers::Only(None))
    }

    pub(super) fn trust(&self) -> Result<Trust> {
        self.signers.iter().try_fold(Trust::default(), |trust, signer| add_signer(&trust, signer))
    }

    /// Who has the first signer of a role. A key in Vault has no holder but its name.
    pub(super) fn holder_of(&self, role: Role) -> Result<&str> {
        let signer = self.signers.iter().find(|it| Role::of_signer(&it.name) == Some(role));
        let signer = signer.with_context(|| format!("no {role} signer is given"))?;
        Ok(signer.holder.as_ref().unwrap_or(&signer.name))
    }

    pub(super) fn appointment(&self, folder: &Folder) -> Result<Appointment> {
        let keys = self.custodians.iter().map(|holder| holder.public_key.parse::<Custodian>());
        Ok(Appointment {
            custodians: keys.collect::<Result<_, _>>()?,
            names: self.custodians.iter().map(|holder| holder.name.clone()).collect(),
            threshold: self.threshold,
            purpose: Purpose::Store,
            folder: folder.file(Folder::SHARES),
        })
    }
}
