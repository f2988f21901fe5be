//! `kesbox hsm rewrap`

use anyhow::Result;
use kesbox_jobs::rewrap;

use crate::cli::store::ConfigArg;
use crate::cli::terminal::Terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArg,
    /// Only create the key that `hsm.next` names, so that every node can reach it before the move
    #[arg(long)]
    prepare: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let job = if self.prepare { rewrap::prepare } else { rewrap::run };
        job(&self.config.session()?, &Terminal)
    }
}
