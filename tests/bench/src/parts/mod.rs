//! Everything that is measured besides the cost of a request. Each part starts its own servers,
//! and fails on a wrong result.

mod audit;
mod bundle;
mod cli;
mod cores;
mod fleet;
mod keys;
mod minio;
mod routes;
mod soak;
mod writes;

use std::path::Path;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;

use crate::load::{Endpoint, Sample};
use crate::markdown::Page;
use crate::scenario::{Transport, Work};
use crate::site::Site;
use crate::system::Cores;
use crate::usage::{self, Usage};

pub const SOAK: &str = "soak";
/// The bound on a command, and on a load that runs until a count is reached.
pub const LONGEST_STEP: Duration = Duration::from_hours(1);

pub const PARTS: [Part; 10] = [
    Part { name: "routes", title: "The other routes", run: routes::run },
    Part { name: "writes", title: "Creating keys", run: writes::run },
    Part { name: "minio", title: "MinIO, beside its built-in key", run: minio::run },
    Part { name: "fleet", title: "Nodes on etcd with a slow HSM", run: fleet::run },
    Part { name: "cores", title: "Sharing the cores", run: cores::run },
    Part { name: "bundle", title: "A large bundle", run: bundle::run },
    Part { name: "cli", title: "The command line, beside Vault's", run: cli::run },
    Part { name: "keys", title: "Many stored keys", run: keys::run },
    Part { name: "audit", title: "A long audit log", run: audit::run },
    Part { name: SOAK, title: "Memory under a lasting load", run: soak::run },
];

pub struct Part {
    pub name: &'static str,
    pub title: &'static str,
    pub run: fn(&Bench) -> Result<()>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sizes")]
pub struct Sizes {
    /// fleet: requests for each number of nodes and HSM latency
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(10..=20_000_000))]
    requests: u64,

    /// fleet: cold keys that are asked for at once
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u32).range(1..=1000))]
    cold_keys: u32,

    /// keys: the larger store; the smaller has a tenth
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(10..=1_000_000))]
    keys: u32,

    /// audit: the longer log; the shorter has a tenth
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u64).range(10..=20_000_000))]
    records: u64,

    /// soak: its length
    #[arg(long, default_value_t = 1800, value_parser = value_parser!(u64).range(1..=86_400))]
    soak_seconds: u64,
}

pub struct Bench<'a> {
    pub sizes: &'a Sizes,
    pub crowd: u32,
    pub other: Option<&'a Path>,
    pub rounds: u8,
    /// The length of a timed load.
    pub run: Duration,
    pub cores: &'a Cores,
    pub page: &'a Page,
    pub site: Site,
}

impl Bench<'_> {
    /// Prints a row of [`usage::TABLE`].
    fn report(&self, work: &str, size: impl Into<u64>, usage: Usage) {
        self.page.row(&usage::TABLE, &usage.cells(work, size.into()));
    }

    fn median(&self, run: impl FnMut() -> Result<Usage>) -> Result<Usage> {
        Usage::median_of(self.rounds.into(), run)
    }
}

/// Keeps a load going on another thread for as long as `action` takes, and measures it.
fn beside<T>(
    endpoint: &Endpoint,
    keys: &[String],
    (work, transport): (Work, Transport),
    action: impl FnOnce() -> Result<T>,
) -> Result<(Sample, T)> {
    thread::scope(|scope| {
        // Each is signalled by dropping its sender, so a failure on one side frees the other.
        let ((warming, warm), (acting, acted)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
        let load = scope.spawn(move || {
            let mut warming = Some(warming);
            endpoint.load(work, keys)?.run_until(transport, LONGEST_STEP, |_| {
                warming.take();
                acted.try_recv() == Err(TryRecvError::Disconnected)
            })
        });
        let _ = warm.recv();
        let result = action();
        drop(acting);
        Ok((load.join().expect("the load does not panic")?, result?))
    })
}
