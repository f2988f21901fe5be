//! One node under every kind of load, over and over.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Bench;
use crate::markdown::{Table, figure, mebibytes, micros_each};
use crate::scenario::Scenario;
use crate::site::key_names;
use crate::system;

const ALL: usize = usize::MAX;
const LAPS: u32 = 10;
/// Each scenario, and the most keys that it uses. The first one's CPU time is shown.
const LAP: [(&str, usize); 6] = [
    ("generate-h2", ALL),
    ("decrypt-h1", ALL),
    ("handshake", ALL),
    ("resumption", ALL),
    ("bulk-decrypt-h2", 1),
    ("512k-encrypt-h1", 1),
];

const TABLE: Table<7> = Table {
    text_columns: 0,
    columns: [
        ("Minutes", 0),
        ("Requests", 10),
        ("CPU µs", 0),
        ("Peak MiB", 0),
        ("Anon MiB", 0),
        ("Anon after", 0),
        ("Audit log MiB", 0),
    ],
};

pub(super) fn run(bench: &Bench) -> Result<()> {
    let Bench { site, page, .. } = bench;
    let (fleet, keys) = (site.fleet(1), key_names(bench.crowd / 10));
    let node = bench.cores.start_apart(|| site.serving(&fleet, &keys))?;
    let endpoint = site.endpoint(&node);
    let mut loads = Vec::new();
    for (name, most) in LAP {
        let Scenario { work, transport, .. } = Scenario::named(name);
        loads.push((endpoint.load(work, &keys[..keys.len().min(most)])?, transport));
    }
    let length = Duration::from_secs(bench.sizes.soak_seconds) / LAPS / LAP.len() as u32;

    page.heading(&TABLE);
    let (started, mut requests) = (Instant::now(), 0);
    for _ in 0..LAPS {
        let samples = loads.iter().map(|(load, transport)| load.run(*transport, length));
        let samples = samples.collect::<Result<Vec<_>>>()?;
        requests += samples.iter().map(|sample| sample.requests).sum::<u64>();
        let cells = [
            figure(started.elapsed().as_secs_f64() / 60.0),
            requests.to_string(),
            micros_each(samples[0].cpu, samples[0].requests),
            mebibytes(samples.iter().map(|sample| sample.peak_kib).max().unwrap_or(0)),
            mebibytes(samples.iter().map(|sample| sample.anonymous_kib).max().unwrap_or(0)),
            mebibytes(system::anonymous_kib(&endpoint.pids)?),
            mebibytes(node.metric("kesbox_audit_used_bytes") as u64 / 1024),
        ];
        page.row(&TABLE, &cells);
    }
    page.paragraph(&format!(
        "Each row is a lap of {} on a node with {} keys. CPU is for each request of the \
         first. Memory is the agent's and the worker's: the lap's peak, that of its anonymous part, \
         and that part at the lap's end.",
        LAP.map(|(name, _)| name).join(", "),
        keys.len()
    ));
    Ok(())
}
