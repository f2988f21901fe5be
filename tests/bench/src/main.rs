//! Measures kesbox beside Vault Transit and the TLS floor.

mod calls;
mod chart;
mod floor;
mod load;
mod report;
mod scenario;
mod servers;
mod system;
mod tls;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::report::{Row, Runs};
use crate::scenario::{SCENARIOS, Scenario, Work};
use crate::servers::{External, Kind, Server};
use crate::system::Cores;

const IDLE: &str = "idle";
const IDLE_CONNECTIONS: usize = 500;

/// Measures kesbox beside Vault Transit and the TLS floor, with the servers on one core and the
/// load on another. Build the whole workspace first: it runs the kesbox that lies beside it.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    /// What to measure; `idle` is the memory of an open connection [default: all]
    #[arg(value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|s| s.name).chain([IDLE])))]
    scenarios: Vec<String>,

    /// Whom to measure [default: all that it starts; with --address, floor and external]
    #[arg(long, value_delimiter = ',')]
    servers: Vec<Kind>,

    /// The length of each run; from 10 on, the course of the memory is shown too
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,

    /// Runs of each scenario on each server, taken in turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,

    /// Keys on the crowded server, which has as many identities and a tenth as many policies
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10..=100_000))]
    crowd: u32,

    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,

    /// Draw the results here
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    #[command(flatten)]
    external: Option<External>,

    #[command(subcommand)]
    helper: Option<Helper>,
}

#[derive(clap::Subcommand)]
enum Helper {
    #[command(hide = true)]
    Floor(floor::Floor),
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(Helper::Floor(floor)) = options.helper {
        return floor.serve();
    }
    ensure!((0.05..=3600.0).contains(&options.seconds), "--seconds must be from 0.05 to 3600");
    let scenarios: Vec<_> = SCENARIOS.into_iter().filter(|s| options.selects(s.name)).collect();

    system::end_children_on_panic();
    system::allow_many_connections()?;
    let cores = Cores::choose()?;
    let start = |takes_part: &dyn Fn(Kind) -> bool| {
        let kinds: Vec<_> = options.kinds().into_iter().filter(|&kind| takes_part(kind)).collect();
        system::move_to(cores.server)?;
        let servers = servers::start(&kinds, options.crowd, options.external.as_ref());
        system::move_to(cores.load).and(servers)
    };
    // Servers of their own: these have no freed memory to reuse, and leave none to the others.
    let idle = idle_costs(&start(&|kind| options.selects(IDLE) && kind.holds_idle_connections())?)?;
    let servers = start(&|kind| scenarios.iter().any(|&s| kind.version_of(s).is_some()))?;

    let mut transcript = String::new();
    let mut say = |text: &str| {
        println!("{text}");
        transcript.extend([text, "\n"]);
    };
    say(&options.method());
    idle.iter().for_each(|line| say(line));
    let (mut rows, mut warm) = (Vec::new(), WarmKeys::default());
    for (index, &scenario) in scenarios.iter().enumerate() {
        if index == 0 {
            say(&format!("\n{}", report::heading()));
        }
        let measured = measure(scenario, &servers, &options, &mut warm)?;
        measured.iter().for_each(|row| say(&row.line()));
        rows.extend(measured);
    }
    if !rows.is_empty() {
        say(&format!("\n{}", report::LEGEND));
    }
    rows.iter().filter_map(Row::memory_trend).for_each(|line| say(&line));
    if let WarmKeys { requests: requests @ 1.., unwraps } = warm {
        say(&format!("\nHSM unwraps during kesbox's {requests} measured requests: {unwraps}."));
    }

    for (path, content) in [(&options.markdown, transcript), (&options.svg, chart::svg(&rows))] {
        let Some(path) = path else { continue };
        fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

impl Options {
    fn selects(&self, name: &str) -> bool {
        self.scenarios.is_empty() || self.scenarios.iter().any(|selected| selected == name)
    }

    fn kinds(&self) -> Vec<Kind> {
        match (&self.servers[..], &self.external) {
            ([], None) => vec![Kind::Floor, Kind::Kesbox, Kind::Inline, Kind::Crowded, Kind::Vault],
            ([], Some(_)) => vec![Kind::Floor, Kind::External],
            (chosen, _) => chosen.to_vec(),
        }
    }

    fn method(&self) -> String {
        let build = if cfg!(debug_assertions) {
            "a debug build, so not for quoting"
        } else {
            "release build"
        };
        format!(
            "{}; one core for the server and one for the load; {build}. Medians of {} × {} s.",
            system::processor(),
            self.rounds,
            self.seconds
        )
    }
}

/// What kesbox asked of its HSM while it served keys that it had already used.
#[derive(Default)]
struct WarmKeys {
    requests: u64,
    unwraps: u64,
}

fn measure(
    scenario: Scenario,
    servers: &[Server],
    options: &Options,
    warm: &mut WarmKeys,
) -> Result<Vec<Row>> {
    let label = |server: &Server| format!("{} on {}", scenario.name, server.kind);
    let (mut entrants, mut all) = (Vec::new(), Vec::new());
    for server in servers {
        let Some(version) = server.kind.version_of(scenario) else { continue };
        let Some(load) = server.load(version.work).with_context(|| label(server))? else {
            continue;
        };
        entrants.push((server, load, version.transport));
        all.push(Runs { server: server.kind, items: version.items(), samples: Vec::new() });
    }
    for _ in 0..options.rounds {
        for ((server, load, transport), runs) in entrants.iter().zip(&mut all) {
            let unwraps = server.unwraps();
            let sample = load.run(*transport, Duration::from_secs_f64(options.seconds));
            let sample = sample.with_context(|| label(server))?;
            if let (Some(before), Some(after)) = (unwraps, server.unwraps()) {
                warm.requests += sample.requests;
                warm.unwraps += after - before;
            }
            runs.samples.push(sample);
        }
    }
    Ok(report::rows(scenario.name, &all))
}

fn idle_costs(servers: &[Server]) -> Result<Vec<String>> {
    let measurable = |server: &&Server| !server.endpoint.pids.is_empty();
    let describe = |server: &Server| {
        let load = server.load(Work::Generate)?.context("the server cannot generate")?;
        let [http1, http2] = load.idle_cost(IDLE_CONNECTIONS)?;
        Ok(format!(
            "\nEach of {IDLE_CONNECTIONS} idle connections costs {}: {http1:.1} KiB on HTTP/1.1, {http2:.1} KiB on HTTP/2.",
            server.kind
        ))
    };
    servers.iter().filter(measurable).map(describe).collect()
}
