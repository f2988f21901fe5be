//! What nodes on etcd ask of their HSM and store, and what a slow HSM does to their clients.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use kesbox_harness::{Call, Etcd, FaultyHsm, Node, Run};

use super::{Bench, LONGEST_STEP, beside};
use crate::load::{Endpoint, Load, Sample};
use crate::markdown::{Table, figure, micros_each, millis};
use crate::scenario::{BUSY_HTTP2, Transport, Work};
use crate::site::{govern, key_names, unwraps};

const LATENCIES: [u64; 3] = [1, 20, 150];
const NODES: usize = 3;

const WARM: Table<10> = Table {
    text_columns: 0,
    columns: [
        ("Nodes", 0),
        ("HSM ms", 0),
        ("Requests", 0),
        ("Seconds", 0),
        ("Unwraps", 0),
        ("HSM calls/M", 0),
        ("Store calls/M", 0),
        ("CPU µs", 0),
        ("p50 ms", 0),
        ("p99 ms", 0),
    ],
};
const COLD: Table<9> = Table {
    text_columns: 0,
    columns: [
        ("HSM ms", 0),
        ("One key ms", 0),
        ("Keys", 0),
        ("All at once ms", 0),
        ("CPU ms", 0),
        ("Warm p50 ms", 0),
        ("p99 ms", 0),
        ("Meanwhile p50 ms", 0),
        ("p99 ms", 0),
    ],
};

struct Rig<'a> {
    bench: &'a Bench<'a>,
    nodes: Vec<Node>,
    hsm: FaultyHsm,
    etcd: &'a Etcd,
    warm_key: &'a [String],
}

pub(super) fn run(bench: &Bench) -> Result<()> {
    let Bench { site, page, .. } = bench;
    let (etcd, fleet, hsm) = (Etcd::cluster(3), site.fleet(1), FaultyHsm::create());
    let mut nodes = vec![site.node()];
    while nodes.len() < NODES {
        nodes.push(nodes[0].sibling());
    }
    for (index, node) in nodes.iter_mut().enumerate() {
        hsm.share_with(govern(etcd.attach(node), &fleet));
        let how = if index == 0 { "--no-recovery" } else { "--join" };
        node.local(&["init", how]).succeeds();
    }

    // One is warm, one is asked for alone, and the rest at once.
    let keys = key_names(bench.sizes.cold_keys + 2);
    let (warm_key, cold_keys) = keys.split_at(1);
    let endpoint = site.endpoint(nodes[0].start());
    endpoint.create_keys(&keys)?;
    let cold = endpoint.load(Work::Decrypt, cold_keys)?;
    nodes[0].stop();
    let mut rig = Rig { bench, nodes, hsm, etcd: &etcd, warm_key };

    page.heading(&WARM);
    for count in [1, NODES] {
        for latency in LATENCIES {
            page.row(&WARM, &rig.with_fresh(count, latency, |rig| rig.warm(count, latency))?);
        }
    }
    page.paragraph(
        "The nodes share one core and a three-member etcd, and each serves generate on one HTTP/2 \
         connection. Calls are for each million requests, from the key's first use on. Besides \
         the unwraps they are health checks and audit checkpoints, which go by the clock. The \
         latencies are the slowest node's.",
    );

    page.heading(&COLD);
    for latency in LATENCIES {
        page.row(&COLD, &rig.with_fresh(1, latency, |rig| rig.cold(&cold, latency))?);
    }
    page.paragraph(
        "One node decrypts under keys that it has not yet unwrapped. The warm latencies are a \
         quiet client's, before that and while it lasts. CPU is the node's for both clients.",
    );
    Ok(())
}

impl Rig<'_> {
    /// Runs `measure` on nodes that have just started, and so have no key in their caches.
    fn with_fresh<T>(
        &mut self,
        count: usize,
        latency: u64,
        measure: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        self.hsm.change(|faults| faults.latency = Duration::ZERO);
        // They would load the keys that the store says were in use.
        let uses = format!("{}/used/", Etcd::PREFIX.trim_end_matches('/'));
        self.etcd.ctl(&["del", "--prefix", &uses]).succeeds();
        self.bench.cores.start_apart(|| {
            for node in &mut self.nodes[..count] {
                node.start();
            }
            Ok(())
        })?;
        self.hsm.change(|faults| faults.latency = Duration::from_millis(latency));
        let result = measure(self)?;
        for node in &mut self.nodes[..count] {
            node.stop();
        }
        Ok(result)
    }

    fn warm(&self, count: usize, latency: u64) -> Result<[String; 10]> {
        let nodes = &self.nodes[..count];
        let before = self.counters(nodes);
        let endpoints: Vec<_> = nodes.iter().map(|node| self.bench.site.endpoint(node)).collect();
        let samples = load_all(&endpoints, self.warm_key, self.bench.sizes.requests)?;
        let after = self.counters(nodes);
        let [requests, unwraps, hsm, store] = std::array::from_fn(|i| after[i] - before[i]);

        let per_million = |calls: u64| figure(calls as f64 * 1e6 / requests as f64);
        let longest = |time: fn(&Sample) -> Duration| samples.iter().map(time).max().map(millis);
        let cpu = samples.iter().map(|sample| sample.cpu).sum();
        Ok([
            count.to_string(),
            latency.to_string(),
            requests.to_string(),
            figure(longest(|sample| sample.elapsed).map(|millis| millis / 1e3)),
            unwraps.to_string(),
            per_million(hsm),
            per_million(store),
            micros_each(cpu, samples.iter().map(|sample| sample.requests).sum()),
            figure(longest(|sample| sample.p50)),
            figure(longest(|sample| sample.p99)),
        ])
    }

    fn cold(&self, cold: &Load, latency: u64) -> Result<[String; 9]> {
        let (node, count) = (&self.nodes[0], self.bench.sizes.cold_keys);
        let endpoint = self.bench.site.endpoint(node);
        let quiet = (Work::Generate, Transport::Quiet);
        let alone = endpoint.load(quiet.0, self.warm_key)?.run(quiet.1, self.bench.run)?;
        let one = cold.burst(1)?;
        let before = unwraps(node);
        let (meanwhile, all) =
            beside(&endpoint, self.warm_key, quiet, || cold.burst(count as usize))?;
        let unwrapped = unwraps(node) - before;
        ensure!(unwrapped == u64::from(count), "{count} cold keys took {unwrapped} unwraps");

        let ms = |time| figure(millis(time));
        Ok([
            latency.to_string(),
            ms(one),
            count.to_string(),
            ms(all),
            ms(meanwhile.cpu),
            ms(alone.p50),
            ms(alone.p99),
            ms(meanwhile.p50),
            ms(meanwhile.p99),
        ])
    }

    /// Requests, unwraps, all calls as the HSM counted them, and calls to the store.
    fn counters(&self, nodes: &[Node]) -> [u64; 4] {
        let sum = |series: &str| nodes.iter().map(|node| node.metric(series) as u64).sum::<u64>();
        let store = |call| sum(&format!(r#"kesbox_store_calls_total{{call="{call}"}}"#));
        let calls = [Call::Find, Call::Encrypt, Call::Decrypt, Call::Sign];
        [
            sum("kes_http_response_time_count"),
            nodes.iter().map(unwraps).sum(),
            calls.map(|call| self.hsm.count(call) as u64).iter().sum(),
            store("read") + store("write"),
        ]
    }
}

/// Loads all the nodes at once, each with its share of the requests.
fn load_all(endpoints: &[Endpoint], keys: &[String], requests: u64) -> Result<Vec<Sample>> {
    let share = requests.div_ceil(endpoints.len() as u64);
    let load = |endpoint: &Endpoint| {
        let load = endpoint.load(Work::Generate, keys)?;
        load.run_until(BUSY_HTTP2, LONGEST_STEP, |replies| replies >= share)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = endpoints.iter().map(|one| scope.spawn(move || load(one))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a load does not panic")).collect()
    })
}
