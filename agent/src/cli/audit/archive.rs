//! `kesbox audit archive`

use std::path::PathBuf;

use anyhow::Result;
use kesbox_jobs::{Session, audit_log};

use super::verify::trusted_keys;
use crate::audit;
use crate::cli::terminal::Terminal;

#[derive(clap::Args)]
pub struct Archive {
    /// The configuration of the node whose changes to remove
    #[arg(long, value_name = "FILE")]
    config: PathBuf,

    /// The exports that hold them, in the order they were made
    #[arg(value_name = "EXPORT", required = true)]
    exports: Vec<PathBuf>,

    /// What `kesbox audit key` printed; repeat it for several HSMs [default: ask the node's HSM]
    #[arg(long, value_name = "FILE")]
    public_key: Vec<PathBuf>,
}

impl Archive {
    pub fn run(self) -> Result<()> {
        let keys = trusted_keys(&self.public_key, Some(&self.config))?;
        let archive = audit::Archive::of(&self.exports, &keys)?;
        audit_log::archive(&Session::new(&self.config)?, &archive, &Terminal)
    }
}
