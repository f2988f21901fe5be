//! `kesbox appliance shares` and `unlock`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kesbox_policy::Quoted;

use crate::appliance::client::ApplianceArgs;
use crate::appliance::disk_recovery::SealedDiskKey;
use crate::appliance::protocol::{self, Request};
use crate::cli::output::{Inert, print_line};
use crate::cli::recover::ShareArgs;
use crate::files::{self, Access};

#[derive(clap::Args)]
pub struct Shares {
    /// The shares of the disk's key, for `unlock`, instead of those that enrolment made for the store
    #[arg(long)]
    disk: bool,

    /// The folder to write them to
    #[arg(short, long, value_name = "DIR")]
    out: PathBuf,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

#[derive(clap::Args)]
pub struct Unlock {
    #[command(flatten)]
    shares: ShareArgs,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

impl Shares {
    pub fn run(self) -> Result<()> {
        let all: protocol::Shares =
            self.appliance.connect()?.request(&Request::Shares)?.receive()?;
        let shares = if self.disk { all.disk } else { all.store };
        ensure!(!shares.is_empty(), "the appliance has no such shares");
        save_shares(&self.out, &shares)
    }
}

impl Unlock {
    pub fn run(self) -> Result<()> {
        kesbox_keystore::secret::harden_process()?;
        let mut channel = self.appliance.connect()?.request(&Request::Unlock)?;
        let sealed: SealedDiskKey = channel.receive()?;
        channel.send(&sealed.open(&self.shares.combine(&sealed.info)?)?)?;
        channel.receive::<()>()?;
        print_line("The disk is bound to this TPM and firmware, and the appliance is rebooting.")
    }
}

pub(super) fn save_shares(folder: &Path, shares: &BTreeMap<String, String>) -> Result<()> {
    for (name, text) in shares {
        let is_plain = name.starts_with("share-") && !name.contains('/');
        ensure!(is_plain, "{} is not the name of a share", Quoted(name));
        files::create_private_folder(folder)?;
        files::write(&folder.join(name), text.as_bytes(), Access::Owner)?;
        print_line(format_args!("Wrote {}", Inert(folder.join(name).display())))?;
    }
    if !shares.is_empty() {
        print_line(
            "Give each file to its custodian: the last number is their place in appliance.yaml.",
        )?;
    }
    Ok(())
}
