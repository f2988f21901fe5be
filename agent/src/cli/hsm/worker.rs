//! `kesbox hsm worker`

use std::path::PathBuf;

use kesbox_keystore::hsm::worker::{self, WorkerPaths};

use crate::worker_listener;

#[derive(clap::Args)]
pub struct Args {
    /// The PKCS#11 module: a path, or a name in the system's usual module folders
    module: PathBuf,
    /// The file that holds the token's user PIN
    pin_file: PathBuf,
    /// A folder that outlives restarts, where login attempts are recorded
    state_dir: PathBuf,
    /// Listen here, for this user alone, and start a worker for each connection
    #[arg(long, value_name = "SOCKET")]
    listen: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { module, pin_file, state_dir, listen } = self;
        let paths = WorkerPaths { module, pin_file, state_dir };
        kesbox_base::scheduling::set_may_interrupt(false);
        match listen {
            Some(socket) => worker_listener::run(&socket, &paths),
            None => match worker::run(paths)? {},
        }
    }
}
