//! `kesbox init`, the only command that creates a store or a wrapping key.

use std::path::PathBuf;

use anyhow::Result;
use kesbox_keystore::Keystore;

use super::output::print_line;
use super::recover::CustodianArgs;
use crate::audit::{Action, Change, ChangeLog};
use crate::config::Config;
use crate::files;
use crate::session::{runtime, start_hsm, start_hsms};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("recovery").required(true).args(["keys", "no_recovery", "join"]))]
pub struct Args {
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    custodians: CustodianArgs,
    /// Make no recovery key: losing the HSM then loses every key
    #[arg(long)]
    no_recovery: bool,
    /// Add this node to a store that exists
    #[arg(long)]
    join: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let config = Config::load(&self.config)?;
        runtime()?.block_on(async {
            if self.join { join(&config).await } else { self.create(&config).await }
        })?;
        print_line(format_args!("Next: kesbox server --config {}", self.config.display()))
    }

    async fn create(&self, config: &Config) -> Result<()> {
        Keystore::check_unused(&config.store, &config.state).await?;
        files::create_private_folder(&config.state)?;
        let hsm = start_hsm(&config.hsms[0], &config.state)?;
        // Before the shares, so that a wrong PIN leaves none for a store that was never made.
        let is_new = hsm.create_or_adopt_keys().await?;
        let sealer = self.custodians.is_given().then(|| self.custodians.issue()).transpose()?;

        let key = config.hsms[0].key.to_string();
        let recovery = sealer.as_ref().map(|sealer| sealer.info());
        let change =
            Change::new(Action::Init).with("wrapping_key", &key).with("recovery", recovery);
        let init = Keystore::init(&config.store, &hsm, sealer.as_ref(), &config.state);
        ChangeLog::open(&config.state)?.apply(change, init).await??;
        let origin = if is_new { "new" } else { "existing" };
        print_line(format_args!("Created the key store, under the {origin} wrapping key {key}."))?;
        if sealer.is_none() {
            print_line("There is no recovery key: if the HSM is lost, so is every key.")?;
        }
        Ok(())
    }
}

async fn join(config: &Config) -> Result<()> {
    files::create_private_folder(&config.state)?;
    let join = Keystore::join(&config.store, start_hsms(config)?, &config.state);
    ChangeLog::open(&config.state)?.apply(Change::new(Action::Join), join).await??;
    print_line("This node has joined the key store.")
}
