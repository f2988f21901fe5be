//! Moving keys out of the real Vault, logged in with a role that can only read.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use kesbox_harness::{Method, Node, Pki, Run, Vault, WebServer, b64, vectors};
use p256::ecdsa::signature::Signer;
use p256::ecdsa::{Signature, SigningKey};
use p256::pkcs8::EncodePublicKey;
use serde_json::{Value, json};

use super::{Kes, assert_serves_the_vectors, files_in, report, vector_entry};

const READ_ONLY: &str = r#"
    path "kv/*" { capabilities = ["read", "list"] }
    path "other/*" { capabilities = ["read", "list"] }
    path "transit/decrypt/kes" { capabilities = ["update"] }
"#;

/// The `approle` section for a new role.
fn approle(vault: &Vault, token_uses: u32) -> Value {
    vault.post("sys/policies/acl/kes", json!({"policy": READ_ONLY}));
    vault.post("sys/auth/approle", json!({"type": "approle"}));
    vault.post(
        "auth/approle/role/kes",
        json!({"token_policies": "kes", "token_num_uses": token_uses}),
    );
    json!({
        "id": vault.get("auth/approle/role/kes/role-id")["data"]["role_id"],
        "secret": vault.post("auth/approle/role/kes/secret-id", json!({}))["data"]["secret_id"],
    })
}

/// Fills a K/V v1 engine as KES does.
fn with_the_vectors(vault: Vault) -> Vault {
    vault.mount("kv", "kv");
    for (name, entry) in files_in(&vectors::keystore()) {
        vault.post(&format!("kv/{name}"), json!({&name: entry}));
    }
    vault
}

fn kes(vault: &Vault, mut settings: Value) -> Kes {
    settings["endpoint"] = vault.url().into();
    Kes::with_config(&json!({"keystore": {"vault": settings}}).to_string())
}

fn assert_moves_the_vectors(kes: &Kes) {
    let node = Node::running();
    assert_eq!(report(&mut kes.migrate_to(&node), 0)["added"], 12);
    assert_serves_the_vectors(&node.root_client());
}

#[test]
#[ignore = "needs conda-forge"]
fn from_kv_v1_over_mutual_tls() {
    let pki = std::sync::Arc::new(Pki::create());
    let (vault, client) = (with_the_vectors(Vault::with_tls(pki.clone())), pki.client());
    let tls = json!({"ca": pki.ca_file(), "cert": client.cert_file, "key": client.key_file});
    assert_moves_the_vectors(&kes(&vault, json!({"approle": approle(&vault, 0), "tls": tls})));
}

#[test]
#[ignore = "needs conda-forge"]
fn from_kv_v2_with_transit_wrapped_and_plain_entries() {
    let vault = Vault::running();
    vault.mount("other", "kv-v2");
    vault.mount("transit", "transit");
    vault.post("transit/keys/kes", json!({}));
    kesbox_harness::eventually("K/V v2 is ready", || {
        vault.send(&vault.root_token, Method::GET, "other/config", Value::Null).0 == 200
    });
    for (name, mut entry) in files_in(&vectors::keystore()) {
        if name != "legacy-aes" {
            let reply = vault.post("transit/encrypt/kes", json!({"plaintext": b64(&entry)}));
            entry = reply["data"]["ciphertext"].as_str().unwrap().into();
            vault.post("transit/keys/kes/rotate", json!({}));
        }
        vault.post(&format!("other/data/team/kes/{name}"), json!({"data": {&name: entry}}));
    }
    // KES reads version 1, whatever has been written over it.
    let overwritten = json!({"data": {"created": vector_entry("declared")}});
    vault.post("other/data/team/kes/created", overwritten);

    let mut settings = json!({"engine": "other", "version": "v2", "prefix": "team/kes", "approle": approle(&vault, 0)});
    let result = report(&mut kes(&vault, settings.clone()).command(&["--dry-run", "--json"]), 1);
    assert_eq!(result["readable"], 1);
    assert!(result["not_moved"]["created"].as_str().unwrap().contains("transit.key"));

    settings["transit"] = json!({"key": "kes"});
    let kes = kes(&vault, settings);
    assert_moves_the_vectors(&kes);

    vault.send(&vault.root_token, Method::DELETE, "other/data/team/kes/declared", Value::Null);
    let result = report(&mut kes.command(&["--dry-run", "--json"]), 1);
    assert!(result["not_moved"]["declared"].as_str().unwrap().contains("deleted"), "{result}");
}

#[test]
#[ignore = "needs conda-forge"]
fn faults_in_vault_are_named() {
    let vault = Vault::running();
    vault.mount("kv", "kv");
    vault.post("kv/good", json!({"good": vector_entry("created")}));
    vault.post("kv/foreign", json!({"password": "hunter2"}));
    vault.post("kv/nested/key", json!({"key": vector_entry("created")}));
    let dry_run = |settings: Value| {
        let kes = kes(&vault, settings);
        kes.command(&["--dry-run"]).env("VAULT_TOKEN", &vault.root_token).run()
    };

    let printed = dry_run(json!({})).stdout;
    assert!(printed.contains("\"foreign\" is not moved: the secret has no field"), "{printed}");
    assert!(
        printed.contains("\"nested/\" is not moved: it is a folder")
            && !printed.contains("hunter2")
    );
    assert!(dry_run(json!({"prefix": "typo"})).failure().contains("holds no keys"));
    assert!(dry_run(json!({"version": "v2"})).failure().contains("holds no keys"));
    assert!(dry_run(json!({"engine": "typo"})).failure().contains("cannot list"));
    assert!(kes(&vault, json!({})).command(&["--dry-run"]).fails().contains("VAULT_TOKEN"));

    let mut login = approle(&vault, 0);
    login["secret"] = "wrong-secret".into();
    let refusal = dry_run(json!({"approle": login})).failure();
    assert!(refusal.contains("cannot log in") && !refusal.contains("wrong-secret"));
}

#[test]
#[ignore = "needs conda-forge"]
fn the_variables_fill_in_what_the_file_leaves_out() {
    let vault = with_the_vectors(Vault::with_tls(Pki::create().into()));
    let (kes, other) = (kes(&vault, json!({})), Pki::create());
    let ca = vault.environment("").into_iter().find(|(name, _)| *name == "VAULT_CACERT").unwrap().1;
    let (text, wrong) =
        (std::fs::read_to_string(&ca).unwrap(), other.ca_file().display().to_string());
    for (variables, refusal) in [
        (vec![], None),
        (vec![("VAULT_CACERT", ""), ("VAULT_CAPATH", &ca)], None),
        (vec![("VAULT_CACERT", ""), ("VAULT_CACERT_BYTES", &text)], None),
        (vec![("VAULT_CACERT", &wrong)], Some("no trusted CA has signed it")),
        (vec![("VAULT_CACERT", &wrong), ("VAULT_SKIP_VERIFY", "true")], None),
        (vec![("VAULT_SKIP_VERIFY", "maybe")], Some("VAULT_SKIP_VERIFY is not true or false")),
        (vec![("VAULT_TLS_SERVER_NAME", "localhost")], None),
        (vec![("VAULT_TLS_SERVER_NAME", "other.test")], Some("covers other.test")),
    ] {
        let mut command = kes.command(&["--dry-run", "--json"]);
        command.envs(vault.environment(&vault.root_token)).envs(variables);
        match refusal {
            None => assert_eq!(report(&mut command, 0)["readable"], 12),
            Some(refusal) => assert!(command.fails().contains(refusal), "{refusal}"),
        }
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn a_rate_limit_only_slows_the_move_and_a_missing_right_is_named() {
    let vault = with_the_vectors(Vault::running());
    let kes = kes(&vault, json!({"approle": approle(&vault, 0)}));
    vault.post("sys/quotas/rate-limit/kv", json!({"path": "kv/", "rate": 6}));
    assert_eq!(report(&mut kes.command(&["--dry-run", "--json"]), 0)["readable"], 12);

    vault.post("sys/policies/acl/kes", json!({"policy": READ_ONLY.replace(r#", "list""#, "")}));
    let error = kes.command(&["--dry-run"]).fails();
    assert!(error.contains(r#"path "kv/*" { capabilities = ["list"] }"#), "{error}");
}

/// As OpenBao answers under a policy with `pagination_limit`.
#[test]
fn a_listing_that_is_cut_short_is_read_to_its_end() {
    let (folder, pki) = (tempfile::TempDir::new().unwrap(), Pki::self_serving());
    std::fs::create_dir_all(folder.path().join("v1/kv")).unwrap();
    let answer = |path: String, data: Value| {
        let reply = json!({"data": data}).to_string();
        std::fs::write(folder.path().join("v1").join(path), reply).unwrap();
    };
    let pages =
        [("", &["a", "b"][..]), ("&after=b", &["c", "d"]), ("&after=d", &["e"]), ("&after=e", &[])];
    for (after, names) in pages {
        answer(format!("kv?list=true{after}"), json!({"keys": names}));
        names
            .iter()
            .for_each(|&name| answer(format!("kv/{name}"), json!({name: vector_entry("created")})));
    }
    let server = WebServer::serving(folder.path(), &pki);
    let settings = json!({"endpoint": server.url(), "tls": {"ca": pki.ca_file()}});
    let kes = Kes::with_config(&json!({"keystore": {"vault": settings}}).to_string());
    let dry_run = || {
        let mut command = kes.command(&["--dry-run", "--json"]);
        command.env("VAULT_TOKEN", "token");
        command
    };
    assert_eq!(report(&mut dry_run(), 0)["readable"], 5);

    std::fs::write(folder.path().join("v1/kv?list=true&after=d"), r#"{"data": {"ke"#).unwrap();
    assert!(dry_run().fails().contains("cannot list"));
}

#[test]
#[ignore = "needs conda-forge"]
fn a_token_that_runs_out_is_replaced() {
    let vault = with_the_vectors(Vault::running());
    // The listing takes one use, which leaves too few for the twelve keys.
    let kes = kes(&vault, json!({"approle": approle(&vault, 12)}));
    assert_eq!(report(&mut kes.command(&["--dry-run", "--json"]), 0)["readable"], 12);
}

/// Vault's JWT method takes the same login as its Kubernetes one, and needs no cluster.
#[test]
#[ignore = "needs conda-forge"]
fn a_kubernetes_login_reads_its_token_from_a_file() {
    let (vault, issuer) =
        (with_the_vectors(Vault::running()), SigningKey::from_slice(&[7; 32]).unwrap());
    let public_key = issuer.verifying_key().to_public_key_pem(Default::default()).unwrap();
    vault.post("sys/policies/acl/kes", json!({"policy": READ_ONLY}));
    vault.post("sys/auth/kubernetes", json!({"type": "jwt"}));
    vault.post("auth/kubernetes/config", json!({"jwt_validation_pubkeys": public_key}));
    let role = json!({"role_type": "jwt", "user_claim": "sub", "bound_subject": "kes", "token_policies": "kes"});
    vault.post("auth/kubernetes/role/kes", role);

    let claims = json!({"sub": "kes", "iat": 1, "exp": jiff::Timestamp::now().as_second() + 3600});
    let parts = [json!({"alg": "ES256"}), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let signature: Signature = issuer.sign(parts.join(".").as_bytes());
    let token =
        format!("{}.{}\n", parts.join("."), BASE64_URL_SAFE_NO_PAD.encode(signature.to_bytes()));

    let kes = kes(&vault, json!({"kubernetes": {"role": "kes", "jwt": "./token"}}));
    std::fs::write(kes.path("token"), token).unwrap();
    assert_eq!(report(&mut kes.command(&["--dry-run", "--json"]), 0)["readable"], 12);
}
