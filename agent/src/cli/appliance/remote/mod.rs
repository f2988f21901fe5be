//! `kesbox appliance logs`, `backup`, `order` and the rest of what would need a shell.

mod order;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use jiff::Timestamp;
use kesbox_keystore::Backup;
use serde::de::DeserializeOwned;

use crate::appliance::channel::Refusal;
use crate::appliance::client::{Appliance, ApplianceArgs};
use crate::appliance::protocol::Request;
use crate::appliance::remote::{MOST_LOG_LINES, Operation, Report, receive_reply, task};
use crate::cli::audit::{Destination, export_to_file, parse_time};
use crate::cli::backup::require_new;
use crate::cli::output::{Inert, print_line};
use crate::files::{self, Access, MIB};

/// For what is held in memory: the journal's lines and a backup.
const DOWNLOAD_LIMIT: u64 = 1024 * MIB;

#[derive(clap::Subcommand)]
pub enum RemoteCommand {
    /// Print the end of an appliance's journal
    Logs {
        /// Only this unit's lines, such as kesbox, kesbox-control or 'kesbox-hsm@*'
        #[arg(short, long)]
        unit: Option<String>,

        /// From this time: 2027-01-02T15:04:05Z, 2027-01-02 (UTC), or 2h for two hours ago
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        since: Option<Timestamp>,

        /// The most lines to print
        #[arg(short = 'n', long, default_value = "200")]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_LOG_LINES)))]
        lines: u32,

        #[command(flatten)]
        appliance: ApplianceArgs,
    },
    /// Copy an appliance's audit log, or what is new in it
    AuditExport {
        #[command(flatten)]
        destination: Destination,

        #[command(flatten)]
        appliance: ApplianceArgs,
    },
    /// Download the files of its audit logs, damaged or set aside, as a tar archive
    AuditFiles {
        /// Where to write the archive. An existing file is never replaced
        file: PathBuf,

        #[command(flatten)]
        appliance: ApplianceArgs,
    },
    /// Print the public key that verifies its audit log
    AuditKey(ApplianceArgs),
    /// Download a backup of its key store
    Backup {
        /// Where to write the backup. An existing file is never replaced
        file: PathBuf,

        #[command(flatten)]
        appliance: ApplianceArgs,
    },
    /// Check every record of its key store
    StoreCheck(ApplianceArgs),
    /// Stop its key server until the next settings, restore, recovery or reboot
    Stop(ApplianceArgs),
    /// Migrate, recover, rewrap or restore, with two signatures
    #[command(subcommand)]
    Order(Box<order::OrderCommand>),

    // What control runs as the agent's user.
    #[command(hide = true)]
    Task,
}

impl RemoteCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Logs { unit, since, lines, appliance } => {
                let (logs, mut text) = (Operation::Logs { unit, since, lines }, Vec::new());
                download::<()>(&appliance.connect()?, logs, &mut text, DOWNLOAD_LIMIT)?;
                print_inert(&String::from_utf8_lossy(&text))
            }
            Self::AuditExport { destination, appliance } => {
                let appliance = appliance.connect()?;
                destination.save(|cursor, out| {
                    download(&appliance, Operation::AuditExport(cursor.copied()), out, u64::MAX)
                })
            }
            Self::AuditFiles { file, appliance } => {
                let appliance = appliance.connect()?;
                export_to_file(&file, |out| {
                    download(&appliance, Operation::AuditFiles, out, u64::MAX)
                })
            }
            Self::AuditKey(appliance) => show(ask(&appliance.connect()?, Operation::AuditKey)?),
            Self::Backup { file, appliance } => {
                require_new(&file)?;
                let mut copy = Vec::new();
                let report =
                    download(&appliance.connect()?, Operation::Backup, &mut copy, DOWNLOAD_LIMIT)?;
                if !copy.is_empty() {
                    Backup::read(&copy[..])?;
                    files::write(&file, &copy, Access::Owner)?;
                    print_line(format_args!("Saved the download as {}.", Inert(file.display())))?;
                }
                show(report)
            }
            Self::StoreCheck(appliance) => show(ask(&appliance.connect()?, Operation::StoreCheck)?),
            Self::Stop(appliance) => {
                ask::<()>(&appliance.connect()?, Operation::Stop)?;
                print_line("The key server is stopped.")
            }
            Self::Order(command) => command.run(),
            Self::Task => task::run(),
        }
    }
}

fn ask<T: DeserializeOwned>(appliance: &Appliance, operation: Operation) -> Result<T> {
    download(appliance, operation, io::sink(), 0)
}

fn download<T: DeserializeOwned>(
    appliance: &Appliance,
    operation: Operation,
    sink: impl Write,
    limit: u64,
) -> Result<T> {
    receive_reply(&mut appliance.request(&Request::Remote(operation))?, sink, limit)
}

/// Ends as the command on the appliance did.
fn show(report: Report) -> Result<()> {
    print_inert(&report.output)?;
    match report.error {
        Some(error) => bail!(Refusal(error)),
        None => Ok(()),
    }
}

fn print_inert(text: &str) -> Result<()> {
    text.lines().try_for_each(|line| print_line(Inert(line)))
}
