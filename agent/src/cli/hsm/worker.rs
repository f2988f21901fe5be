//! `kesbox hsm worker`

use std::path::PathBuf;

use kesbox_keystore::hsm::worker::{self, WorkerPaths};

#[derive(clap::Args)]
pub struct Args {
    /// The PKCS#11 module: a path, or a name in the system's usual module folders
    module: PathBuf,
    /// The file that holds the token's user PIN
    pin_file: PathBuf,
    /// A folder that outlives restarts, where login attempts are recorded
    state_dir: PathBuf,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { module, pin_file, state_dir } = self;
        match worker::run(WorkerPaths { module, pin_file, state_dir })? {}
    }
}
