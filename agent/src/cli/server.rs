//! `kesbox server`.

use std::path::PathBuf;

use anyhow::Result;

use super::output::print_line;
use crate::config::Overrides;
use crate::dev::DevFolder;
use crate::server;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file
    #[arg(long, value_name = "FILE", required_unless_present = "dev", conflicts_with = "dev")]
    config: Option<PathBuf>,
    /// Serve on loopback from a trial folder with SoftHSM2 tokens, set up at the first start
    #[arg(long)]
    dev: bool,
    /// The trial folder [default: ~/.local/state/kesbox/dev]
    #[arg(long, value_name = "DIR", requires = "dev", conflicts_with = "config")]
    dev_dir: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Accepted and ignored, as in KES
    #[arg(long, hide = true)]
    key: Option<PathBuf>,
    /// Accepted and ignored, as in KES
    #[arg(long, hide = true)]
    cert: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if let Some(config) = self.config {
            return server::run(&config, self.overrides, drop);
        }
        let folder = DevFolder::open(self.dev_dir)?;
        server::run(&folder.config(), self.overrides, |address| {
            let _ = print_line(folder.instructions(address));
        })
    }
}
