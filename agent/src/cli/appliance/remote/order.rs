//! `kesbox appliance order`

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use kesbox_jobs::Source;
use kesbox_keystore::Backup;
use kesbox_policy::{Digest, Expected, UnverifiedBundle};
use zeroize::Zeroizing;

use super::{ask, show};
use crate::appliance::channel::Refusal;
use crate::appliance::client::{Appliance, ApplianceArgs};
use crate::appliance::protocol::{Request, Shares};
use crate::appliance::remote::offer::{Offer, SignedOffer};
use crate::appliance::remote::order::{Action, INPUT_LIMIT, KIND, Order, recovery_key_of};
use crate::appliance::remote::{Operation, Report, kes_keys, receive_reply};
use crate::appliance::settings::{File, SealingRecipient};
use crate::audit::Archive;
use crate::bundles::{read_bundle, read_trust};
use crate::cli::appliance::pack::Provenance;
use crate::cli::appliance::unlock::save_shares;
use crate::cli::audit::read_public_keys;
use crate::cli::migrate::SelectionArgs;
use crate::cli::offer::OfferArgs;
use crate::cli::output::{Inert, print_line};
use crate::cli::recover::{FILE_LIMIT, Occasion, OwnShare};
use crate::config::scalar::Period;
use crate::files::{self, Access};
use crate::migrate::source;
use crate::signing::show_content;

#[derive(clap::Subcommand)]
pub enum OrderCommand {
    /// Write an order for two people to sign, and print its digest
    New(New),
    /// Before signing: check an order against the appliance and your own copy of its input
    Check(Check),
    /// On a custodian's own machine: print their share, encrypted for a signed order
    Release(Release),
    /// Have the appliance carry out a signed order
    Run(Run),
}

#[derive(clap::Args)]
pub struct New {
    action: Action,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    exports: ExportArgs,

    /// For `recover`: go on although some records cannot be recovered
    #[arg(long)]
    accept_damage: bool,

    /// How long the order stays valid
    #[arg(long, value_name = "DURATION", default_value = "72h")]
    valid_for: Period,

    #[command(flatten)]
    provenance: Provenance,

    /// Where to write the bundle
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

#[derive(clap::Args)]
pub struct Check {
    order: PathBuf,

    #[command(flatten)]
    exports: ExportArgs,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

#[derive(clap::Args)]
pub struct Release {
    /// The signed order
    order: PathBuf,

    #[command(flatten)]
    own: OwnShare,

    /// Your own copy of the trust file, not one that came with the order
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    #[command(flatten)]
    offer: OfferArgs,
}

#[derive(clap::Args)]
pub struct Run {
    /// The signed order
    order: PathBuf,

    #[command(flatten)]
    input: InputArgs,

    /// The shares that custodians have released for it
    #[arg(long = "share", value_name = "FILE", num_args = 1..)]
    released: Vec<PathBuf>,

    /// For `custodians`: the folder to write the new encrypted shares to
    #[arg(long, value_name = "DIR", default_value = "recovery-shares")]
    shares: PathBuf,

    #[command(flatten)]
    appliance: ApplianceArgs,
}

#[derive(clap::Args)]
struct InputArgs {
    /// For `rehearse`, `recover`, `restore` and `mend`: a backup, or a file from `recover pack`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["from", "only", "skip", "rename"])]
    backup: Option<PathBuf>,

    /// For `migrate`: KES's configuration file; run in KES's working directory, with its variables
    #[arg(long, value_name = "KES_CONFIG")]
    from: Option<PathBuf>,

    #[command(flatten)]
    selection: SelectionArgs,
}

#[derive(clap::Args)]
struct ExportArgs {
    /// For `archive-audit-log`: the exports, in the order they were made
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "public_key")]
    export: Vec<PathBuf>,

    /// For `archive-audit-log`: what `kesbox appliance audit-key` printed
    #[arg(long, value_name = "FILE", requires = "export")]
    public_key: Vec<PathBuf>,
}

impl ExportArgs {
    fn verify(&self) -> Result<Option<Archive>> {
        let verify = || Archive::of(&self.export, &read_public_keys(&self.public_key)?);
        (!self.export.is_empty()).then(verify).transpose()
    }
}

struct Input {
    bytes: Zeroizing<Vec<u8>>,
    /// What the bytes hold, unless they are KES's keys.
    backup: Option<Source>,
}

impl OrderCommand {
    pub fn run(self) -> Result<()> {
        kesbox_keystore::secret::harden_process()?;
        match self {
            Self::New(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Release(command) => command.run(),
            Self::Run(command) => command.run(),
        }
    }
}

impl New {
    fn run(self) -> Result<()> {
        let (action, appliance) = (self.action, self.appliance.connect()?);
        let input = self.input.read(action)?;
        let SignedOffer { offer, signature } = ask(&appliance, Operation::Offer)?;
        let Offer { fleet, version, target } = offer;
        let loss = (action == Action::Accept).then(|| ask(&appliance, Operation::Loss));
        let backup = input.as_ref().and_then(|input| input.backup.as_ref());
        let order = Order {
            action,
            expires: Timestamp::from_second(Timestamp::now().as_second())?
                .checked_add(self.valid_for.0)?,
            appliance: target,
            input_sha256: input.as_ref().map(|input| Digest::of(&input.bytes)),
            recovery_key: backup.map_or(Ok(None), Source::recovery)?.as_ref().map(recovery_key_of),
            accept_damage: self.accept_damage,
            loss: loss.transpose()?,
            archive: self.exports.verify()?,
            offer_signature: Some(signature),
        };
        backup.map_or(Ok(()), |backup| order.require_backup(backup.recovery()?))?;
        let manifest = self.provenance.manifest(KIND, &fleet, version);
        let bundle = UnverifiedBundle::from(order.to_bundle(&manifest)?);
        files::write(&self.out, &bundle.to_archive(), Access::Everyone)?;
        print_line(bundle.digest())
    }
}

impl Check {
    fn run(self) -> Result<()> {
        let ((bundle, order), appliance) = (read_order(&self.order)?, self.appliance.connect()?);
        order.require_fits(bundle.manifest().version, &ask(&appliance, Operation::Offer)?)?;
        if order.action == Action::Accept {
            order.require_loss(&ask(&appliance, Operation::Loss)?)?;
        }
        ensure!(
            self.exports.verify()? == order.archive,
            "give --export and --public-key, with your own copy of the exports that the order was \
             made from: the appliance deletes what they hold"
        );
        let input = self.input.read(order.action)?;
        if let Some(Input { bytes, backup }) = &input {
            order.require_input(Some(bytes))?;
            backup.iter().try_for_each(|backup| order.require_backup(backup.recovery()?))?;
        }
        print_line(format_args!("Order {} is true to the appliance.", bundle.digest()))?;
        match (input, order.input_sha256) {
            (Some(_), _) => print_line("It names this input.")?,
            (None, Some(_)) => print_line("Its input is NOT checked; give --backup or --from.")?,
            (None, None) => {}
        }
        if let Some(key) = &order.recovery_key {
            print_line(format_args!("Check whether {} is your fleet's recovery key.", Inert(key)))?;
        }
        print_line(format_args!("Sign it only if you trust settings {}.", order.appliance.settings))
    }
}

impl Release {
    fn run(self) -> Result<()> {
        let ((bundle, order), trust) = (read_order(&self.order)?, read_trust(&self.trust)?);
        trust.verify(&bundle, Expected { kind: KIND, fleet: None })?;
        self.offer.check(&bundle, &trust)?;
        order.require_unexpired()?;
        ensure!(order.action.takes_shares(), "`{}` takes no shares", order.action);
        show_content(&mut io::stderr(), &bundle, &trust)?;
        let occasion = Occasion::Order { fleet: &bundle.manifest().fleet };
        self.own.release(&order.appliance.one_time_key.parse()?, occasion)
    }
}

impl Run {
    fn run(self) -> Result<()> {
        let ((bundle, order), appliance) = (read_order(&self.order)?, self.appliance.connect()?);
        if order.action != Action::Custodians {
            return show(self.send(&appliance, &bundle, &order)?);
        }
        let shares =
            || -> Result<_> { Ok(appliance.request(&Request::Shares)?.receive::<Shares>()?.store) };
        let old = shares()?;
        // Even a run that fails may have put a new recovery key in force.
        let shown = show(self.send(&appliance, &bundle, &order)?);
        let saved = shares().and_then(|mut new| {
            new.retain(|name, _| !old.contains_key(name));
            save_shares(&self.shares, &new)
        });
        saved.context("the new shares are not saved; fetch them with `kesbox appliance shares`")?;
        shown
    }

    fn send(
        &self,
        appliance: &Appliance,
        bundle: &UnverifiedBundle,
        order: &Order,
    ) -> Result<Report> {
        let shares = self.released.iter().map(|path| files::read(path, FILE_LIMIT).map(File));
        let shares = shares.collect::<Result<Vec<_>>>()?;
        let sealed = match self.input.read(order.action)? {
            Some(input) => {
                order.appliance.one_time_key.parse::<SealingRecipient>()?.encrypt(&input.bytes)?
            }
            None => Vec::new(),
        };

        let mut channel = appliance.request(&Request::Remote(Operation::Order))?;
        channel.send_stream(&bundle.to_archive()[..])?;
        // Nothing leaves this machine until the appliance has said that the key is its own.
        receive_reply::<()>(&mut channel, io::sink(), 0)?;
        channel.send(&shares)?;
        channel.send_stream(&sealed[..])?;
        receive_reply(&mut channel, io::sink(), 0).map_err(|error| match error.is::<Refusal>() {
            true => error,
            false => error.context(
                "the order goes on without this command; the audit log will have its outcome, and \
                 `kesbox appliance shares` any new shares",
            ),
        })
    }
}

impl InputArgs {
    fn read(&self, action: Action) -> Result<Option<Input>> {
        match (&self.backup, &self.from) {
            (None, None) => Ok(None),
            (Some(file), _) if action.takes_backup() => {
                let bytes = files::read(file, INPUT_LIMIT)?;
                let backup =
                    Backup::read(&bytes[..]).with_context(|| file.display().to_string())?;
                Ok(Some(Input { bytes: bytes.into(), backup: Some(Source::of(backup)?) }))
            }
            (_, Some(config)) if action == Action::Migrate => {
                let bytes =
                    kes_keys::pack(&mut *source::open(config)?, &self.selection.selection())?;
                Ok(Some(Input { bytes, backup: None }))
            }
            (Some(_), _) => bail!("`{action}` takes no --backup"),
            (_, Some(_)) => bail!("`{action}` takes no --from"),
        }
    }
}

fn read_order(path: &Path) -> Result<(UnverifiedBundle, Order)> {
    let bundle = read_bundle(path)?;
    let order = Order::of_bundle(bundle.candidate()).with_context(|| path.display().to_string())?;
    Ok((bundle, order))
}
