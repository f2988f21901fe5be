//! The OpenAPI document, held against the server that serves it.

use std::collections::BTreeSet;
use std::fs;

use kesbox_harness::{Fleet, Method, Node, b64};
use serde_json::{Value, json};

/// Stricter than the schema itself: a field that it does not list is a failure too.
fn assert_conforms(value: &Value, schema: &Value, place: &str) {
    match (schema["type"].as_str().unwrap(), value) {
        ("array", Value::Array(items)) => {
            items.iter().for_each(|item| assert_conforms(item, &schema["items"], place));
        }
        ("object", Value::Object(fields)) => {
            let Some(properties) = schema["properties"].as_object() else { return };
            for name in schema["required"].as_array().unwrap() {
                assert!(fields.contains_key(name.as_str().unwrap()), "{place} lacks {name}");
            }
            for (name, field) in fields {
                let schema = properties.get(name).unwrap_or_else(|| panic!("{place} has {name}"));
                assert_conforms(field, schema, place);
            }
        }
        ("string", Value::String(_)) | ("boolean", Value::Bool(_)) => {}
        ("integer", Value::Number(number)) if number.is_u64() => {}
        (expected, _) => panic!("{place}: {value} is not of type {expected}"),
    }
}

#[test]
fn every_route_is_described_and_answers_as_described() {
    let (mut node, fleet) = (Node::configured(), Fleet::create());
    let (app, own) = (node.pki.client().identity, node.root.identity.clone());
    let policies =
        json!({"app": {"allow": ["/v1/status"], "deny": ["/v1/api"], "identities": [app]}});
    fleet.release(1, &own, policies.clone());
    let root = fleet.attach(&mut node).init().start().root_client();
    for name in ["k", "doomed", "restored", "purged", "retired"] {
        root.create_key(name);
    }
    root.delete("/v1/key/delete/restored").ok();
    root.delete("/v1/key/delete/purged").ok();
    root.send(Method::POST, "/v1/key/rotate/retired", "").ok();
    let purged = &root.get("/v1/key/versions/purged").json()["versions"][0];
    let version = &purged["id"];
    let mut manifest = Fleet::manifest(2, &own);
    manifest["purge"] = json!([{"key": "purged", "version": 1, "deletion": purged["deletion"]}]);
    let bundle = fs::read(fleet.signed(&manifest, policies).file).unwrap();
    let sealed = json!({"ciphertext": b64(root.generate("k", b"").ciphertext)});

    let document = root.get("/v1/node/openapi").json();
    let mut described = BTreeSet::new();
    // In order of path, so the bundle that names the purge comes before it.
    for (path, item) in document["paths"].as_object().unwrap() {
        let (method, operation) = item.as_object().unwrap().iter().next().unwrap();
        let (method, route) = (method.to_uppercase(), path.split('{').next().unwrap());
        let (argument, body) = match operation["operationId"].as_str().unwrap() {
            "KeyCreate" => ("created", None),
            "KeyImport" => ("imported", Some(json!({"key": b64([7; 32]), "cipher": "AES256"}))),
            "KeyDelete" => ("doomed", None),
            "KeyRetire" => ("retired", Some(json!({"versions": ["1"]}))),
            "KeyRestore" => ("restored", Some(json!({}))),
            "KeyPurge" => ("purged", Some(json!({"versions": [version]}))),
            "KeyDecrypt" | "KeyRewrap" => ("k", Some(sealed.clone())),
            "KeyBulkDecrypt" => ("k", Some(json!([sealed]))),
            "KeyBulkGenerate" => ("k", Some(json!([{}]))),
            "KeyGenerate" | "KeyEncrypt" | "KeyHmac" => ("k", Some(json!({}))),
            "KeyDescribe" | "KeyRotate" | "KeyRotateHmac" | "KeyVersions" => ("k", None),
            "PolicyDescribe" | "PolicyRead" => ("app", None),
            "IdentityBlock" | "IdentityDescribe" => (&*app, None),
            _ => ("", None),
        };
        let request =
            root.request(method.parse::<Method>().unwrap(), &format!("{route}{argument}"));
        let request = match body {
            Some(body) => {
                let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
                assert_conforms(&body, schema, path);
                request.json(&body)
            }
            None if route == "/v1/bundle/push" => request.body(bundle.clone()),
            None => request,
        };
        let reply = request.send().unwrap();
        assert_eq!(reply.status(), 200, "{path}");
        let content = operation["responses"]["200"]["content"].as_object().unwrap();
        let sent = reply.headers().get("content-type").map(|value| value.to_str().unwrap());
        let sent = sent.and_then(|value| value.split(';').next());
        assert_eq!(sent, content.keys().next().map(String::as_str), "{path}");
        if let Some(json) = content.get("application/json") {
            assert_conforms(&reply.json().unwrap(), &json["schema"], path);
        }
        described.insert(json!([method, route]).to_string());
    }

    let routes = root.get("/v1/api").json();
    let routes = routes.as_array().unwrap().iter();
    assert_eq!(described, routes.map(|r| json!([r["method"], r["path"]]).to_string()).collect());
}
