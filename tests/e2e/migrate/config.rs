//! `--write-config`: the result must serve, and must grant nobody more than KES did.

use std::fs;

use kesbox::config::Config;
use kesbox_harness::{Node, Pki, Run, kesbox};
use kesbox_policy::{Identity, Request};
use serde_json::{Value, json};

use super::Kes;

const APP: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
const OTHER: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";

struct Written {
    kes: Kes,
    notes: String,
    yaml: Value,
}

fn kes(settings: Value) -> Kes {
    let mut all =
        json!({"admin": {"identity": "disabled"}, "tls": {"key": "k.pem", "cert": "c.pem"}});
    for (name, value) in settings.as_object().unwrap() {
        match (name.as_str(), value.as_object()) {
            ("tls", Some(tls)) => all["tls"].as_object_mut().unwrap().extend(tls.clone()),
            _ => all[name] = value.clone(),
        }
    }
    Kes::with_config(&serde_saphyr::to_string(&all).unwrap())
}

fn write(kes: Kes, flags: &[&str]) -> Written {
    let mut command = kes.command(&["--write-config", "out"]);
    let notes = command.args(flags).env("APP", APP).env("PASSWORD", "hunter2").succeeds();
    let text = fs::read_to_string(kes.path("out/config.yml")).unwrap();
    Written { kes, notes, yaml: serde_saphyr::from_str(&text).unwrap() }
}

impl Written {
    fn allows(&self, identity: &str, path: &str) -> bool {
        let rules = Config::load(&self.kes.path("out/config.yml")).unwrap().inline_rules().unwrap();
        rules.check(&identity.parse::<Identity>().unwrap(), &Request::parse(path).unwrap()).is_ok()
    }

    #[track_caller]
    fn assert_notes(&self, parts: &[&str]) {
        parts.iter().for_each(|part| assert!(self.notes.contains(part), "{part}: {}", self.notes));
    }
}

#[test]
fn the_written_configuration_serves_and_its_sources_build() {
    let mut node = Node::configured();
    let (server, foreign) = (node.pki.server(), Pki::create());
    let app = foreign.client();
    let written = write(
        kes(json!({
            "address": node.address(),
            "tls": {"key": server.key_file, "cert": server.cert_file},
            "policy": {"app": {"allow": ["/v1/key/create/app-*"], "identities": [app.identity]}},
            "api": {"/v1/ready": {"skip_auth": "on", "timeout": "5s"}},
            "cache": {"expiry": {"any": "5m0s", "unused": "20s", "offline": "0s"}},
            "log": {"error": "on", "audit": "off"},
            "keystore": {"fs": {"path": "keys"}},
        })),
        &[],
    );
    for (name, value) in written.yaml.as_object().unwrap().iter().filter(|(name, _)| *name != "hsm")
    {
        node.set(name, value.clone());
    }
    // KES's default is not to check the issuer, and this client's is unknown to the node.
    let client = node.init().start().client(&app);
    client.create_key("app-1");
    assert_eq!(client.post("/v1/key/create/other", json!({})).status, 403);

    let mut build = kesbox();
    build.args(["bundle", "build", "out/policy-sources", "--out", "bundle.tar.gz"]);
    assert_eq!(build.current_dir(written.kes.path("")).succeeds().trim().len(), 64);
    assert!(written.kes.command(&["--write-config", "out"]).fails().contains("exists"));
}

#[test]
fn tls_auth_keeps_its_meaning() {
    for (tls, flags, auth, ca) in [
        (json!({}), &[][..], "off", None),
        (json!({"auth": "", "ca": "ca.pem"}), &[], "off", None),
        (json!({"auth": "ON", "ca": "ca.pem"}), &[], "on", Some("/ca.pem")),
        (json!({"auth": "on"}), &[], "on", Some("/ca-certificates.crt")),
        (json!({"ca": "ca.pem"}), &["--old-kes"], "on", Some("/ca.pem")),
        (json!({}), &["--old-kes", "--auth", "off"], "off", None),
    ] {
        let written = write(kes(json!({"tls": tls})), flags);
        let tls = &written.yaml["tls"];
        assert_eq!(tls["auth"], auth);
        assert_eq!(tls["ca"].as_str().map(|path| &path[path.rfind('/').unwrap()..]), ca);
        assert_eq!(tls["key"], json!(written.kes.path("k.pem")));
    }
}

#[test]
fn what_granted_nothing_in_kes_grants_nothing_here_and_is_named() {
    let inert =
        ["/v1/key/*/app-*", "/v1/key/delete/app-?", "/v1/key/rotate/*", " /v1/status", "v1/api"];
    let policy = json!({"app": {
        "allow": ([&inert[..], &["/v1/key/generate/app-*", "/v1/key/bulk/decrypt/*", ""]].concat()),
        "deny": ["/v1/key/*/app-internal*"],
        "identities": ["${APP}", OTHER.to_uppercase(), ""],
    }});
    let written = write(kes(json!({"policy": policy})), &[]);

    assert!(written.allows(APP, "/v1/key/generate/app-1"));
    assert!(!written.allows(OTHER, "/v1/key/generate/app-1"));
    for path in [
        "/v1/key/delete/app-1",
        "/v1/key/rotate/app-1",
        "/v1/status",
        "/v1/key/generate/app-internal",
    ] {
        assert!(!written.allows(APP, path), "{path}");
    }
    inert.iter().for_each(|rule| written.assert_notes(&[&format!("allow {rule:?} is left out")]));
    written.assert_notes(&["\"/v1/key/*/app-internal*\" is now enforced", "BBBB\" is left out"]);
    assert!(!written.notes.contains("/v1/key/generate/app-*"));
}

#[test]
fn the_globs_of_old_releases_keep_their_reach() {
    let policy =
        json!({"app": {"paths": ["/v1/*", "/v1/key/*", "/v1/key/*/app-*"], "identities": [APP]}});
    let written =
        write(kes(json!({"admin": null, "root": OTHER, "policy": policy})), &["--old-kes"]);

    for (path, allowed) in [
        ("/v1/status", true),
        ("/v1/key/delete/app-1", true),
        ("/v1/key/delete/other", false),
        ("/v1/log/audit", false),
    ] {
        assert_eq!(written.allows(APP, path), allowed, "{path}");
    }
    assert_eq!(written.yaml["admin"]["identity"], OTHER);
    written.assert_notes(&["\"/v1/*\" becomes [\"/v1/ready\"", "\"/v1/key/*\" becomes []"]);
}

#[test]
fn a_deny_that_refuses_nothing_in_kes_and_is_an_error_here_is_dropped_by_name() {
    let idle = ["/v1/key/delte/*", "/v1/key/{delete,improt}/*", "/v1/policy/write/*", "/version"];
    let deny = [&idle[..], &["/v1/key/import/*"]].concat();
    let policy = json!({"app": {"allow": ["/v1/key/*"], "deny": deny, "identities": [APP]}});
    let written = write(kes(json!({"policy": policy})), &[]);
    idle.iter().for_each(|rule| written.assert_notes(&[&format!("deny {rule:?} is left out")]));
    assert_eq!(written.yaml["policy"]["app"]["deny"], json!(["/v1/key/import/*"]));
}

#[test]
fn a_deny_that_cannot_be_carried_over_stops_the_translation() {
    for (policy, refusal) in [
        (json!({"denny": ["/v1/key/delete/*"]}), "line"),
        (json!({"deny": ["v1/key/delete/*"]}), "mend or remove it"),
        (json!({"deny": ["/v1/key/list/"]}), "mend or remove it"),
    ] {
        let kes = kes(json!({"policy": {"app": policy}}));
        assert!(kes.command(&["--write-config", "out"]).fails().contains(refusal));
        assert!(!kes.path("out").exists());
    }
}

#[test]
fn an_application_that_runs_as_root_is_offered_a_policy() {
    let settings = json!({"admin": {"identity": "${APP}"}});
    let kept = write(kes(settings.clone()), &[]);
    kept.assert_notes(&["--root-as-policy"]);
    assert!(kept.allows(APP, "/v1/key/delete/k"));

    let limited = write(kes(settings), &["--root-as-policy", "minio"]);
    assert!(limited.allows(APP, "/v1/key/generate/k") && !limited.allows(APP, "/v1/key/delete/k"));
    assert_eq!(limited.yaml["admin"]["identity"], "disabled");

    let capitals = write(kes(json!({"admin": {"identity": APP.to_uppercase()}})), &[]);
    assert_eq!(capitals.yaml["admin"]["identity"], "disabled");
}

#[test]
fn settings_that_are_left_out_are_named_and_no_secret_is_copied() {
    let settings = json!({
        "tls": {"password": "${PASSWORD}", "proxy": {"identities": [OTHER]}, "ath": "on"},
        "api": {"/v1/key/generate/": {"skip_auth": true}, "/v1/typo": {"skip_auth": true}},
        "keys": [{"name": "declared"}],
        "polcy": {},
        "keystore": {"vault": {"approle": {"secret": "hunter2"}}},
    });
    let written = write(kes(settings), &[]);
    written.assert_notes(&[
        "tls.proxy",
        "tls.ath",
        "/v1/key/generate/: skip_auth",
        "/v1/typo",
        "keys is",
        "polcy",
    ]);
    assert!(written.yaml["api"].is_null() && written.yaml["keys"].is_null());
    assert_eq!(written.yaml["tls"]["password"], "${PASSWORD}");
    assert!(!format!("{}{}", written.yaml, written.notes).contains("hunter2"));
}
