//! `kesbox signer trust` and `kesbox signer show`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_policy::{Role, Signer, Trust};

use crate::bundles::read_trust;
use crate::cli::output::{Format, print_line};
use crate::signing::{SignerFile, add_signer, current_key, write_trust};

#[derive(clap::Args)]
pub struct Add {
    /// Signer files, as `signer init` wrote them
    #[arg(required = true, value_name = "SIGNER")]
    signers: Vec<PathBuf>,

    /// The trust file
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,
}

impl Add {
    pub fn run(self) -> Result<()> {
        let mut trust =
            if self.trust.try_exists()? { read_trust(&self.trust)? } else { Trust::default() };
        for file in &self.signers {
            trust = add_signer(&trust, SignerFile::read(file)?.public_half())
                .with_context(|| format!("cannot trust {}", file.display()))?;
        }
        write_trust(&self.trust, &trust)?;
        print_trust(&trust)?;
        print_line("\nCompare each fingerprint with its holder before nodes get this file.")
    }
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Show {
    /// A signer file
    #[arg(long, value_name = "FILE")]
    signer: Option<PathBuf>,

    /// A trust file
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,
}

impl Show {
    pub fn run(self) -> Result<()> {
        match self.signer {
            Some(file) => print_keys([SignerFile::read(&file)?.public_half()]),
            None => print_trust(&read_trust(&self.trust.unwrap_or_default())?),
        }
    }
}

pub fn print_trust(trust: &Trust) -> Result<()> {
    let signers = &trust.file().trusted_signers;
    print_keys(signers)?;
    for role in Role::BOTH {
        let can_sign = |signer: &Signer| {
            Role::of_signer(&signer.name) == Some(role) && current_key(trust, &signer.name).is_ok()
        };
        if !signers.iter().any(can_sign) {
            print_line(format_args!("\nNo {role} signer is trusted, so no bundle verifies."))?;
        }
    }
    Ok(())
}

pub(super) fn print_keys<'a>(signers: impl IntoIterator<Item = &'a Signer>) -> Result<()> {
    let mut rows = Vec::new();
    for Signer { name, holder, key_versions } in signers {
        rows.extend(key_versions.iter().map(|(version, key)| {
            let holder = holder.as_deref().unwrap_or("-").to_owned();
            [name.clone(), holder, version.to_string(), key.algorithm().into(), key.fingerprint()]
        }));
    }
    Format::default().table(["Signer", "Holder", "Key", "Type", "Fingerprint"], &rows)
}
