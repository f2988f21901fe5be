//! Our Vault client against the real server.

use std::sync::Arc;

use kesbox::vault::{self, VaultRefusal, VaultSettings};
use kesbox_harness::{Pki, Vault};
use serde_json::{Value, json};

#[test]
#[ignore = "needs conda-forge"]
fn logs_in_over_mutual_tls_and_tells_absence_from_refusal() {
    let pki = Arc::new(Pki::create());
    let server = Vault::with_tls(pki.clone());
    server.mount("kv", "kv");
    server.post("kv/app/odd%20name%3F", json!({"field": "value"}));
    let policy = r#"path "kv/app/*" { capabilities = ["read", "list"] }"#;
    server.post("sys/policies/acl/app", json!({"policy": policy}));
    server.post("sys/auth/approle", json!({"type": "approle"}));
    server.post("auth/approle/role/app", json!({"token_policies": "app", "role_id": "app"}));
    let secret = &server.post("auth/approle/role/app/secret-id", json!({}))["data"]["secret_id"];

    let own = pki.client();
    let settings = VaultSettings {
        address: server.url().into(),
        ca: Some(pki.ca_file()),
        client_certificate: Some((own.cert_file, own.key_file)),
        ..VaultSettings::default()
    };
    let mut client = vault::Vault::new(&settings).unwrap();
    let wrong = client.login("approle", None, &json!({"role_id": "app", "secret_id": "wrong"}));
    assert!(wrong.unwrap_err().to_string().contains("invalid role or secret ID"));
    client.login("approle", None, &json!({"role_id": "app", "secret_id": secret})).unwrap();

    assert_eq!(client.list("kv/app").unwrap(), ["odd name?"]);
    assert_eq!(client.read("kv/app/odd name?", "").unwrap(), Some(json!({"field": "value"})));
    assert_eq!(client.read::<Value>("kv/app/missing", "").unwrap(), None);
    let refusal = client.read::<Value>("kv/other", "").unwrap_err();
    assert_eq!(refusal.downcast_ref::<VaultRefusal>().unwrap().status, 403);

    let token = Some(server.root_token.clone().into());
    let root = vault::Vault::new(&VaultSettings { token, ..settings.clone() }).unwrap();
    assert!(root.list("unmounted/app").unwrap_err().to_string().contains("no handler"));

    for incomplete in [
        VaultSettings { client_certificate: None, ..settings.clone() },
        VaultSettings { ca: Some(Pki::create().ca_file()), ..settings },
    ] {
        let error = vault::Vault::new(&incomplete).unwrap().list("kv/app").unwrap_err();
        assert!(error.to_string().starts_with("cannot reach Vault"), "{error}");
    }
}
