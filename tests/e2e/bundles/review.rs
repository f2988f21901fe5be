//! `bundle review`.

use std::process::Command;

use kesbox_harness::{Fleet, Run, assert_mentions};
use serde_json::{Value, json};

use super::sources::*;

/// Builds `active.tar.gz`, and readies the sources for version 2.
fn after_version_one() -> Sources {
    let sources = Sources::create();
    sources.build("active.tar.gz");
    sources.replace(MANIFEST, "version: 1", "version: 2");
    sources
}

fn review(sources: &Sources, flags: &[&str]) -> Command {
    sources.build("next.tar.gz");
    let mut command =
        sources.command(&["bundle", "review", "next.tar.gz", "--active", "active.tar.gz"]);
    command.args(flags);
    command
}

fn findings(mut review: Command) -> Value {
    serde_json::from_str(&review.arg("--json").run().stdout).unwrap()
}

fn record(identity: &str, path: &str, status: u16) -> String {
    let time = "2027-01-01T10:00:00.000000Z";
    json!({"time": time, "identity": identity, "path": path, "status": status, "rule": "r"})
        .to_string()
        + "\n"
}

#[test]
fn it_shows_who_gains_and_loses_what() {
    let sources = after_version_one();
    sources.replace(POLICY, "- /v1/key/generate/minio-*\n", "");
    sources.replace(POLICY, "/v1/key/*/minio-secret*", "/v1/key/*/minio-secret-2");
    let expected = json!([{
        "who": [{"identity": MINIO, "label": "MinIO"}],
        "before": {"policy": "minio"},
        "after": {"policy": "minio"},
        "gains": [{"operations": ["key/decrypt"], "names": "minio-secret*", "except": ["minio-secret-2"]}],
        "loses": [{"operations": ["key/generate"], "names": "minio-*", "except": ["minio-secret*"]}],
    }]);
    assert_eq!(findings(review(&sources, &[]))["access"], expected);
    let lines = [
        "MinIO (aaaa",
        "gains key/decrypt on minio-secret* except minio-secret-2",
        "- allow /v1/key/generate/minio-*",
    ];
    assert_mentions(&review(&sources, &[]).succeeds(), &lines);
}

#[test]
fn it_shows_changes_of_root_purge_list_and_blocks() {
    let sources = after_version_one();
    let unblock = format!("unblock: [{{identity: {MINIO}, block: 0123abcd}}]");
    let entry = format!("{{key: photos, version: 2, deletion: {}}}", "0F".repeat(16));
    let keys = "keys: [{match: 'minio-*', rotate_every: 90d, protect: true}]";
    sources.replace(
        MANIFEST,
        ROOT,
        &format!("{BACKUP}\npurge: [00FF, {entry}]\n{keys}\n{unblock}"),
    );
    std::fs::remove_file(sources.path("policies/backup.yaml")).unwrap();
    assert_mentions(
        &review(&sources, &[]).succeeds(),
        &[
            &format!("changes from {ROOT} to Backup ({BACKUP})"),
            "00ff names no key, and permits nothing",
            "version 2 of key photos (deletion 0f0f",
            "keys that match minio-* rotate every 90d, and cannot be deleted",
            &format!("Block 0123abcd of MinIO ({MINIO}) is lifted"),
            "policy backup → root",
            "gains everything",
            "backup (removed)",
        ],
    );
}

#[test]
fn it_finds_the_recorded_requests_that_would_flip() {
    let sources = after_version_one();
    sources.replace(POLICY, "generate/minio-*", "generate/other");
    let traffic = [
        record(MINIO, "/v1/key/generate/minio-1", 200).repeat(3),
        record(MINIO, "/v1/key/bulk/generate/other", 403),
        record(MINIO, "/v1/key/decrypt/minio-1", 200),
        record(MINIO, "/no/such/route", 404),
        (0..1500).map(|n| record(MINIO, &format!("/v1/key/generate/minio-x{n}"), 200)).collect(),
    ];
    sources.write("traffic.json", traffic.concat());
    let compared = findings(review(&sources, &["--audit", "traffic.json"]));
    // With no active bundle, the recorded statuses give the same answer.
    let alone =
        findings(sources.command(&["bundle", "review", "next.tar.gz", "--audit", "traffic.json"]));
    for traffic in [&compared["traffic"], &alone["traffic"]] {
        assert_eq!([&traffic["replayed"], &traffic["skipped"]], [1505, 1]);
        let (allowed, refused) = (&traffic["newly_allowed"], &traffic["newly_refused"]);
        assert_eq!(
            [&allowed["requests"], &refused["requests"], &refused["unlisted"]],
            [1, 1503, 501]
        );
        assert_eq!(allowed["list"][0]["rule_after"], "minio: allow /v1/key/generate/other");
        let busiest = &refused["list"][0];
        assert_eq!([&busiest["label"], &busiest["path"]], ["MinIO", "/v1/key/generate/minio-1"]);
        assert_eq!(busiest["requests"], 3);
    }
}

#[test]
fn a_broken_case_fails_it() {
    let sources = after_version_one();
    let with_case = |must: &str, identity: &str, path: &str| {
        sources.write("cases.yaml", format!("{must}:\n- identity: {identity}\n  path: {path}\n"));
        review(&sources, &["--cases", "cases.yaml"]).run()
    };
    assert_mentions(
        &with_case("must_allow", "MinIO", "/v1/key/generate/minio-1").success(),
        &["1 of 1 case passed"],
    );
    with_case("must_deny", BACKUP, "/v1/key/generate/minio-1").success();
    for (must, identity, path, reason) in [
        (
            "must_allow",
            "MinIO",
            "/v1/key/decrypt/minio-secret",
            "minio: deny /v1/key/*/minio-secret*",
        ),
        ("must_deny", "Backup", "/v1/status", "backup: allow /v1/status"),
        ("must_deny", "Bakcup", "/v1/status", "no identity has this label"),
        ("must_deny", "Backup", "/v1/statsu", "not a route"),
        ("must_deny", "Backup", "/v1/key/delete/*", "not a route with a valid name"),
    ] {
        let outcome = with_case(must, identity, path);
        assert_mentions(&outcome.stdout, &["BROKEN", reason]);
        assert_mentions(&outcome.failure(), &["1 case is broken"]);
    }
    assert_mentions(
        &with_case("must_denny", "Backup", "/v1/status").failure(),
        &["cases.yaml", "must_denny"],
    );

    // The label goes to a harmless identity, and its old owner gains the right.
    sources.write("policies/backup.yaml", format!("allow: ['*']\nidentities: [{BACKUP}]"));
    let decoy = "d".repeat(64);
    sources.write(
        "policies/decoy.yaml",
        format!("identities: [{decoy}]\nlabels: {{{decoy}: Backup}}"),
    );
    with_case("must_deny", "Backup", "/v1/key/delete/k").failure();
}

#[test]
fn a_candidate_that_no_node_would_load_fails_it() {
    for (from, to, reason) in
        [("version: 2", "version: 1", "already taken"), ("prod", "test", "is for fleet test")]
    {
        let sources = after_version_one();
        sources.replace(MANIFEST, from, to).replace(MANIFEST, "SEC-1", "SEC-2");
        assert_mentions(&review(&sources, &[]).fails(), &[reason]);
    }
}

#[test]
fn the_published_bundle_is_verified_before_it_is_compared_with() {
    let fleet = Fleet::create();
    let policies = |rule| json!({"app": {"allow": [rule], "identities": [MINIO]}});
    let active = fleet.release(1, "disabled", policies("/v1/status"));
    let next = fleet.build(&Fleet::manifest(2, "disabled"), policies("/v1/metrics"));
    let review =
        || fleet.command(&["bundle", "review", "--store", &fleet.store]).arg(&next.file).run();
    assert_mentions(&review().success(), &["signatures verified", "gains metrics", "loses status"]);

    let unsigned = fleet.build(&Fleet::manifest(1, "disabled"), policies("/v1/status"));
    std::fs::copy(unsigned.file, fleet.stored(&active)).unwrap();
    assert_mentions(&review().failure(), &["the active bundle", "not signed"]);
}

#[test]
fn foreign_text_stays_text() {
    let sources = after_version_one();
    sources.replace(MANIFEST, "SEC-1", "<script>alert(1)</script>");
    sources.replace(POLICY, "generate/minio-*", "generate/<b>*");
    let path = "/v1/key/generate/minio-<img src=x>\u{1b}[2J\u{202e}";
    sources.write("traffic.json", record(MINIO, path, 200));
    let run =
        |flags: &[&str]| review(&sources, &["--audit", "traffic.json"]).args(flags).succeeds();
    let (text, json, page) =
        (run(&["--html", "page.html"]), run(&["--json"]), sources.read("page.html"));
    for output in [&text, &json, &page] {
        assert!(!output.contains(['\u{1b}', '\u{202e}']), "{output}");
    }
    assert_mentions(&text, &[r"<img src=x>\u{1b}[2J\u{202e}"]);
    assert_mentions(
        &page,
        &["&lt;script&gt;alert(1)", "&lt;img src=x&gt;", "&lt;b&gt;*", "default-src 'none'"],
    );
    assert!(
        !["<script", "<img", "<b>", "http"]
            .iter()
            .any(|markup| page.replace("http-equiv", "").contains(markup))
    );
}
