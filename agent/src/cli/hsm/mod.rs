//! `kesbox hsm`

mod check;
mod rewrap;
mod worker;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Try each operation on the token, and print what works and the settings to use
    Check(check::Args),
    /// Move every key to the wrapping key in `hsm.next`, while serving
    Rewrap(rewrap::Args),
    /// Serve one PKCS#11 token on the socket on standard input (started by kesbox or systemd)
    Worker(worker::Args),
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Check(args) => args.run(),
            Command::Rewrap(args) => args.run(),
            Command::Worker(args) => args.run(),
        }
    }
}
