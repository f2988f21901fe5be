//! The commands that show a server's policies, identities, status, metrics and logs.

use kesbox_harness::{Daemon, Node, Run, Signal, eventually};
use serde_json::{Value, json};

use super::{assert_mentions, json_of};

#[test]
fn policies_and_identities_are_shown() {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.policy("app", &["/v1/status"], &["/v1/metrics"], &[&app]).init().start();

    for listing in [["ls", "-p"], ["policy", "ls"]] {
        assert_eq!(node.cli(&listing).succeeds(), "app\n");
    }
    for listing in [["ls", "--identity"], ["identity", "ls"]] {
        let prefix = [&app.identity[..12], "--json"];
        assert_eq!(json_of(node.cli(&[listing, prefix].concat())), json!([app.identity]));
    }
    assert_eq!(
        json_of(node.cli(&["policy", "show", "app"])),
        node.root_client().get("/v1/policy/read/app").json()
    );
    assert_eq!(json_of(node.cli(&["policy", "info", "app", "--json"]))["name"], "app");
    assert_mentions(
        &node.cli(&["policy", "info", "app"]).succeeds(),
        &["app", &node.root.identity],
    );
    assert_mentions(
        &node.cli(&["policy", "show", "x"]).fails(),
        &["policy does not exist", "policy ls"],
    );

    let own = node.cli_as(&app, &["identity", "info"]).succeeds();
    assert_mentions(
        &own,
        &[&app.identity, "Policy      app", "Allow       /v1/status", "Deny        /v1/metrics"],
    );
    assert_mentions(&node.cli(&["identity", "info"]).succeeds(), &[&node.root.identity, "root"]);
    let stranger = node.cli_as(&node.pki.client(), &["identity", "info"]).fails();
    assert_mentions(&stranger, &["has no policy"]);
    let other = json_of(node.cli(&["identity", "info", &app.identity.to_uppercase(), "--json"]));
    assert_eq!((&other["identity"], &other["policy"]), (&json!(app.identity), &json!("app")));
}

#[test]
fn status_has_a_long_a_short_a_route_and_a_node_form() {
    let node = Node::running();
    let address = node.address().to_string();
    assert_mentions(&node.cli(&["status"]).succeeds(), &[&address, "Uptime", "Key store    up"]);
    let short = node.cli(&["status", "-s"]).succeeds();
    assert!(short.starts_with(&node.url()) && short.lines().count() == 1, "{short}");
    assert_eq!(json_of(node.cli(&["status", "--json"]))["os"], "linux");

    assert_mentions(&node.cli(&["status", "--api"]).succeeds(), &["DELETE  /v1/key/delete/"]);
    let routes = json_of(node.cli(&["status", "--api", "--json"]));
    assert!(routes.as_array().unwrap().iter().any(|route| route["path"] == "/v1/key/hmac/"));

    assert_eq!(json_of(node.cli(&["status", "--node"]))["hsm"]["cached_keys"], 0);
}

#[test]
fn metric_repeats_as_json_lines() {
    let node = Node::running();
    let reading = json_of(node.cli(&["metric", "--once"]));
    assert_eq!(reading["kes_http_request_success"], 0);
    assert_eq!(reading["kes_http_response_time"]["10000000000"], 0);

    let mut metric = Daemon::start(&mut node.cli(&["metric", "--rate", "50ms"]));
    metric.wait_for_line(r#""kes_http_request_success":0"#);
    node.root_client().create_key("k");
    metric.wait_for_line(r#""kes_http_request_success":1"#);
}

#[test]
fn log_follows_either_stream_and_fails_when_the_server_leaves() {
    let mut node = Node::running();
    let stranger = node.pki.client();
    let client = node.client(&stranger);
    let [mut columns, json, errors] =
        [&["log"][..], &["log", "--audit", "--json"], &["log", "--error"]].map(|args| {
            let mut log = Daemon::start(&mut node.cli(args));
            log.wait_for("it prints a refusal", |log| {
                client.get("/v1/key/describe/%1b%5b2Jmarker");
                log.log().contains("marker").then_some(())
            });
            log
        });

    let line = columns.wait_for_line("marker");
    assert_mentions(&line, &["403", &stranger.identity[..16], "127.0.0.1", "/v1/key/describe/"]);
    eventually("a whole line is there", || json.log().contains('\n'));
    let event: Value = serde_json::from_str(json.log().lines().next().unwrap()).unwrap();
    assert!(event["response"]["code"].is_u64(), "{event}");
    assert!([&columns, &json, &errors].iter().all(|log| !log.log().contains('\x1b')));

    node.stop();
    columns.wait_for_line("Error: the server ended the stream");
    assert_eq!(columns.end(Signal::SIGCONT).code(), Some(1));
}
