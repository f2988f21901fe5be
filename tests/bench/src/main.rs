//! Measures kesbox beside Vault Transit and the TLS floor.

mod calls;
mod chart;
mod floor;
mod load;
mod markdown;
mod parts;
mod report;
mod scenario;
mod servers;
mod site;
mod system;
mod tls;
mod usage;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::markdown::Page;
use crate::parts::{Bench, PARTS, SOAK, Sizes};
use crate::report::{Row, Runs};
use crate::scenario::{SCENARIOS, Scenario, Work};
use crate::servers::{External, Kind, Server};
use crate::system::Cores;

const REQUESTS: &str = "requests";
const IDLE: &str = "idle";
const IDLE_CONNECTIONS: usize = 500;

/// Measures kesbox beside Vault Transit and the TLS floor, with the servers on one core and the
/// load on another. Build the whole workspace first: it runs the kesbox that lies beside it.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    /// What to measure [default: all but the soak; with --servers or --address, the requests]
    #[arg(value_parser = names())]
    names: Vec<String>,

    /// Whom to send the requests [default: all that it starts; with --address, floor and external]
    #[arg(long, value_delimiter = ',')]
    servers: Vec<Kind>,

    /// Another kesbox program, such as the last release, to send the same requests
    #[arg(long, value_name = "FILE")]
    other: Option<PathBuf>,

    /// The length of each run
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,

    /// Runs of each scenario on each server, taken in turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,

    /// Keys on the crowded server, and identities in a large bundle, ten to a policy; the soak has
    /// a tenth as many keys
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10..=100_000))]
    crowd: u32,

    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,

    /// Draw the results here
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    #[command(flatten)]
    sizes: Sizes,

    #[command(flatten)]
    external: Option<External>,

    #[command(subcommand)]
    helper: Option<Helper>,
}

#[derive(clap::Subcommand)]
enum Helper {
    #[command(hide = true)]
    Floor(floor::Floor),
    #[command(hide = true)]
    Time(usage::Timer),
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.helper {
        Some(Helper::Floor(floor)) => return floor.serve(),
        Some(Helper::Time(timer)) => return timer.run(),
        None => {}
    }
    ensure!((0.05..=3600.0).contains(&options.seconds), "--seconds must be from 0.05 to 3600");

    system::end_children_on_panic();
    system::allow_many_connections()?;
    let (cores, page) = (Cores::choose()?, Page::default());
    page.say(&options.method());
    let rows = requests(&options, &cores, &page)?;
    let bench = Bench {
        sizes: &options.sizes,
        crowd: options.crowd,
        other: options.other.as_deref(),
        rounds: options.rounds,
        run: Duration::from_secs_f64(options.seconds),
        cores: &cores,
        page: &page,
        site: site::Site::create(),
    };
    for part in PARTS.iter().filter(|part| options.selects_part(part.name)) {
        page.say(&format!("\n## {}", part.title));
        cores.use_all()?;
        (part.run)(&bench).context(part.name)?;
    }

    let files = [(&options.markdown, page.into_text()), (&options.svg, chart::svg(&rows))];
    for (path, content) in files {
        let Some(path) = path else { continue };
        fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn names() -> PossibleValuesParser {
    let name = |name, help: &'static str| PossibleValue::new(name).help(help);
    let requests = [name(REQUESTS, "All of the following up to `idle`")];
    let scenarios = SCENARIOS.map(|scenario| PossibleValue::new(scenario.name));
    let idle = [name(IDLE, "The memory of an open connection")];
    let parts = PARTS.map(|part| name(part.name, part.title));
    PossibleValuesParser::new([&requests[..], &scenarios, &idle, &parts].concat())
}

fn requests(options: &Options, cores: &Cores, page: &Page) -> Result<Vec<Row>> {
    let scenarios: Vec<_> = SCENARIOS.into_iter().filter(|s| options.selects(s.name)).collect();
    let start = |takes_part: &dyn Fn(Kind) -> bool| {
        let kinds: Vec<_> = options.kinds().into_iter().filter(|&kind| takes_part(kind)).collect();
        let (other, external) = (options.other.as_deref(), options.external.as_ref());
        cores.start_apart(|| servers::start(&kinds, options.crowd, other, external))
    };
    // Servers of their own: these have no freed memory to reuse, and leave none to the others.
    let idle = idle_costs(&start(&|kind| options.selects(IDLE) && kind.holds_idle_connections())?)?;
    let servers = start(&|kind| scenarios.iter().any(|&s| kind.version_of(s).is_some()))?;

    idle.iter().for_each(|line| page.say(line));
    let (mut rows, mut warm) = (Vec::new(), WarmKeys::default());
    for (index, &scenario) in scenarios.iter().enumerate() {
        if index == 0 {
            page.heading(&report::TABLE);
        }
        let measured = measure(scenario, &servers, options, &mut warm)?;
        measured.iter().for_each(|row| page.row(&report::TABLE, &row.cells));
        rows.extend(measured);
    }
    if !rows.is_empty() {
        page.paragraph(report::LEGEND);
    }
    if let WarmKeys { requests: requests @ 1.., unwraps } = warm {
        page.paragraph(&format!(
            "HSM unwraps during kesbox's {requests} measured requests: {unwraps}."
        ));
    }
    Ok(rows)
}

impl Options {
    fn selects(&self, row: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|name| name == row || name == REQUESTS)
    }

    fn selects_part(&self, part: &str) -> bool {
        let is_default =
            self.names.is_empty() && self.servers.is_empty() && self.external.is_none();
        (is_default && part != SOAK) || self.names.iter().any(|name| name == part)
    }

    fn kinds(&self) -> Vec<Kind> {
        let mut kinds = match (&self.servers[..], &self.external) {
            ([], None) => vec![
                Kind::Floor,
                Kind::Kesbox,
                Kind::Transit,
                Kind::Inline,
                Kind::Crowded,
                Kind::Vault,
            ],
            ([], Some(_)) => vec![Kind::Floor, Kind::External],
            (chosen, _) => chosen.to_vec(),
        };
        if self.other.is_some() && !kinds.contains(&Kind::Other) {
            kinds.push(Kind::Other);
        }
        kinds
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
