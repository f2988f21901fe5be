//! `kesbox migrate --from-transit`, from the real Vault.

use std::process::Command;

use kesbox_harness::{Etcd, NssToken, Run, Token, Vault, assert_mentions, eventually, unb64};

use super::*;
use crate::recover::{Custodians, back_up, lose_the_token};

/// A request, and one field of what Vault answered.
struct Sample {
    path: String,
    body: Value,
    field: &'static str,
    expected: Value,
}

fn vault_with(keys: Value) -> Vault {
    let vault = Vault::running();
    vault.mount("old/kms", "transit");
    for (name, settings) in keys.as_object().unwrap() {
        ask(&vault, &format!("keys/{name}"), settings.clone());
    }
    vault
}

fn ask(vault: &Vault, path: &str, body: Value) -> Value {
    vault.post(&format!("old/kms/{path}"), body)["data"].take()
}

fn exportable(vault: &Vault, name: &str) -> bool {
    vault.get(&format!("old/kms/keys/{name}"))["data"]["exportable"] == true
}

fn migrate(vault: &Vault, node: &Node, flags: &[&str]) -> Command {
    let mut command =
        node.command(&["migrate", "--from-transit", "old/kms/", "--to", "config.yml"]);
    command.args(flags).envs(vault.environment(&vault.root_token));
    command
}

#[track_caller]
fn report(vault: &Vault, node: &Node, flags: &[&str], code: i32) -> Value {
    let outcome = migrate(vault, node, flags).arg("--json").run();
    assert_eq!(outcome.code, Some(code), "{outcome:?}");
    serde_json::from_str(&outcome.stdout).unwrap()
}

/// Ciphertexts of several lengths, and an HMAC, under the key's latest version.
fn samples(vault: &Vault, name: &str) -> Vec<Sample> {
    let decrypt = [(0, ""), (1, "aGk="), (32, ""), (5000, "aGk=")].map(|(length, associated)| {
        let expected = json!(b64(vec![7; length]));
        let mut body =
            json!({"plaintext": expected, "context": b64(name), "associated_data": associated});
        body["ciphertext"] =
            ask(vault, &format!("encrypt/{name}"), body.clone())["ciphertext"].take();
        body["plaintext"].take();
        Sample { path: format!("decrypt/{name}"), body, field: "plaintext", expected }
    });
    let latest = vault.get(&format!("old/kms/keys/{name}"))["data"]["latest_version"].take();
    let (path, body) = (format!("hmac/{name}"), json!({"input": "aGk=", "key_version": latest}));
    let expected = ask(vault, &path, body.clone())["hmac"].take();
    decrypt.into_iter().chain([Sample { path, body, field: "hmac", expected }]).collect()
}

#[track_caller]
fn all_hold(node: &Node, samples: &[Sample]) {
    let client = node.root_client();
    for Sample { path, body, field, expected } in samples {
        assert_eq!(data(&client, path, body.clone())[field], *expected, "{path} {body}");
        if *field == "plaintext" {
            let batch = data(&client, path, json!({"batch_input": [body, body]}));
            assert_eq!(batch["batch_results"][1][field], *expected);
        }
    }
}

fn hmac(client: &Client, name: &str) -> Value {
    data(client, &format!("hmac/{name}"), json!({"input": "aGk="}))["hmac"].take()
}

#[test]
#[ignore = "needs conda-forge"]
fn every_kind_and_version_opens_also_after_a_rewrap_and_a_recovery() {
    let kinds = json!({
        "aes": {},
        "chacha": {"type": "chacha20-poly1305"},
        "derived": {"derived": true},
        "derived-chacha": {"type": "chacha20-poly1305", "derived": true},
        "convergent": {"derived": true, "convergent_encryption": true},
    });
    let (vault, mut node, mut all) = (vault_with(kinds.clone()), Node::configured(), Vec::new());
    let (people, names) = (Custodians::of(&node), || kinds.as_object().unwrap().keys());
    for name in names() {
        for round in 0..3 {
            ask(&vault, &format!("keys/{name}/rotate"), json!({}));
            all.extend(samples(&vault, name).into_iter().filter(|_| round > 0));
        }
        ask(&vault, &format!("keys/{name}/config"), json!({"min_decryption_version": 3}));
    }
    let client = node.start().root_client();
    // A rate limit only slows it.
    vault.post("sys/quotas/rate-limit/slow", json!({"path": "old/kms/", "rate": 12}));
    let printed = migrate(&vault, &node, &["--make-exportable", "--end-convergence"]).succeeds();
    vault.post("sys/quotas/rate-limit/slow", json!({"rate": 10_000}));
    assert_mentions(&printed, &["Moved and checked  5", "versions below 3", "made exportable"]);
    assert!(!printed.contains("KES"), "{printed}");

    for name in names() {
        let path = format!("keys/{name}");
        let ours = client.get(&format!("/v1/transit/{path}")).json()["data"].take();
        let theirs = vault.get(&format!("old/kms/{path}"))["data"].take();
        for field in ["/type", "/derived", "/min_decryption_version", "/keys/3", "/keys/4"] {
            assert_eq!(ours.pointer(field), theirs.pointer(field), "{name} {field}");
        }
        assert_eq!(ours["latest_version"], 5);
        let (path, body) = (format!("hmac/{name}"), json!({"input": "aGk="}));
        let expected = ask(&vault, &path, body.clone())["hmac"].take();
        all.push(Sample { path, body, field: "hmac", expected });
    }
    all_hold(&node, &all);
    assert_mentions(&node.stop().local(&["audit", "show", "--json"]).succeeds(), &["(Transit)"]);

    node.set("hsm.next", json!({"key": Token::uri("wrap-2")}));
    node.local(&["hsm", "rewrap", "--prepare"]).succeeds();
    node.local(&["hsm", "rewrap"]).succeeds();
    node.set("hsm.next", Value::Null).set("hsm.key", Token::uri("wrap-2"));
    all_hold(node.start(), &all);
    let (backup, mut new) = (back_up(&node, "backup"), lose_the_token(&mut node));
    people.recover(&backup, &new).succeeds();
    all_hold(new.start(), &all);
    assert_eq!(report(&vault, &new, &["--end-convergence"], 0)["already_there"], 5);
}

#[test]
#[ignore = "needs conda-forge"]
fn the_context_counts_as_it_did_in_vault_but_always_through_kess_api() {
    let (vault, node) =
        (vault_with(json!({"plain": {}, "derived": {"derived": true}})), Node::running());
    let (client, one, other) = (node.root_client(), b64("one"), b64("other"));
    let body = json!({"plaintext": b64([1; 32]), "context": one});
    let old =
        ["plain", "derived"].map(|name| ask(&vault, &format!("encrypt/{name}"), body.clone()));
    migrate(&vault, &node, &["--make-exportable"]).succeeds();

    for ((name, status), old) in [("plain", 200), ("derived", 400)].into_iter().zip(old) {
        let path = |verb: &str| format!("{verb}/{name}");
        data(&client, &format!("keys/{name}/rotate"), json!({}));
        let rewrap = json!({"ciphertext": old["ciphertext"], "context": one});
        for sealed in [
            data(&client, &path("encrypt"), body.clone()),
            data(&client, &path("datakey/wrapped"), json!({"context": one})),
            data(&client, &path("rewrap"), rewrap),
            old,
        ] {
            let open = |context: &str, associated: &str| {
                let body = json!({"ciphertext": sealed["ciphertext"], "context": context, "associated_data": associated});
                put(&client, &path("decrypt"), body).status
            };
            assert_eq!([open(&one, ""), open(&other, ""), open("", "")], [200, status, status]);
            assert_eq!(open(&one, "aGk="), 400);
            let bytes = sealed["ciphertext"].as_str().unwrap().rsplit_once(':').unwrap().1;
            assert_eq!(client.decrypt(name, &unb64(&bytes.into()), b"other").status, 400);
        }
        let of_kes = client.generate(name, b"one");
        let open = |context| client.decrypt(name, &of_kes.ciphertext, context).status;
        assert_eq!([open(b"one"), open(b"")], [200, 400]);
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn it_names_each_key_that_it_cannot_take_and_makes_none_of_those_exportable() {
    let reasons = [
        ("short", json!({"type": "aes128-gcm96"}), "aes128-gcm96"),
        ("signing", json!({"type": "ed25519"}), "ed25519"),
        ("mac", json!({"type": "hmac", "key_size": 32}), "its type is"),
        (
            "convergent",
            json!({"derived": true, "convergent_encryption": true}),
            "--end-convergence",
        ),
        ("a.b", json!({}), "--rename"),
        ("taken", json!({}), "other key material"),
    ];
    let vault =
        vault_with(reasons.iter().map(|(name, settings, _)| (*name, settings.clone())).collect());
    ask(&vault, "keys/good", json!({"auto_rotate_period": "24h"}));
    let mut node = Node::configured();
    node.use_first_release(true).init().use_first_release(false);
    assert_mentions(&migrate(&vault, &node, &["--make-exportable"]).fails(), &["store upgrade"]);
    node.local(&["store", "upgrade"]).succeeds();
    node.start().root_client().create_key("taken");

    let unasked = report(&vault, &node, &[], 1);
    assert_mentions(unasked["not_moved"]["good"].as_str().unwrap(), &["--make-exportable"]);
    assert_eq!(
        report(&vault, &node, &["good", "--make-exportable", "--dry-run"], 0)["readable"],
        1
    );
    assert!(!exportable(&vault, "good"));

    let told = report(&vault, &node, &["--make-exportable"], 1);
    assert_eq!(told["added"], 1);
    assert_mentions(&told["notes"]["good"].to_string(), &["rotate_every", "made exportable"]);
    for (name, _, words) in reasons {
        assert_mentions(told["not_moved"][name].as_str().unwrap(), &[words]);
        assert!(!exportable(&vault, name), "{name}");
    }
    let dotted = samples(&vault, "a.b").remove(1);
    report(&vault, &node, &["a.b", "--rename", "a.b=a-b", "--make-exportable"], 0);
    all_hold(&node, &[Sample { path: "decrypt/a-b".into(), ..dotted }]);

    assert_mentions(&migrate(&vault, &node, &[]).env("VAULT_TOKEN", "wrong").fails(), &["403"]);
    vault.post("sys/seal", json!({}));
    let sealed = migrate(&vault, &node, &[]).env("VAULT_MAX_RETRIES", "0").fails();
    assert_mentions(&sealed, &["sealed"]);
}

#[test]
#[ignore = "needs conda-forge"]
fn a_later_run_adds_what_vault_has_gained_and_undoes_nothing() {
    let (vault, node) = (vault_with(json!({"k": {"exportable": true}})), Node::running());
    let (client, mut all) = (node.root_client(), samples(&vault, "k"));
    let outcome = |field: &str| report(&vault, &node, &[], 0)[field].take();
    let latest = || client.get("/v1/transit/keys/k").json()["data"]["latest_version"].take();
    assert_eq!([outcome("added"), outcome("already_there"), latest()], [1, 1, 2]);

    // Both sides now make a version 2.
    let ours = data(&client, "encrypt/k", json!({"plaintext": "aGk="}));
    let body = json!({"ciphertext": ours["ciphertext"]});
    all.push(Sample {
        path: "decrypt/k".into(),
        body,
        field: "plaintext",
        expected: "aGk=".into(),
    });
    ask(&vault, "keys/k/rotate", json!({}));
    let second = samples(&vault, "k");
    assert_eq!([outcome("added"), outcome("already_there"), latest()], [1, 1, 4]);
    all_hold(&node, &all);
    all_hold(&node, &second);
    let rewrapped = data(&client, "rewrap/k", second[0].body.clone());
    assert_eq!(rewrapped["key_version"], 4);

    // The HMAC outlasts the version that brought it, and a purge outlasts a run.
    node.cli(&["key", "retire", "k", "3"]).succeeds();
    node.cli(&["key", "purge", "k", "3"]).succeeds();
    assert_eq!(hmac(&client, "k"), second[4].expected);
    assert_eq!([outcome("already_there"), latest()], [1, 4]);
    assert_eq!(put(&client, "decrypt/k", second[0].body.clone()).status, 400);

    // Once the HMAC key is replaced, none of Vault's comes back.
    node.cli(&["key", "rotate", "--hmac", "k"]).succeeds();
    let replaced = hmac(&client, "k");
    ask(&vault, "keys/k/rotate", json!({}));
    assert_eq!(outcome("added"), 1);
    assert_eq!(hmac(&client, "k"), replaced);
    refused(put(&client, "hmac/k", json!({"input": "", "key_version": 3})), 400, "key_version");

    node.cli(&["key", "rm", "k"]).succeeds();
    assert_eq!(outcome("deleted_since"), json!(["k"]));
    ask(&vault, "keys/k/rotate", json!({}));
    let left_behind = report(&vault, &node, &[], 1)["not_moved"]["k"].to_string();
    assert_mentions(&left_behind, &["restore it"]);
    assert_eq!(client.get("/v1/transit/keys/k").status, 404);
    node.cli(&["key", "restore", "k"]).succeeds();
    assert_eq!(outcome("added"), 1);
}

#[test]
#[ignore = "needs conda-forge"]
fn no_other_key_is_planted_under_a_name() {
    let keys = json!({"own": {"exportable": true}, "moved": {"exportable": true}});
    let (vault, node) = (vault_with(keys), Node::running());
    let client = node.root_client();
    client.create_key("own");
    let (own, own_hmac) = (client.generate("own", b""), hmac(&client, "own"));
    assert_eq!(report(&vault, &node, &[], 1)["added"], 1);

    // Another key of the same name in Vault, with or without a number in common.
    ask(&vault, "keys/moved/config", json!({"deletion_allowed": true}));
    vault.send(&vault.root_token, Method::DELETE, "old/kms/keys/moved", Value::Null);
    ask(&vault, "keys/moved", json!({"exportable": true}));
    ask(&vault, "keys/moved/rotate", json!({}));
    for oldest in [1, 2] {
        ask(&vault, "keys/moved/config", json!({"min_decryption_version": oldest}));
        let refusals = report(&vault, &node, &[], 1)["not_moved"].take();
        for name in ["own", "moved"] {
            assert_mentions(refusals[name].as_str().unwrap(), &["other key material", "HMACs"]);
        }
    }

    // With both under one name, Vault's key only decrypts, and weakens nothing.
    node.cli(&["key", "rm", "own"]).succeeds();
    report(&vault, &node, &["own"], 0);
    node.cli(&["key", "restore", "own"]).succeeds();
    all_hold(&node, &samples(&vault, "own")[..4]);
    assert_eq!(client.decrypt("own", &own.ciphertext, b"").bytes("plaintext"), own.plaintext);
    assert_eq!(hmac(&client, "own"), own_hmac);
    let sealed = data(&client, "encrypt/own", json!({"plaintext": "", "context": "aGk="}));
    let unbound = json!({"ciphertext": sealed["ciphertext"]});
    refused(put(&client, "decrypt/own", unbound), 400, "authentication failed");
}

#[test]
#[ignore = "needs conda-forge"]
fn a_key_with_the_most_versions_fits_etcd_reaches_a_standby_and_one_with_more_is_named() {
    let (vault, etcd) = (vault_with(json!({"k": {"exportable": true}})), Etcd::cluster(1));
    let (mut node, mut all) = (Node::configured(), Vec::new());
    let standby = NssToken::create();
    Custodians::of(etcd.attach(&mut node).set("hsm.standby", json!([standby.section()])));
    for version in 2..=400 {
        ask(&vault, "keys/k/rotate", json!({}));
        if [2, 400].contains(&version) {
            all.extend(samples(&vault, "k"));
        }
    }
    assert_mentions(&migrate(&vault, &node, &[]).run().stdout, &["more than 399 versions"]);
    ask(&vault, "keys/k/config", json!({"min_decryption_version": 2}));
    assert_eq!(report(&vault, &node, &[], 0)["added"], 1);
    // On a busy machine, the run may not have waited for the standby.
    node.local(&["hsm", "add"]).succeeds();
    std::fs::remove_dir_all(node.token.objects()).unwrap();
    let client = node.start().root_client();
    // Unwrapping so many can outlast one request on a busy machine.
    let probe = || put(&client, "encrypt/k", json!({"plaintext": ""}));
    eventually("the key is loaded", || probe().status == 200);
    all_hold(&node, &all);
}
