//! The command line.

mod appliance;
mod audit;
mod backup;
pub mod bundle;
mod doctor;
mod explain;
pub mod hsm;
mod identity;
mod init;
pub mod input;
mod interruption;
mod key;
mod kms_plugin;
mod log;
mod ls;
mod metric;
mod migrate;
mod offer;
pub mod output;
mod policy;
pub mod recover;
mod server;
mod setup;
mod signer;
mod status;
pub mod store;
mod terminal;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

/// A key server that speaks KES's API, with HSM-wrapped keys and policies that two people sign.
#[derive(Parser)]
#[command(name = "kesbox", version, disable_version_flag = true)]
#[command(arg_required_else_help = true, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,

    /// Print the version
    #[arg(short, short_alias = 'V', long, action = clap::ArgAction::Version)]
    version: (),

    /// Print completions for the shell in $SHELL
    #[arg(long)]
    auto_completion: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Set up a node for production, or add an application to it
    Setup(Box<setup::Args>),
    /// Create the wrapping key and the key store, or join a store
    Init(init::Args),
    /// Check a set-up before it starts
    Doctor(doctor::Args),
    /// Serve keys
    Server(server::Args),
    /// Serve Kubernetes's KMS v2 on a Unix socket, as a client of a key server
    KmsPlugin(kms_plugin::Args),
    /// Manage master keys, and encrypt with them
    #[command(subcommand)]
    Key(key::KeyCommand),
    /// Inspect policies
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Build, review, sign and publish policy bundles
    #[command(subcommand)]
    Bundle(bundle::BundleCommand),
    /// Make, trust, rotate and retire the keys that sign bundles
    #[command(subcommand)]
    Signer(signer::SignerCommand),
    /// Make and inspect identities
    Identity(identity::IdentityArgs),
    /// List keys, policies or identities
    Ls(ls::Ls),
    /// Show a server's status
    Status(status::Status),
    /// Follow a server's metrics
    Metric(metric::Metric),
    /// Follow a server's audit or error log
    Log(log::Log),
    /// Verify, read and export the audit log
    #[command(subcommand)]
    Audit(audit::AuditCommand),
    /// Copy the key store to a file, while it serves
    Backup(backup::Args),
    /// Check, restore or mend the key store
    Store(store::Args),
    /// Copy the keys of a KES store or of Vault's Transit engine, or translate KES's configuration
    Migrate(migrate::Args),
    /// Rebuild the store on a new HSM from a backup and the custodians' shares
    Recover(Box<recover::Args>),
    /// Work with the HSM
    Hsm(hsm::Args),
    /// Enrol, configure and update an appliance
    #[command(subcommand)]
    Appliance(appliance::ApplianceCommand),
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
    /// Print shell completions
    Completions { shell: Option<Shell> },
}

/// Runs the command in the process's arguments. Usage errors exit with 2, all others with 1.
pub fn run() -> ExitCode {
    match Cli::parse().command.unwrap_or(Command::Completions { shell: None }).run() {
        Ok(()) => ExitCode::SUCCESS,
        // What a shell reports for any program whose reader has left.
        Err(_) if output::pipe_closed() => ExitCode::from(128 + nix::libc::SIGPIPE as u8),
        Err(error) => {
            // A library's message may quote a file's text as it stands.
            for line in format!("Error: {error:#}").split('\n') {
                let _ = writeln!(std::io::stderr(), "{}", output::Inert(line));
            }
            ExitCode::FAILURE
        }
    }
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Setup(command) => command.run(),
            Self::Init(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Server(command) => command.run(),
            Self::KmsPlugin(command) => command.run(),
            Self::Key(command) => command.run(),
            Self::Policy(command) => command.run(),
            Self::Bundle(command) => command.run(),
            Self::Signer(command) => command.run(),
            Self::Identity(command) => command.run(),
            Self::Ls(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Metric(command) => command.run(),
            Self::Log(command) => command.run(),
            Self::Audit(command) => command.run(),
            Self::Backup(command) => command.run(),
            Self::Store(command) => command.run(),
            Self::Migrate(command) => command.run(),
            Self::Recover(command) => command.run(),
            Self::Hsm(command) => command.run(),
            Self::Appliance(command) => command.run(),
            Self::Manual { folder } => Ok(clap_mangen::generate_to(Cli::command(), folder)?),
            Self::Completions { shell } => print_completions(shell),
        }
    }
}

fn print_completions(shell: Option<Shell>) -> anyhow::Result<()> {
    let shell = shell.or_else(Shell::from_env);
    let shell = shell.context("$SHELL names no known shell; try `kesbox completions bash`")?;
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kesbox", &mut script);
    output::print_raw(&script)
}
