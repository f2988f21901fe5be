//! `bundle build`, `bundle verify` and `policy explain`.

use std::fs;

use kesbox_harness::{Fleet, Run, assert_mentions};
use serde_json::{Value, json};

use super::sources::*;

fn refusal(sources: &Sources) -> String {
    sources.command(&["bundle", "build", "."]).fails()
}

#[test]
fn sources_as_people_save_them_build_the_same_bytes() {
    let clean = Sources::create().build("clean.tar.gz");

    let untidy = Sources::create();
    for name in [MANIFEST, POLICY] {
        let text = untidy.read(name).replace(MINIO, &MINIO.to_uppercase());
        let text = text.replace(ROOT, &ROOT.to_uppercase()).replace('\n', "  \r\n");
        untidy.write(name, format!("\u{feff}# Reviewed in May\r\n{text}\r\n\r\n"));
    }
    untidy.replace(POLICY, "- /v1/key/*/minio-secret*", "- \" /v1/key/*/minio-secret* \"");
    untidy.replace(POLICY, "allow:", "allow:\r\n- /v1/key/decrypt/minio-*");
    untidy.replace(MANIFEST, "2027-01-02", "2027-01-02T02:00:00+02:00");
    let manifest = untidy.read(MANIFEST);
    let version = manifest.lines().find_map(|line| line.strip_prefix("version: ")).unwrap().trim();
    untidy.replace(MANIFEST, &format!("version: {version}"), &format!("version: \"{version}\""));
    fs::remove_file(untidy.path("policies/backup.yaml")).unwrap();
    let backup = json!({"labels": {BACKUP: "Backup"}, "identities": [BACKUP], "deny": null, "allow": ["/v1/status"]});
    untidy.write("policies/backup.JSON", format!("{backup:#}").replace("  ", "\t"));
    for leftover in [
        "minio.yaml~",
        ".minio.yaml.swp",
        "#minio.yaml#",
        "minio.yaml.orig",
        ".DS_Store",
        "README.md",
    ] {
        untidy.write(&format!("policies/{leftover}"), "allow: ['*']");
    }
    let mut elsewhere = untidy.command(&["bundle", "build", ".", "--out", "untidy.tar.gz"]);
    let outcome = elsewhere.env("TZ", "Asia/Tokyo").env("LC_ALL", "tr_TR.UTF-8").run();
    assert_eq!(outcome.stderr, "");
    assert_eq!(outcome.success().trim().len(), 64);
    assert_eq!(fs::read(untidy.path("untidy.tar.gz")).unwrap(), clean);
}

#[test]
fn check_fails_once_the_sources_have_moved_on() {
    let sources = Sources::create();
    let build = |flag| {
        sources.command(&["bundle", "build", ".", "--source-commit", "1a2b3c", flag, "b.tar.gz"])
    };
    assert_eq!(build("--out").succeeds(), build("--check").succeeds());
    let without_commit = sources.command(&["bundle", "build", ".", "--check", "b.tar.gz"]).fails();
    assert_mentions(&without_commit, &["differ in manifest.json"]);
    sources.replace(POLICY, "generate/minio-*", "generate/*");
    assert_mentions(
        &build("--check").fails(),
        &["no longer matches", "differ in policies/minio.json"],
    );
}

#[test]
fn a_mistake_is_refused_with_its_file_line_and_cause() {
    let (second_identity, root) =
        (format!("- {MINIO}\n- {BACKUP}"), format!("- {MINIO}\n- {ROOT}"));
    let identity = &*format!("- {MINIO}");
    for (file, from, to, line, cause) in [
        (POLICY, "deny:", "denny:", "line 4", "unknown field `denny`"),
        (POLICY, "identities:", "deny: []\nidentities:", "line 6", "duplicate"),
        (POLICY, "minio-secret*", "minio-[secret", "line 5", "malformed glob"),
        (POLICY, "/minio-secret*", "/ minio-secret*", "line 5", "contains ' '"),
        (POLICY, "- /v1/key/*/", "- v1/key/*/", "line 5", "must begin with"),
        (POLICY, "/v1/key/*/", "/v1/key/delte/", "line 5", "forbids nothing"),
        (POLICY, "/v1/key/*/", "/v1/key/{delete,improt}/", "line 5", "\"/v1/key/improt/minio"),
        (POLICY, identity, &second_identity, "line 8", "is also in policy \"backup\""),
        (POLICY, identity, &root, "line 8", "is the root identity"),
        (MANIFEST, "2027-01-02", "2027-01-02 09:00", "line 3", "is not a date"),
        (MANIFEST, "fleet: prod", "fleet: prod/eu", "line 1", "fleet \"prod/eu\" must be"),
        (MANIFEST, "version: ", "version: v", "line 2", "is not a whole number"),
        (MANIFEST, "ticket:", "tickt:", "line 5", "unknown field `tickt`"),
    ] {
        assert_mentions(&refusal(Sources::create().replace(file, from, to)), &[file, line, cause]);
    }
}

#[test]
fn no_policy_file_is_passed_over_in_silence() {
    for (name, cause) in [
        ("ops.yaml.txt", "is not a policy file"),
        ("minio.json", "define the same policy"),
        ("minio copy.yaml", "a name takes"),
    ] {
        assert_mentions(
            &refusal(Sources::create().write(&format!("policies/{name}"), "{}")),
            &[name, cause],
        );
    }
    assert_mentions(&refusal(Sources::create().write(POLICY, "\n")), &[POLICY, "is empty"]);
    let two_documents = Sources::create();
    two_documents.replace(POLICY, "deny:", "---\ndeny:");
    assert_mentions(&refusal(&two_documents), &[POLICY]);
}

#[test]
fn rules_that_match_no_route_are_pointed_out() {
    let sources = Sources::create();
    sources.replace(POLICY, "allow:", "allow:\n- /v1/key/delete").replace(
        MANIFEST,
        ROOT,
        &ROOT[1..],
    );
    let outcome = sources.command(&["bundle", "build", "."]).run();
    let rule = "minio.yaml, line 2: allow rule \"/v1/key/delete\" matches no route";
    assert_mentions(&outcome.stderr, &[rule, "manifest.yaml, line 6: root", "nobody is root"]);
    outcome.success();
}

#[test]
fn verify_exits_with_zero_only_for_two_signatures() {
    let fleet = Fleet::create();
    let bundle = fleet.build(&Fleet::manifest(7, "disabled"), json!({}));
    let verify =
        |flags: &[&str]| fleet.command(&["bundle", "verify"]).arg(&bundle.file).args(flags).run();
    assert_mentions(&verify(&[]).failure(), &["is not signed"]);
    fleet.sign(&fleet.primary, &bundle).succeeds();
    assert_mentions(&verify(&[]).failure(), &["no secondary signature"]);
    fleet.sign(&fleet.secondary, &bundle).succeeds();
    assert_mentions(
        &verify(&[]).success(),
        &[&bundle.digest, "version 7 of fleet prod", "v1 (ann)", "v1 (bob)"],
    );
    assert_mentions(&verify(&["--fleet", "staging"]).failure(), &["is for fleet \"prod\""]);
    assert_mentions(&verify(&["--kind", "update"]).failure(), &["is of kind \"policy\""]);

    let signed = fs::read(&bundle.file).unwrap();
    let sources = bundle.file.with_file_name("sources");
    kesbox_harness::kesbox()
        .args(["bundle", "build", "--out"])
        .args([&bundle.file, &sources])
        .succeeds();
    assert_eq!(fs::read(&bundle.file).unwrap(), signed, "building again dropped the signatures");
}

#[test]
fn explain_names_the_deciding_rule() {
    let sources = Sources::create();
    sources.build("b.tar.gz");
    let explain = |bundle, who: &str, path| {
        sources.command(&["policy", "explain", who, path, "--bundle", bundle])
    };
    for (who, path, allowed, rule) in [
        ("MinIO", "/v1/key/generate/minio-1", true, "minio: allow /v1/key/generate/minio-*"),
        (
            MINIO,
            "/v1/key/bulk/decrypt/minio%2Dsecret",
            false,
            "minio: deny /v1/key/*/minio-secret*",
        ),
        (BACKUP, "/v1/key/list", false, "backup: no rule allows it"),
        (ROOT, "/v1/key/purge/k", true, "root"),
        (&"D".repeat(64), "/v1/status", false, "no policy"),
    ] {
        for bundle in [".", "b.tar.gz"] {
            let json: Value =
                serde_json::from_str(&explain(bundle, who, path).arg("--json").succeeds()).unwrap();
            assert_eq!((&json["allowed"], &json["rule"]), (&json!(allowed), &json!(rule)));
        }
    }
    assert_mentions(
        &explain(".", MINIO, "/v1/key/rotate/minio-1").succeeds(),
        &["refused", "only an allow rule that begins"],
    );
    assert_mentions(&explain(".", "Minio", "/v1/status").fails(), &["neither an identity"]);
    assert_mentions(&explain(".", MINIO, "/v1/key/generat/k").fails(), &["is not a route"]);
}
