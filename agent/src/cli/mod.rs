//! The command line.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A key server that speaks KES's API, with HSM-wrapped keys and policies that two people sign.
#[derive(Parser)]
#[command(name = "kesbox", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
}

/// Runs the command in the process's arguments. Usage errors exit with 2, all others with 1.
pub fn run() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("Error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Completions { shell } => {
                let mut command = <Cli as clap::CommandFactory>::command();
                clap_complete::generate(shell, &mut command, "kesbox", &mut std::io::stdout());
                Ok(())
            }
        }
    }
}
