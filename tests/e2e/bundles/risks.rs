//! What the review opens with, and what a signer must do about it.

use kesbox_harness::{Bundle, Fleet, Run, assert_mentions};
use serde_json::{Value, json};

use super::sources::{BACKUP, MINIO, ROOT};

const NEW: &str = "dddd4444dddd4444dddd4444dddd4444dddd4444dddd4444dddd4444dddd4444";

/// Version 1, published: the manifest under `manifest`, and the policies beside it.
fn usual() -> Value {
    let mut manifest = Fleet::manifest(1, ROOT);
    manifest["keys"] = json!([{"match": "minio-*", "protect": true}]);
    json!({
        "manifest": manifest,
        "minio": {
            "allow": ["/v1/key/{generate,decrypt}/minio-*", "/v1/key/hmac/*"],
            "deny": ["/v1/key/*/secret"],
            "identities": [MINIO],
            "labels": {MINIO: "MinIO"},
        },
        "ops": {
            "allow": ["/v1/identity/block/*", "/v1/bundle/push", "/v1/key/restore/tmp-*"],
            "identities": [BACKUP],
        },
    })
}

fn published() -> Fleet {
    let (fleet, mut policies) = (Fleet::create(), usual());
    let manifest = policies.as_object_mut().unwrap().remove("manifest").unwrap();
    fleet.publish(&fleet.signed(&manifest, policies)).succeeds();
    let record = |time, path, version: u32| {
        let time = format!("2027-01-01T{time}:00:00.000000Z");
        json!({"time": time, "identity": MINIO, "path": path, "status": 200, "rule": "r", "key_version": version})
    };
    let traffic = [
        record("09", "/v1/key/decrypt/minio-1", 1),
        record("10", "/v1/key/decrypt/minio-1", 2),
        record("11", "/v1/key/generate/minio-2", 1),
    ];
    std::fs::write(fleet.path("traffic"), traffic.map(|line| format!("{line}\n")).concat())
        .unwrap();
    fleet
}

/// Version 2, with each `PARENT.FIELD` set to its value.
fn changed(fleet: &Fleet, edits: Value) -> Bundle {
    let mut all = usual();
    all["manifest"]["version"] = json!(2);
    for (place, value) in edits.as_object().unwrap() {
        let (parent, field) = place.split_once('.').unwrap();
        all[parent][field] = value.clone();
    }
    let manifest = all.as_object_mut().unwrap().remove("manifest").unwrap();
    fleet.build(&manifest, all)
}

fn review(fleet: &Fleet, bundle: &Bundle, flags: &[&str]) -> String {
    let mut command =
        fleet.command(&["bundle", "review", "--store", &fleet.store, "--audit", "traffic"]);
    command.arg(&bundle.file).args(flags).current_dir(fleet.path("")).succeeds()
}

fn takeover(fleet: &Fleet) -> Bundle {
    let allow = ["/v1/key/decrypt/*", "/v1/key/delete/*"];
    changed(
        fleet,
        json!({"minio.allow": allow, "minio.identities": [NEW], "minio.labels": {NEW: "MinIO"}}),
    )
}

#[test]
fn each_danger_is_named_and_everyday_changes_raise_none() {
    let fleet = published();
    let app = |rule: &str| json!({"app.allow": [rule], "app.identities": [NEW]});
    let purge = |version| json!({"manifest.purge": [{"key": "minio-1", "version": version, "deletion": "0f".repeat(16)}]});
    for (edits, kind, text) in [
        (app("/v1/key/decrypt/*"), "all_keys", "key/decrypt on keys of any name to dddd"),
        (app("/v1/key/decrypt/?*"), "all_keys", "Policy app"),
        (app("/v1/key/decrypt/{app-1,[a-z]*}"), "all_keys", "Policy app"),
        (json!({"minio.deny": []}), "all_keys", "gives key/hmac on"),
        (
            json!({"app.identities": [NEW], "app.labels": {NEW: "minio."}}),
            "label_moved",
            "also on dddd",
        ),
        (json!({"ops.labels": {BACKUP: "\u{41c}inl0"}}), "label_moved", "also on bbbb"),
        (
            json!({"minio.labels": {}, "ops.labels": {BACKUP: "MinIO"}}),
            "label_moved",
            "moves from aaaa",
        ),
        (json!({"minio.allow": ["/v1/key/generate/minio-*"]}), "traffic_refused", "2 of 3"),
        (json!({"manifest.root": NEW}), "new_root", NEW),
        (purge(1), "purge", "last used at 2027-01-01T09:"),
        (purge(3), "purge", "version 3 of key minio-1"),
        (
            json!({"manifest.keys": [{"match": "minio-1", "protect": true}]}),
            "protection_dropped",
            "minio-*",
        ),
        (json!({"manifest.version": 2000}), "version_jump", "from 1 to 2000"),
        (app("/v1/key/delete/app-*"), "delete_without_restore", "app-*"),
        (
            json!({"ops.allow": ["/v1/bundle/push"]}),
            "nobody_left",
            "but root is left who may block",
        ),
        (
            json!({"ops.deny": ["/v1/bundle/*"], "manifest.root": "disabled"}),
            "nobody_left",
            "Nobody is left who may push",
        ),
    ] {
        let found: Value =
            serde_json::from_str(&review(&fleet, &changed(&fleet, edits), &["--json"])).unwrap();
        let [risk] = &found["risks"].as_array().unwrap()[..] else {
            panic!("{kind}: {}", found["risks"])
        };
        assert_eq!(risk["kind"], kind);
        assert_mentions(risk["text"].as_str().unwrap(), &[text]);
    }
    for edits in [
        app("/v1/key/{generate,decrypt}/{app,web}-*"),
        app("/v1/key/{list,describe}/*"),
        app("/v1/key/delete/tmp-1*"),
        json!({"minio.labels": {MINIO: "MinIO, production"}, "manifest.version": 900}),
        json!({"manifest.root": "disabled"}),
        json!({"manifest.keys": [{"match": "minio-*", "protect": true, "rotate_every": "90d"}]}),
    ] {
        let text = review(&fleet, &changed(&fleet, edits), &[]);
        assert!(text.starts_with("The review passes."), "{text}");
    }
}

#[test]
fn the_terminal_and_the_page_open_with_the_dangers() {
    let fleet = published();
    let text = review(&fleet, &takeover(&fleet), &["--html", "page.html"]);
    let page = std::fs::read_to_string(fleet.path("page.html")).unwrap();
    for shown in [&text, &page] {
        let opening = shown.split_once("Candidate").unwrap().0;
        assert_mentions(
            opening,
            &["4 things deserve a second look", "All keys", "Label moved", "3 of 3"],
        );
        assert!(!shown.contains("The review passes") && !shown.contains("verdict passed"));
    }
}

#[test]
fn it_says_when_the_nodes_served_another_bundle_than_the_one_compared_with() {
    let fleet = published();
    let traffic = std::fs::read_to_string(fleet.path("traffic")).unwrap();
    let pointer = std::fs::read_to_string(fleet.path("artifacts/fleets/prod")).unwrap();
    for (served, is_stale) in [(pointer.trim(), false), (NEW, true)] {
        let field = format!("{{\"policy_bundle_sha256\":\"{served}\",");
        std::fs::write(fleet.path("traffic"), traffic.replace('{', &field)).unwrap();
        let text = review(&fleet, &changed(&fleet, json!({})), &[]);
        assert_eq!(text.contains("is out of date"), is_stale, "{text}");
    }
}

#[test]
fn a_signer_is_not_shown_an_older_bundle_than_they_signed_without_a_word() {
    let fleet = published();
    let removal = changed(&fleet, json!({"minio.identities": [], "minio.labels": {}}));
    let undoing = changed(&fleet, json!({"manifest.version": 3}));
    let sign = |compared: &[&str]| {
        let mut command = fleet.command(&["bundle", "sign", "--digest", &undoing.digest]);
        command.arg(&undoing.file).args(compared);
        fleet.primary.equip(command).run()
    };
    fleet.sign(&fleet.primary, &removal).succeeds();
    let refusal = sign(&["--store", &fleet.store]);
    assert_mentions(&refusal.stdout, &["The review passes", "You have signed version 2"]);
    assert_mentions(&refusal.failure(), &["--accept-risks"]);
    std::fs::remove_file(fleet.path("artifacts/fleets/prod")).unwrap();
    assert_mentions(&sign(&["--store", &fleet.store]).stdout, &["You have signed version 2"]);

    fleet.sign(&fleet.secondary, &removal).succeeds();
    let honest = sign(&["--active", removal.file.to_str().unwrap()]).stdout;
    assert!(honest.contains("All keys") && !honest.contains("You have signed"), "{honest}");
}

#[test]
fn a_changed_rate_shows_in_the_terminal_and_on_the_page() {
    let fleet = published();
    let with =
        |version, rate| changed(&fleet, json!({"manifest.version": version, "minio.rate": rate}));
    let (old, new) = (
        with(2, json!({"requests": "10/s"})),
        with(3, json!({"requests": "1000/s", "changes": "500/h"})),
    );
    let mut command = kesbox_harness::kesbox();
    command.args(["bundle", "review", "--active"]).args([old.file, new.file]);
    let text = command.arg("--html").arg(fleet.path("page.html")).succeeds();
    let page = std::fs::read_to_string(fleet.path("page.html")).unwrap();
    for (shown, minus) in [(text, '-'), (page, '−')] {
        let removed = format!("{minus} rate of requests 10/s");
        assert_mentions(
            &shown,
            &["+ rate of requests 1000/s", "+ rate of changes 500/h", &removed],
        );
    }
}

#[test]
fn both_signers_see_the_changes_and_must_accept_the_risks() {
    let fleet = published();
    let (risky, plain) =
        (takeover(&fleet), changed(&fleet, json!({"ops.labels": {BACKUP: "Ops"}})));
    let compared = ["--store", &*fleet.store];
    for signer in [&fleet.primary, &fleet.secondary] {
        let sign = |bundle: &Bundle, flags: &[&str], answer: &str| {
            let mut command = signer.equip(fleet.command(&["bundle", "sign"]));
            command.arg(&bundle.file).args(flags).run_with_input(answer.as_bytes())
        };
        let unsigned = std::fs::read(&risky.file).unwrap();
        for flags in [&compared[..], &[], &["--digest", &risky.digest]] {
            let refused = sign(&risky, flags, "y\n");
            assert_mentions(refused.stdout.split_once("Candidate").unwrap().0, &["All keys"]);
            assert_mentions(&refused.failure(), &["nothing was signed", "--accept-risks"]);
        }
        assert_eq!(std::fs::read(&risky.file).unwrap(), unsigned);
        let shown = sign(&risky, &compared, "accept\n").success();
        assert_mentions(&shown, &["Label moved", "+ allow /v1/key/delete/*"]);
        assert!(!shown.contains("/v1/bundle/push"), "an unchanged policy is shown: {shown}");
        sign(&plain, &compared, "y\n").success();
    }
    // Content that both have signed brings no new risk.
    let mut again =
        fleet.primary.equip(fleet.command(&["bundle", "sign", "--digest", &risky.digest]));
    again.arg(&risky.file).succeeds();
}
