//! Whether every core gets its share of the connections, and every client its share of a core.

use anyhow::{Result, ensure};

use super::{Bench, beside};
use crate::load::Sample;
use crate::markdown::{Table, figure, millis};
use crate::scenario::{Scenario, Transport, Work};
use crate::site::key_names;
use crate::system;

const SERVING_THREAD: &str = "kesbox-core";
const CONNECTIONS_A_CORE: usize = 16;
const BUSY_NEIGHBOURS: [&str; 5] =
    ["generate-h2", "generate-h1", "handshake", "bulk-generate-h2", "512k-encrypt-h2"];
const SLOW_NEIGHBOUR: (Work, Transport) = (Work::Generate, Transport::Trickle { connections: 32 });

const QUIET: Table<6> = Table {
    text_columns: 1,
    columns: [
        ("Beside", 16),
        ("Its requests/s", 0),
        ("Its p50 ms", 0),
        ("Quiet requests", 0),
        ("Quiet p50 ms", 0),
        ("Quiet p99 ms", 0),
    ],
};

pub(super) fn run(bench: &Bench) -> Result<()> {
    let Bench { site, page, .. } = bench;
    let (fleet, keys) = (site.fleet(1), key_names(1));
    let length = bench.run * bench.rounds.into();
    let mut node = site.serving(&fleet, &keys)?;

    let before = system::thread_ticks(node.pid(), SERVING_THREAD)?;
    ensure!(!before.is_empty(), "the server has no thread named {SERVING_THREAD}");
    let connections = CONNECTIONS_A_CORE * before.len();
    let load = site.endpoint(&node).load(Work::Generate, &keys)?;
    load.run(Transport::Http1 { connections }, length)?;
    let after = system::thread_ticks(node.pid(), SERVING_THREAD)?;
    let used: Vec<_> = after.iter().zip(before).map(|(after, before)| after - before).collect();
    let total = used.iter().sum::<u64>().max(1);
    let shares: Vec<_> = used.iter().map(|ticks| format!("{}%", ticks * 100 / total)).collect();
    page.paragraph(&format!(
        "With {connections} busy HTTP/1.1 connections and the use of all cores, the serving \
         threads' shares of the CPU time are {}.",
        shares.join(", ")
    ));

    let endpoint = bench.cores.start_apart(|| Ok(site.endpoint(node.restart())))?;
    let quiet = endpoint.load(Work::Generate, &keys)?;
    let row = |name: &str, neighbour: Option<&Sample>, quiet: &Sample| {
        let cells = [
            name.into(),
            figure(neighbour.map(|its| its.requests as f64 / its.elapsed.as_secs_f64())),
            figure(neighbour.map(|its| millis(its.p50))),
            quiet.requests.to_string(),
            figure(millis(quiet.p50)),
            figure(millis(quiet.p99)),
        ];
        page.row(&QUIET, &cells);
    };
    page.heading(&QUIET);
    row("nobody", None, &quiet.run(Transport::Quiet, length)?);
    let busy = BUSY_NEIGHBOURS.map(Scenario::named).map(|s| (s.name, (s.work, s.transport)));
    for (name, load) in busy.into_iter().chain([("slow senders", SLOW_NEIGHBOUR)]) {
        let (neighbour, sample) =
            beside(&endpoint, &keys, load, || quiet.run(Transport::Quiet, length))?;
        row(name, Some(&neighbour), &sample);
    }
    page.paragraph(
        "The server has one core. The quiet client pauses for a millisecond between requests, and \
         shares the other core with its neighbour.",
    );
    Ok(())
}
