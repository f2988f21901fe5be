//! `kesbox setup`: goes as far as it can, and says whom it is waiting for.

mod add;
mod questions;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kesbox_jobs::Source;
use kesbox_jobs::recover::Opened;
use kesbox_policy::Digest;

use self::questions::{Answers, ask_pin, read_pin};
use super::output::{print_line, print_rows};
use super::recover::ShareArgs;
use super::signer::print_trust;
use super::terminal::Terminal;
use super::{bundle, doctor};
use crate::bundles::{read_bundle, read_trust, sources};
use crate::config::Config;
use crate::files::{self, MIB};
use crate::setup::{self, Folder, PACKAGE_FOLDER, Plan, ROLES};
use crate::signing::{BlockingArtifacts, has_both_signatures, publish};

const SIGN: &str = "kesbox bundle sign bundle.tar.gz --signer FILE --trust trust.json \
    --store artifacts --cases cases.yaml";
const PUBLISH: &str = "kesbox bundle publish bundle.tar.gz --trust trust.json --store artifacts";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,

    /// The node's folder. Any but the package's also holds the key store
    #[arg(long, value_name = "DIR", env = "KESBOX_DIR", default_value = PACKAGE_FOLDER, global = true)]
    dir: PathBuf,

    /// The shares that the custodians have released, for the rehearsal
    #[arg(long = "share", value_name = "FILE", num_args = 1..)]
    shares: Vec<PathBuf>,

    /// The file that holds the HSM's PIN [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    pin_file: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Answers, which a first run asks for")]
    answers: Answers,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give an application or a person a certificate and a policy, ready to be signed
    Add(add::Add),
}

impl Args {
    pub fn run(self) -> Result<()> {
        kesbox_keystore::secret::harden_process()?;
        let folder = Folder::at(&self.dir)?;
        if let Some(Command::Add(add)) = self.command {
            return add.run(&folder);
        }
        let plan = plan(&folder, self.answers)?;
        let pin = self.pin_file.as_deref().map(read_pin).transpose()?;
        if !setup::is_scaffolded(&folder)? {
            ensure!(!folder.is_rehearsed()?, "{} is gone; put it back", Folder::CONFIG);
            setup::scaffold(&folder, &plan, pin, ask_pin)?;
        } else if let Some(pin) = pin {
            setup::keep_pin(&folder, &pin)?;
        }
        setup::create_store(&folder, &plan, &Terminal)?;

        let config = Config::load(&folder.file(Folder::CONFIG))?;
        let is_published = publish_first_bundle(&folder, &config)?;
        let awaits_shares = !folder.is_rehearsed()? && self.shares.is_empty();
        if awaits_shares {
            say_how_to_release(&folder, &plan)?;
        }
        if awaits_shares || !is_published {
            ensure!(self.shares.is_empty(), "the bundle does not have both signatures yet");
            return print_line(
                "\nThen bring their files here, and run: kesbox setup --share FILE…",
            );
        }
        folder.as_server(|| doctor::Args::of(config.path.clone()).run())?;
        if !folder.is_rehearsed()? {
            rehearse(&folder, &config, self.shares)?;
        }
        setup::end_rehearsal(&folder)?;
        say_how_to_start(&folder)
    }
}

fn plan(folder: &Folder, answers: Answers) -> Result<Plan> {
    let Some(saved) = Plan::read(folder)? else {
        setup::check_vacant(folder)?;
        let plan = answers.into_plan(folder)?;
        return plan.check(folder).map(|()| plan);
    };
    ensure!(
        answers == Answers::default() || answers.into_plan(folder)? == saved,
        "{} was begun with other answers; go on without any, and change settings in its {}",
        folder.path().display(),
        Folder::CONFIG
    );
    Ok(saved)
}

/// Returns whether the fleet has a published bundle. If not, it says what the signers have to do.
fn publish_first_bundle(folder: &Folder, config: &Config) -> Result<bool> {
    let settings = config.bundles.as_ref().context("the configuration has lost `bundles`")?;
    let (artifacts, trust) = (artifacts_of(config)?, read_trust(&settings.trust)?);
    if artifacts.published(&settings.fleet)?.is_some() {
        return Ok(true);
    }
    let path = folder.file(Folder::BUNDLE);
    if !path.try_exists()? {
        build_bundle(folder)?;
    }
    let bundle = read_bundle(&path)?;
    if !has_both_signatures(&bundle, &trust) {
        print_line("\nCompare each fingerprint with its holder, by voice:")?;
        print_trust(&trust)?;
        return say_how_to_sign(folder, bundle.digest()).map(|()| false);
    }
    let fleet = &settings.fleet;
    ensure!(bundle.manifest().fleet == *fleet, "{} is not for fleet {fleet}", path.display());
    publish(&bundle, &trust, &artifacts)?;
    print_line(format_args!("Published {}.\n", bundle.digest())).map(|()| true)
}

fn artifacts_of(config: &Config) -> Result<BlockingArtifacts> {
    let store = config.bundles.as_ref().and_then(|bundles| bundles.store.as_ref());
    BlockingArtifacts::open(store.context("the configuration has lost `bundles.store`")?)
}

fn build_bundle(folder: &Folder) -> Result<Digest> {
    let candidate = sources::build(&folder.file(Folder::SOURCES))?.candidate;
    bundle::write_unsigned(&candidate, &folder.file(Folder::BUNDLE))?;
    Ok(*candidate.digest())
}

fn rehearse(folder: &Folder, config: &Config, released: Vec<PathBuf>) -> Result<()> {
    let copy = config.backup.as_ref().context("the configuration has lost `backup`")?;
    let source = Source::at(copy.location.to_string().as_ref(), Some(config))?;
    let shares = ShareArgs::new(released, folder.file(Folder::ONCE_KEY));
    print_line("")?;
    Opened::new(source, |info| shares.combine(info))?.rehearse(&Terminal)
}

fn say_how_to_sign(folder: &Folder, digest: &Digest) -> Result<()> {
    print_line(format_args!(
        "\nThe bundle {digest} needs two signatures.\n\
         Give the primary signer, and then the secondary, bundle.tar.gz, trust.json, cases.yaml\n\
         and artifacts from {}. Each runs:\n  {SIGN}",
        folder.path().display()
    ))
}

fn say_how_to_release(folder: &Folder, plan: &Plan) -> Result<()> {
    let key = files::read_text(&folder.file(Folder::ONCE_PUBLIC), MIB)?;
    print_line(format_args!(
        "\nGive each custodian their share from {}, to keep.\n\
         For the rehearsal, at least {} confirm this key with you by voice, and run:\n  \
         kesbox recover release SHARE --identity PRIVATE_KEY --to {} > NAME.age",
        folder.file(Folder::SHARES).display(),
        plan.threshold,
        key.trim()
    ))
}

fn say_how_to_start(folder: &Folder) -> Result<()> {
    print_line("\nThe node is set up. The key that opened the released shares is deleted.")?;
    let key = |role| folder.file(Folder::HANDOVER).join(format!("{role}.key"));
    let waiting = ROLES.into_iter().filter(|role| key(*role).exists());
    let waiting = Vec::from_iter(waiting.map(|role| (role, key(role).display().to_string())));
    if !waiting.is_empty() {
        print_line("Move these keys, with the certificates beside them, to their owners:")?;
        print_rows(&waiting)?;
    }
    match folder.is_packaged() {
        true => print_line("Next: systemctl enable --now kesbox"),
        false => print_line(format_args!(
            "Next: kesbox server --config {}",
            folder.file(Folder::CONFIG).display()
        )),
    }
}
