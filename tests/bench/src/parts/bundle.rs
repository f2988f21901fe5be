//! Verifying and loading a bundle of many policies and identities.

use std::fs;

use anyhow::{Result, ensure};
use kesbox_harness::{Fleet, Method};

use super::Bench;
use crate::site::key_names;
use crate::usage::{self, Usage};

pub(super) fn run(bench: &Bench) -> Result<()> {
    let Bench { site, page, .. } = bench;
    page.heading(&usage::TABLE);
    for size in [bench.crowd / 10, bench.crowd] {
        let fleet = site.fleet(1);
        let mut node = site.serving(&fleet, &key_names(1))?;
        let (client, mut version) = (node.root_client(), 1);
        client.get("/v1/ready").ok();

        let mut verify = fleet.command(&["bundle", "verify"]);
        let mut bundles = Vec::new();
        let push = bench.median(|| {
            version += 1;
            let manifest = Fleet::manifest(version, &site.root.identity);
            let bundle = fleet.signed(&manifest, site.policies(size));
            let archive = fs::read(&bundle.file)?;
            let push = || Ok(client.try_send(Method::POST, "/v1/bundle/push", archive)?);
            let (usage, reply) = Usage::of_node(&node, push)?;
            let is_active = node.metric("kesbox_bundle_version") as u64 == version;
            ensure!(is_active && reply.text.contains(&bundle.digest), "push: {}", reply.text);
            bundles.push(bundle);
            Ok(usage)
        })?;
        bench.report("push to a node", size, push);
        bench.report("start to ready", size, bench.median(|| Usage::of_start(node.stop()))?);
        ensure!(node.metric("kesbox_bundle_version") as u64 == version, "it lost the bundle");

        verify.arg(&bundles[0].file);
        let verify = bench.median(|| {
            let (usage, printed) = Usage::of_command(&verify)?;
            ensure!(printed.contains(&bundles[0].digest), "bundle verify printed {printed}");
            Ok(usage)
        })?;
        bench.report("bundle verify", size, verify);
    }
    page.paragraph(
        "The size is in identities, ten to a policy. A push is answered once the node has \
         verified, audited, stored and loaded the bundle.",
    );
    Ok(())
}
