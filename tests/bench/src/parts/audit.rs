//! Reading an audit log that real requests have filled.

use std::fs;

use anyhow::{Result, ensure};
use kesbox_harness::{Fleet, Run};
use serde_json::{Value, json};

use super::{Bench, LONGEST_STEP};
use crate::scenario::{Transport, Work};
use crate::site::{POLICY, key_names};
use crate::usage::{self, Usage};

const KEYS: u32 = 100;
/// So many in flight that a busy machine's slow wake-ups do not set the pace.
const FILLING: Transport = Transport::Http2 { streams: 1000 };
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
        let export = node.command(&["audit", "export", "state", "--output", &size.to_string()]);
        bench.report("audit export", served, Usage::of_command(&export)?.0);
    }
    page.paragraph(&format!(
        "The records are of one client's requests for {KEYS} keys. The candidate under review \
         would refuse every one, which is the most work."
    ));
    Ok(())
}
