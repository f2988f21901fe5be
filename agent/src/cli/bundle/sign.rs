//! `kesbox bundle sign`.

use std::io::{self, BufRead, Read};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use kesbox_policy::Digest;

use super::review::ReviewArgs;
use crate::bundles::{read_bundle, read_trust};
use crate::cli::output::{Stdout, print_line, print_raw};
use crate::cli::signer::args::PinArgs;
use crate::files::{self, Access};
use crate::signing::{SignerFile, SigningRequest, has_both_signatures, show_content};

#[derive(clap::Args)]
pub struct Sign {
    /// The bundle, which gains your signature
    bundle: PathBuf,

    /// Your signer file
    #[arg(long, value_name = "FILE")]
    signer: PathBuf,

    /// The trust file
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    /// Sign without asking, but only a bundle with this digest
    #[arg(long)]
    digest: Option<Digest>,

    #[command(flatten)]
    pin: PinArgs,

    #[command(flatten, next_help_heading = "The secondary signer's review")]
    review: ReviewArgs,
}

impl Sign {
    pub fn run(self) -> Result<()> {
        let (bundle, trust) = (read_bundle(&self.bundle)?, read_trust(&self.trust)?);
        let signer = SignerFile::read(&self.signer)?;
        let (digest, role, name) = (bundle.digest(), signer.role(), signer.name());
        if let Some(expected) = &self.digest {
            ensure!(digest == expected, "the bundle's digest is {digest}, not {expected}");
        }

        show_content(&mut Stdout, &bundle, &trust)?;
        let review = |candidate: &_| self.review.require_pass(candidate, Some(&trust));
        let request = SigningRequest::new(&bundle, &trust, &signer, review)?;
        let key = format!("{name} {}", request.key_version());
        if self.digest.is_none() {
            confirm(&format!("\nSign {digest} as {key}? [y/N] "))?;
        }

        let signed = request.sign(&*signer.open(|| self.pin.read())?)?;
        files::write(&self.bundle, &signed.to_archive(), Access::Everyone)?;
        print_line(format_args!("\nSigned {digest} as {key}."))?;
        match has_both_signatures(&signed, &trust) {
            true => print_line("It has both signatures."),
            false => print_line(format_args!("It still needs the {} signature.", role.other())),
        }
    }
}

fn confirm(question: &str) -> Result<()> {
    print_raw(question.as_bytes())?;
    let mut answer = String::new();
    io::stdin().lock().take(100).read_line(&mut answer)?;
    ensure!(
        matches!(&*answer.trim().to_lowercase(), "y" | "yes"),
        "nothing was signed; answer y, or give the expected digest with --digest"
    );
    Ok(())
}
