//! Reading an audit log that real requests have filled.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use kesbox_audit::{AuditLog, AuditSettings, CheckpointSigner, Client, RequestRecord};
use kesbox_harness::{Fleet, Node, Run};
use kesbox_policy::{Digest, Identity};
use serde_json::{Value, json};

use super::{Bench, LONGEST_STEP};
use crate::scenario::{Transport, Work};
use crate::site::{POLICY, key_names};
use crate::usage::{self, Usage};

const KEYS: u32 = 100;
/// So many in flight that a busy machine's slow wake-ups do not set the pace.
const FILLING: Transport = Transport::Http2 { streams: 1000 };
const YEAR: Duration = Duration::from_hours(365 * 24);
/// So small that nearly all of a year's requests become counts.
const SMALL_BUDGET: u64 = 4 << 20;
const GENERATED: &str = r#"kesbox_requests_total{route="/v1/key/generate/",code="200"}"#;

pub(super) fn run(bench: &Bench) -> Result<()> {
    let Bench { site, page, .. } = bench;
    let (fleet, keys) = (site.fleet(1), key_names(KEYS));
    let mut node = site.serving(&fleet, &keys)?;
    let public_key = node.stop().local(&["audit", "key"]).succeeds();
    fs::write(node.path("audit.pem"), public_key)?;
    let mut verify = node.command(&["audit", "verify", "--json", "--public-key", "audit.pem"]);
    verify.arg("state");

    let mut policies = site.policies(1);
    policies[POLICY]["deny"] = json!(["/v1/key/generate/*"]);
    let candidate = fleet.build(&Fleet::manifest(2, &site.root.identity), policies);
    let mut review = fleet.command(&["bundle", "review", "--json", "--store", &fleet.store]);
    review.arg(&candidate.file).arg("--audit").arg(node.path("state"));

    page.heading(&usage::TABLE);
    let mut served = 0;
    for size in [bench.sizes.records / 10, bench.sizes.records] {
        let load = site.endpoint(node.start()).load(Work::Generate, &keys)?;
        load.run_until(FILLING, LONGEST_STEP, |replies| served + replies >= size)?;
        served += node.metric(GENERATED) as u64;
        node.stop();

        let (usage, printed) = Usage::of_command(&verify)?;
        let verified: Value = serde_json::from_str(&printed)?;
        let requests = &verified["chains"][1];
        let is_whole = requests["records"].as_u64() >= Some(served) && requests["unsigned"] == 0;
        ensure!(is_whole, "after {served} requests, audit verify printed {printed}");
        bench.report("audit verify", served, usage);

        let (usage, printed) = Usage::of_command(&review)?;
        let reviewed: Value = serde_json::from_str(&printed)?;
        let refused = &reviewed["traffic"]["newly_refused"]["requests"];
        ensure!(*refused == served, "of {served} requests, the review would refuse {refused}");
        bench.report("bundle review", served, usage);

        let show = node.command(&["audit", "show", "--json", "--key", &keys[0], "state"]);
        let (usage, printed) = Usage::of_command(&show)?;
        ensure!(printed.contains("key/create/"), "audit show missed the key's first request");
        bench.report("audit show, one key", served, usage);
        let (usage, uses) = ask_access(&node, &keys[0], "state")?;
        ensure!(uses > 0, "audit access found no use of the key");
        bench.report("audit access", served, usage);
        let export = node.command(&["audit", "export", "state", "--output", &size.to_string()]);
        bench.report("audit export", served, Usage::of_command(&export)?.0);
    }
    let size = bench.sizes.records;
    let bytes = write_a_year(&node.path("year"), &keys, size)?;
    let (usage, uses) = ask_access(&node, &keys[0], "year")?;
    ensure!(uses == size.div_ceil(KEYS.into()), "of {size} requests, audit access found {uses}");
    bench.report("audit access, a year of counts", size, usage);
    page.paragraph(&format!(
        "The records are of one client's requests for {KEYS} keys. The candidate under review \
         would refuse every one, which is the most work. The year's requests are made up, each \
         with a count of its own, and those counts take {bytes} bytes."
    ));
    Ok(())
}

/// Also gives the number of the key's uses.
fn ask_access(node: &Node, key: &str, log: &str) -> Result<(Usage, u64)> {
    let command = node.command(&["audit", "access", "--json", "--key", key, log]);
    let (usage, printed) = Usage::of_command(&command)?;
    let answer: Value = serde_json::from_str(&printed)?;
    let uses = answer["did"].as_array().into_iter().flatten();
    Ok((usage, uses.filter_map(|used| used["requests"].as_u64()).sum()))
}

/// Has the server's own writer log requests whose times span a year. Gives the size of the counts.
fn write_a_year(state: &Path, keys: &[String], requests: u64) -> Result<u64> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _inside = runtime.enter();
    let log =
        AuditLog::open(state, AuditSettings { budget: SMALL_BUDGET, ..Default::default() }, NoHsm)?;
    let (recorder, bundle, start) = (log.recorder(), Digest::of(b""), SystemTime::now() - YEAR);
    // More than can come round within an hour.
    let clients = (0..25_u8)
        .map(|it| Client::new(Some(Identity::of_public_key(&[it])), [192, 0, 2, it].into()));
    let clients = Vec::from_iter(clients);
    let paths = Vec::from_iter(keys.iter().map(|key| format!("/v1/key/decrypt/{key}")));
    let deadline = Instant::now() + LONGEST_STEP;
    for number in 0..requests as usize {
        // As a server would refuse requests. This also leaves the last flush little to wait for.
        let is_behind = || !log.is_writable() || log.status().used_bytes > SMALL_BUDGET;
        while number % 1000 == 0 && is_behind() {
            ensure!(Instant::now() < deadline, "the log is stuck: {:?}", log.status());
            std::thread::sleep(Duration::from_millis(10));
        }
        recorder.record(&RequestRecord {
            time: start + YEAR.mul_f64(number as f64 / requests as f64),
            client: &clients[number / paths.len() % clients.len()],
            known: true,
            door: None,
            method: "POST",
            path: &paths[number % paths.len()],
            status: 200,
            duration: Duration::from_micros(rand::random_range(10..200)),
            key_version: Some(1),
            opened_versions: &[],
            rule: "app: allow /v1/key/*",
            bundle: Some(&bundle),
        });
    }
    runtime.block_on(log.shutdown())?;
    Ok(log.status().changes_bytes)
}

/// Queries check no signature.
struct NoHsm;

impl CheckpointSigner for NoHsm {
    async fn public_key(&self) -> Result<Vec<u8>> {
        bail!("there is no HSM")
    }

    async fn sign(&self, _: [u8; 32]) -> Result<Vec<u8>> {
        bail!("there is no HSM")
    }
}
