//! The alert rules and the dashboard, on a real Prometheus that scrapes a real node.

use std::fs;

use kesbox::wire::Fault;
use kesbox_harness::{Daemon, Fleet, Node, Port, Run, eventually, repository, tool};
use serde_json::{Value, json};

#[test]
fn the_alert_rules_pass_promtool() {
    let folder = repository().join("monitoring");
    tool("promtool").args(["check", "rules", "alerts.yml"]).current_dir(&folder).succeeds();
    let rules = fs::read_to_string(folder.join("alerts.yml")).unwrap();
    for fault in Fault::ALL.map(Fault::name) {
        assert!(rules.contains(&format!("fault=\"{fault}\"")), "{fault} has no alert");
    }
    tool("promtool").args(["test", "rules", "alerts.test.yml"]).current_dir(&folder).succeeds();
}

#[test]
fn every_panel_and_every_alerts_metric_has_data() {
    let (mut node, fleet) = (Node::configured(), Fleet::create());
    fleet.release(1, &node.root.identity, json!({}));
    node.set("api", json!({"/v1/node/metrics": {"skip_auth": true}}));
    fleet.attach(&mut node).init().start().root_client().create_key("k");
    node.local(&["backup", "keys.backup"]).succeeds();

    let config = json!({"global": {"scrape_interval": "200ms"}, "scrape_configs": [{
        "job_name": "kesbox",
        "scheme": "https",
        "metrics_path": "/v1/node/metrics",
        "tls_config": {"ca_file": node.pki.ca_file()},
        "static_configs": [{"targets": [node.address()]}],
    }]});
    fs::write(node.path("prometheus.yml"), config.to_string()).unwrap();
    let port = Port::reserve();
    let _prometheus = Daemon::start(tool("prometheus").current_dir(node.path("")).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        &format!("--web.listen-address={}", port.address()),
    ]));

    let read = |name| fs::read_to_string(repository().join("monitoring").join(name)).unwrap();
    let dashboard: Value = serde_json::from_str(&read("grafana.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().map(|panel| {
        let query = panel["targets"][0]["expr"].as_str().unwrap();
        query.replace("$job", "kesbox").replace("$__rate_interval", "1m")
    });
    let alerts = read("alerts.yml");
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let metrics = words.filter(|word| word.starts_with("kesbox_")).map(str::to_owned);
    let queries: Vec<_> = panels.chain(metrics).collect();
    assert!(queries.len() > 30, "{queries:?}");

    let http = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let url = format!("http://{}/api/v1/query", port.address());
    for query in queries {
        eventually(&format!("{query} has data"), || {
            let reply = http.get(&url).query(&[("query", &query)]).send();
            let reply = reply.and_then(|reply| reply.json::<Value>());
            reply.is_ok_and(|reply| reply["data"]["result"][0]["value"].is_array())
        });
    }
}
