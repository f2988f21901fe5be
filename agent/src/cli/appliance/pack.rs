//! `kesbox appliance pack`

use std::path::PathBuf;

use anyhow::Result;
use jiff::{Timestamp, Unit};
use kesbox_policy::{Manifest, UnverifiedBundle};

use crate::appliance::settings::{self, Folder, SealingRecipient};
use crate::appliance::update::{self, Update};
use crate::cli::output::print_line;
use crate::files::{self, Access};

#[derive(clap::Subcommand)]
pub enum Pack {
    /// Pack a folder of settings, and print the bundle's digest
    Settings {
        /// The folder of settings
        folder: PathBuf,

        /// An appliance's sealing key, to encrypt secrets to; give one for each appliance
        #[arg(long, value_name = "KEY")]
        seal_to: Vec<SealingRecipient>,

        #[command(flatten)]
        provenance: Provenance,

        /// Where to write the bundle
        #[arg(short, long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Name an image's files in a bundle, and print its digest
    Update {
        /// The image's `update` folder
        folder: PathBuf,

        /// The fleet that may install it
        #[arg(long)]
        fleet: String,

        #[command(flatten)]
        provenance: Provenance,

        /// Where to write the bundle
        #[arg(short, long, value_name = "FILE")]
        out: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Provenance {
    /// Who asks for the change
    #[arg(long)]
    author: String,

    /// Where the change is tracked
    #[arg(long)]
    ticket: String,
}

impl Pack {
    pub fn run(self) -> Result<()> {
        let (candidate, out) = match self {
            Self::Settings { folder, seal_to, provenance, out } => {
                let folder = Folder::read(&folder)?;
                let manifest =
                    provenance.manifest(settings::KIND, &folder.sheet.fleet, folder.sheet.version);
                (folder.to_bundle(&manifest, &seal_to)?, out)
            }
            Self::Update { folder, fleet, provenance, out } => {
                let (version, update) = Update::of_folder(&folder)?;
                (update.to_bundle(&provenance.manifest(update::KIND, &fleet, version))?, out)
            }
        };
        let bundle = UnverifiedBundle::from(candidate);
        files::write(&out, &bundle.to_archive(), Access::Everyone)?;
        print_line(bundle.digest())
    }
}

impl Provenance {
    pub(super) fn manifest(&self, kind: &str, fleet: &str, version: u64) -> Manifest {
        let now = Timestamp::now().round(Unit::Second).expect("the present is within range");
        let manifest = Manifest::new(fleet, version, now, &self.author, &self.ticket, None);
        Manifest { kind: kind.to_owned(), ..manifest }
    }
}
