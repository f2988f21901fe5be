//! `kesbox kms-plugin`

use std::path::PathBuf;

use crate::client::ConnectionArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The Unix socket to create, in a folder that outlasts a reboot
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,

    /// The key that encrypts
    #[arg(long, value_name = "NAME")]
    key: String,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        crate::kms::run(&self.socket, self.key, self.connection)
    }
}
