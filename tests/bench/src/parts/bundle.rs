//! The life of a bundle of many policies and identities.

use std::fs;

use anyhow::{Result, ensure};
use kesbox_harness::{Fleet, Method, kesbox};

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
        publish_another(bench, &fleet, size, version + 1)?;
    }
    page.paragraph(
        "The size is in identities, ten to a policy. A push is answered once the node has \
         verified, audited, stored and loaded the bundle.",
    );
    Ok(())
}

/// Replaces one large bundle with another in which every identity differs.
fn publish_another(bench: &Bench, fleet: &Fleet, size: u32, version: u64) -> Result<()> {
    let site = &bench.site;
    fleet.release(version, &site.root.identity, site.policies(size));
    let bundle =
        fleet.build(&Fleet::manifest(version + 1, &site.root.identity), site.policies(size));
    let mut build = kesbox();
    build.args(["bundle", "build"]).arg(bundle.file.with_file_name("sources"));
    build.arg("--check").arg(&bundle.file);
    let mut review = fleet.command(&["bundle", "review", "--store", &fleet.store]);
    review.arg(&bundle.file);
    let mut second = fleet.sign(&fleet.secondary, &bundle);
    second.args(["--store", &fleet.store]);
    for (work, command) in [
        ("bundle build", build),
        ("bundle review", review),
        ("bundle sign, primary", fleet.sign(&fleet.primary, &bundle)),
        ("bundle sign, secondary", second),
        ("bundle publish", fleet.publish(&bundle)),
    ] {
        bench.report(work, size, Usage::of_command(&command)?.0);
    }
    Ok(())
}
