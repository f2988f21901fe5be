//! Moving keys out of AWS Secrets Manager, as moto plays it.

use kesbox_harness::{Daemon, Node, Port, Run, b64, tool, vectors};
use serde_json::{Value, json};

use super::{Kes, assert_serves_the_vectors, files_in, report, vector_entry};

#[test]
#[ignore = "needs conda-forge"]
fn every_page_of_secrets_is_moved() {
    let port = Port::reserve();
    let (url, mut moto) = (format!("http://{}", port.address()), tool("moto_server"));
    moto.args(["-H", "127.0.0.1", "-p", &port.address().port().to_string()]);
    moto.envs([("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")]);
    let mut moto = Daemon::start(moto.env("AWS_EC2_METADATA_DISABLED", "true"));
    moto.wait_for_line("Running on");
    let http = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let create = |secret: Value| {
        let scope =
            "AWS4-HMAC-SHA256 Credential=test/20270101/eu-west-1/secretsmanager/aws4_request";
        let request = http.post(&url).header("X-Amz-Target", "secretsmanager.CreateSecret");
        let reply = request.header("Authorization", scope).json(&secret).send().unwrap();
        assert_eq!(reply.status(), 200);
    };
    let entry = vector_entry("created");
    (0..100).for_each(|number| {
        create(json!({"Name": format!("k{number}"), "SecretBinary": b64(&entry)}))
    });
    for (name, entry) in files_in(&vectors::keystore()) {
        create(json!({"Name": name, "SecretString": entry}));
    }
    create(json!({"Name": "database", "SecretString": "hunter2"}));

    let kes = |credentials: Value| {
        let store = json!({"endpoint": url, "region": "eu-west-1", "credentials": credentials});
        Kes::with_config(&json!({"keystore": {"aws": {"secretsmanager": store}}}).to_string())
    };
    let (node, keyless) = (Node::running(), kes(Value::Null));
    assert!(keyless.command(&["--dry-run"]).fails().contains("has no credentials"));
    let kes = kes(json!({"accesskey": "test", "secretkey": "test"}));
    let result = report(&mut kes.migrate_to(&node), 1);
    assert_eq!((&result["entries"], &result["added"]), (&json!(113), &json!(112)));
    assert!(result["not_moved"]["database"].is_string() && !result.to_string().contains("hunter2"));
    assert_serves_the_vectors(&node.root_client());

    drop(moto);
    assert!(kes.command(&["--dry-run"]).fails().contains("cannot reach"));
}
