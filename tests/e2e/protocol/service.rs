//! The routes about the server itself: version, status, metrics and logs.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};

use kesbox_harness::{Client, Etcd, Method, Node, Run, eventually_some};
use serde_json::{Value, json};

use super::{fields, on_every_transport};

#[test]
fn version_readiness_and_status_have_the_fields_the_sdk_reads() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, _| {
        let version = client.get("/version");
        assert_eq!(fields(&version.json()), "commit version");
        assert!(version.text.len() <= 1024);
        assert_eq!(client.get("/v1/ready").ok().text, "");

        let status = client.get("/v1/status").json();
        let integers = "keystore_latency mem_heap_used mem_stack_used num_cpu num_cpu_used";
        assert_eq!(fields(&status), format!("arch {integers} os uptime version"));
        assert!(
            integers.split(' ').chain(["uptime"]).all(|name| status[name].is_u64()),
            "{status}"
        );
        assert!(status["keystore_latency"].as_u64() >= Some(1));
        assert_eq!(
            (&status["os"], &status["version"]),
            (&json!("linux"), &version.json()["version"])
        );
        assert!(status["arch"] == "amd64" || status["arch"] == "arm64", "{status}");
    });
}

#[test]
fn with_the_store_down_status_still_parses_and_no_key_is_called_absent() {
    let (mut etcd, mut node) = (Etcd::cluster(1), Node::configured());
    etcd.attach(&mut node).init().start();
    let client = node.root_client();
    client.create_key("k");
    etcd.kill_all();

    let status = eventually_some("status shows the outage", || {
        Some(client.get("/v1/status").json())
            .filter(|status| status["keystore_unreachable"] == true)
    });
    assert_eq!(
        (&status["keystore_unavailable"], status.get("keystore_latency")),
        (&json!(true), None)
    );
    let short = node.cli(&["status", "--short"]).run();
    assert!(short.stdout.ends_with("key store down\n") && short.failure().contains("not ready"));
    client.get("/v1/ready").is_error(504, "key store is not reachable");
    // At once, since each waits for the store's timeout.
    std::thread::scope(|scope| {
        for (method, path, message) in [
            (Method::POST, "/v1/key/generate/absent", "failed to read key"),
            (Method::GET, "/v1/key/list/", "failed to list keys"),
            (Method::POST, "/v1/key/create/new", "failed to create key"),
            (Method::DELETE, "/v1/key/delete/k", "failed to delete key"),
        ] {
            let client = &client;
            scope.spawn(move || client.send(method, path, "{}").is_error(502, message));
        }
    });
}

#[test]
fn the_route_table_holds_every_route_of_kes() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, _| {
        let routes = client.get("/v1/api").json();
        for (paths, method, max_body, timeout) in [
            ("/version /v1/api", "GET", 0, 10),
            ("/v1/ready /v1/status /v1/metrics /v1/key/describe/ /v1/key/list/", "GET", 0, 15),
            ("/v1/policy/describe/ /v1/policy/read/ /v1/policy/list/", "GET", 0, 15),
            ("/v1/identity/describe/ /v1/identity/list/ /v1/identity/self/describe", "GET", 0, 15),
            ("/v1/log/audit /v1/log/error", "GET", 0, 0),
            ("/v1/key/create/", "PUT", 0, 15),
            ("/v1/key/delete/", "DELETE", 0, 15),
            ("/v1/key/import/ /v1/key/generate/ /v1/key/encrypt/", "PUT", 1_000_000, 15),
            ("/v1/key/decrypt/ /v1/key/hmac/", "PUT", 1_000_000, 15),
        ] {
            for path in paths.split(' ') {
                let route = json!({"method": method, "path": path, "max_body": max_body, "timeout": timeout});
                assert!(routes.as_array().unwrap().contains(&route), "{route} is not in {routes}");
            }
        }
    });
}

#[test]
fn metrics_count_refusals_and_stay_within_what_the_sdk_parses() {
    let node = Node::running();
    let root = node.root_client();
    root.create_key("k");
    root.generate("k", b"");
    assert_eq!(root.get("/v1/key/describe/absent").status, 404);
    assert_eq!(node.client(&node.pki.client()).get("/v1/key/describe/k").status, 403);

    on_every_transport(&node, &node.root, |client, _| {
        let reply = client.get("/v1/metrics");
        assert!(
            reply.ok().header("content-type").unwrap().starts_with("text/plain; version=0.0.4")
        );
        let has =
            |line: &str| assert!(reply.text.lines().any(|l| l == line), "{line}\n{}", reply.text);
        for (kind, names) in [
            (
                "counter",
                "http_request_success http_request_error log_audit_events log_error_events",
            ),
            ("gauge", "http_request_active system_up_time system_num_cpu system_num_cpu_used"),
            ("gauge", "system_num_threads system_mem_heap_used system_mem_stack_used"),
            ("gauge", "system_mem_heap_objects"),
            ("histogram", "http_response_time"),
        ] {
            names.split(' ').for_each(|name| has(&format!("# TYPE kes_{name} {kind}")));
        }
        has(r#"kes_http_request_success{code="200"} 2"#);
        has(r#"kes_http_request_error{code="403"} 1"#);
        has(r#"kes_http_request_error{code="404"} 1"#);
        has(r#"kes_http_response_time_bucket{le="+Inf"} 4"#);

        let mut series = BTreeMap::<&str, usize>::new();
        for line in reply.text.lines().filter(|line| !line.starts_with('#')) {
            *series.entry(line.split(['{', ' ']).next().unwrap()).or_default() += 1;
        }
        assert_eq!(series.remove("kes_http_response_time_bucket"), Some(11));
        series.retain(|name, _| {
            !["success", "error", "failure"].iter().any(|end| name.ends_with(end))
        });
        assert!(series.values().all(|&count| count == 1), "{series:?}");
    });
}

/// The lines of a log, from the moment this returns.
fn subscribe(client: &Client, path: &str) -> impl Iterator<Item = Value> {
    let response = client.request(Method::GET, path).send().unwrap();
    assert_eq!(response.status(), 200);
    assert_eq!(response.headers()["content-type"], "application/x-ndjson");
    BufReader::new(response).lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap())
}

#[test]
fn the_audit_stream_delivers_uses_and_refusals() {
    let node = Node::running();
    let stranger = node.pki.client();
    on_every_transport(&node, &node.root, |client, name| {
        client.create_key(name);
        let mut events = subscribe(client, "/v1/log/audit");
        let path = format!("/v1/key/generate/{name}");
        for (caller, code) in [(&node.root, 200), (&stranger, 403)] {
            node.client(caller).post(&path, json!({}));
            let event = events.find(|event| event["request"]["path"] == *path).unwrap();
            assert_eq!(fields(&event), "request response time");
            assert_eq!(
                event["request"],
                json!({"ip": "127.0.0.1", "path": path, "identity": caller.identity})
            );
            assert_eq!(event["response"]["code"], code);
            assert!(event["response"]["time"].as_u64() > Some(100), "not nanoseconds: {event}");
        }
    });
}

#[test]
fn the_error_stream_delivers() {
    let node = Node::running();
    let stranger = node.client(&node.pki.client());
    on_every_transport(&node, &node.root, |client, name| {
        let mut events = subscribe(client, "/v1/log/error");
        stranger.get(&format!("/v1/key/describe/{name}"));
        let event = events.find(|event| event["message"].as_str().unwrap().contains(name)).unwrap();
        assert_eq!(fields(&event), "message");
    });
}

#[test]
fn the_console_reports_key_changes_as_kes_does() {
    let node = Node::running();
    let client = node.root_client();
    client.create_key("k");
    client.delete("/v1/key/delete/k").ok();
    for (change, method, operation) in
        [("created", "POST", "create"), ("deleted", "DELETE", "delete")]
    {
        let line = node.wait_for_line(&format!("secret key 'k' {change}"));
        let expected = format!(
            " level=INFO msg=\"secret key 'k' {change}\" req.method={method} req.path=/v1/key/{operation}/k \
             req.ip=127.0.0.1 req.identity={} res.code=200 res.time=",
            node.root.identity
        );
        assert!(line.starts_with("time=") && line.contains(&expected), "{line}");
    }
}
