//! `kesbox bundle sign`.

use std::io::{self, BufRead, Read};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use kesbox_policy::{Digest, Manifest, Trust, UnverifiedBundle};

use super::review::ReviewArgs;
use crate::appliance::settings;
use crate::bundles::{read_bundle, read_trust};
use crate::cli::offer::OfferArgs;
use crate::cli::output::{Inert, Stdout, print_line, print_raw};
use crate::cli::signer::args::PinArgs;
use crate::files::{self, Access};
use crate::signing::{
    SignedBefore, SignerFile, SigningRequest, has_both_signatures, show_content, show_signatures,
};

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

    /// Acknowledge what the review says deserves a second look
    #[arg(long)]
    accept_risks: bool,

    #[command(flatten)]
    pin: PinArgs,

    #[command(flatten)]
    offer: OfferArgs,

    #[command(flatten, next_help_heading = "The review")]
    review: ReviewArgs,
}

impl Sign {
    pub fn run(self) -> Result<()> {
        let (bundle, trust) = (read_bundle(&self.bundle)?, read_trust(&self.trust)?);
        self.offer.check(&bundle, &trust)?;
        let signer = SignerFile::read(&self.signer)?;
        let (digest, role, name) = (bundle.digest(), signer.role(), signer.name());
        if let Some(expected) = &self.digest {
            ensure!(digest == expected, "the bundle's digest is {digest}, not {expected}");
        }

        let request = SigningRequest::new(&bundle, &trust, &signer)?;
        let signed_before = SignedBefore::read(&self.signer)?;
        let is_risky = self.show(&bundle, &trust, &signed_before)? && !self.accept_risks;
        let key = format!("{name} {}", request.key_version());
        let is_confirmed = match (self.digest, is_risky) {
            (Some(_), _) => !is_risky,
            (None, false) => {
                matches!(&*ask(&format!("Sign {digest} as {key}? [y/N]"))?, "y" | "yes")
            }
            (None, true) => {
                ask(&format!("To sign {digest} as {key} with these risks, type \"accept\":"))?
                    == "accept"
            }
        };
        let remedy = match is_risky {
            true => "take the second look, then type accept when asked, or give --accept-risks",
            false => "answer y, or give the expected digest with --digest",
        };
        ensure!(is_confirmed, "nothing was signed; {remedy}");

        let signed = request.sign(&*signer.open(|| self.pin.read())?)?;
        // A signer file in a read-only place must not stop an urgent change.
        if bundle.manifest().kind == Manifest::POLICY
            && let Err(error) = signed_before.note(bundle.manifest())
        {
            eprintln!("Warning: later reviews will not know of this version: {error:#}");
        }
        files::write(&self.bundle, &signed.to_archive(), Access::Everyone)?;
        print_line(format_args!("\nSigned {digest} as {key}."))?;
        match has_both_signatures(&signed, &trust) {
            true => print_line("It has both signatures."),
            false => print_line(format_args!("It still needs the {} signature.", role.other())),
        }
    }

    /// Shows the review of policies, and every file of any other kind. Returns whether it is risky.
    fn show(
        &self,
        bundle: &UnverifiedBundle,
        trust: &Trust,
        signed: &SignedBefore,
    ) -> Result<bool> {
        let manifest = bundle.manifest();
        if manifest.kind != Manifest::POLICY {
            let is_settings = manifest.kind == settings::KIND;
            let risks = is_settings.then(|| settings::risks_in(bundle.candidate())).transpose()?;
            show_content(&mut Stdout, bundle, trust)?;
            return warn_of(risks.unwrap_or_default());
        }
        let review = self.review.require_pass(bundle, trust)?;
        print_line("")?;
        show_signatures(&mut Stdout, bundle, trust)?;
        // A store that has been emptied hides as much as one that has been put back.
        let compared = review.compared_version().or(self.review.has_store().then_some(0));
        let skipped = compared.and_then(|compared| {
            let version = signed.between(compared, manifest)?;
            Some(format!(
                "You have signed version {version}, but this review does not compare with it. If \
                 the nodes serve {version}, it hides whatever undoes that one; give the file from \
                 `kesbox bundle download` as --active."
            ))
        });
        Ok(warn_of(Vec::from_iter(skipped))? || review.is_risky())
    }
}

/// Returns whether there are any.
fn warn_of(risks: Vec<String>) -> Result<bool> {
    for risk in &risks {
        print_line(format_args!("\nTake a second look: {}", Inert(risk)))?;
    }
    Ok(!risks.is_empty())
}

fn ask(question: &str) -> Result<String> {
    print_raw(format!("\n{question} ").as_bytes())?;
    let mut answer = String::new();
    io::stdin().lock().take(100).read_line(&mut answer)?;
    Ok(answer.trim().to_lowercase())
}
