//! `kesbox init`, the only command that creates a store or a wrapping key.

use std::path::PathBuf;

use anyhow::Result;
use kesbox_jobs::{Session, init};

use super::interruption;
use super::output::print_line;
use super::recover::CustodianArgs;
use super::terminal::Terminal;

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
    /// With --join: do nothing if this node has joined already, so that every start can run it
    #[arg(long, conflicts_with_all = ["keys", "no_recovery"])]
    if_needed: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let session = Session::new(&self.config)?;
        match self.join {
            true if self.if_needed && !init::is_new_node(&session)? => {
                return print_line("This node has joined a key store already.");
            }
            true => {
                interruption::explain("The store is unchanged. Run this again to join it")?;
                init::join(&session, &Terminal)?;
            }
            false => init::create(&session, self.custodians.appointment()?.as_ref(), &Terminal)?,
        }
        print_line(format_args!("Next: kesbox server --config {}", self.config.display()))
    }
}
