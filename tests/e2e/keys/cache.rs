//! What reaches the HSM, and how long keys stay without it.

use futures_util::future::join_all;
use kesbox_harness::{Fault, FaultyHsm};

use super::*;

const UNWRAPS: &str = r#"kesbox_hsm_calls_total{call="unwrap"}"#;
const LOADS: &str = "kesbox_cache_loads_total";
const CACHED: &str = "kesbox_cache_keys";

#[test]
fn a_thousand_requests_on_a_cold_key_cause_one_unwrap_and_warm_ones_none() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    node.init().start().root_client().create_key("cold");
    let (unwraps, loads) = (node.metric(UNWRAPS), node.metric(LOADS));

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let connect = || {
        let mut tls = node.pki.client_tls(Some(&node.root), &rustls::version::TLS13);
        tls.alpn_protocols = vec![b"h2".into()];
        let builder = reqwest::Client::builder().tls_backend_preconfigured(tls).no_proxy();
        builder.http2_prior_knowledge().timeout(kesbox_harness::PATIENCE).build().unwrap()
    };
    let connections: Vec<_> = (0..10).map(|_| connect()).collect();
    let thousand = || {
        let url = format!("{}/v1/key/generate/cold", node.url());
        let send = |index: usize| connections[index % 10].post(&url).body("{}").send();
        let replies = runtime.block_on(async { join_all((0..1000).map(send)).await });
        assert!(replies.into_iter().all(|reply| reply.unwrap().status() == 200));
    };
    // Slow enough for the requests to pile up behind the first.
    hsm.change(|faults| faults.latency = std::time::Duration::from_millis(700));
    thousand();
    assert_eq!((node.metric(UNWRAPS), node.metric(LOADS)), (unwraps + 1.0, loads + 1.0));

    let rounds = std::env::var("KESBOX_WARM_THOUSANDS").map_or(3, |count| count.parse().unwrap());
    (0..rounds).for_each(|_| thousand());
    assert_eq!((node.metric(UNWRAPS), node.metric(LOADS)), (unwraps + 1.0, loads + 1.0));
}

#[test]
fn a_rotation_unwraps_only_the_new_version_and_a_bad_ciphertext_nothing() {
    let node = Node::running();
    let client = node.root_client();
    let sample = Sample::of_new_key(&client, "key");
    let unwraps = node.metric(UNWRAPS);
    for _ in 0..5 {
        change(&client, "rotate", "key").ok();
        sample.opens(&client);
        let refused = client.decrypt("key", &sample.key.ciphertext, b"another context");
        refused.is_error(400, "decryption failed: ciphertext is not authentic");
    }
    // The node reloads a changed key by itself, and a request may overtake that load.
    let extra = node.metric(UNWRAPS) - unwraps;
    assert!((5.0..=10.0).contains(&extra), "{extra}");
}

#[test]
fn checks_renew_the_lease_and_an_outage_ends_it() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    node.set("cache.expiry.any", "5s").init().start();
    let client = node.root_client();
    let sample = Sample::of_new_key(&client, "key");
    let loads = node.metric(LOADS);

    // Six checks take longer than one lease.
    let checks = || node.metric(r#"kesbox_hsm_calls_total{call="check"}"#);
    let goal = checks() + 6.0;
    eventually("the lease has been renewed", || checks() >= goal);
    sample.opens(&client);
    assert_eq!(node.metric(LOADS), loads);

    let outlast = |begin: &dyn Fn(), end: &dyn Fn()| {
        begin();
        eventually("the lease ends", || sample.decrypt(&client).status == 502);
        assert_eq!(node.metric(CACHED), 0.0);
        end();
        eventually("service returns", || sample.decrypt(&client).status == 200);
    };
    let rename = |from, to| fs::rename(node.path(from), node.path(to)).unwrap();
    outlast(&|| rename("keys.db", "aside.db"), &|| rename("aside.db", "keys.db"));
    outlast(&|| hsm.fail(Fault::Code(0x30)), &|| hsm.recover());
}

#[test]
fn idle_keys_go_but_not_during_an_outage() {
    let mut node = Node::configured();
    node.set("cache.expiry", json!({"any": "1s", "offline": "1h", "unused": "4s"})).init().start();
    let client = node.root_client();
    let sample = Sample::of_new_key(&client, "key");

    fs::rename(node.path("keys.db"), node.path("aside.db")).unwrap();
    eventually("the outage outlasts `any` and `unused`", || {
        node.metric("kesbox_cache_lease_seconds") < 3592.0
    });
    sample.opens(&client);

    fs::rename(node.path("aside.db"), node.path("keys.db")).unwrap();
    eventually("the idle key goes", || node.metric(CACHED) == 0.0);
    sample.opens(&client);
}

#[test]
fn a_node_that_starts_without_its_hsm_is_not_ready_and_recovers() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    let sample = Sample::of_new_key(&node.init().start().root_client(), "key");
    node.stop();
    hsm.fail(Fault::Code(0x30));

    let client = node.start().root_client();
    assert_ne!(client.get("/v1/ready").status, 200);
    for status in [sample.decrypt(&client).status, describe(&client, "never").status] {
        assert!(![200, 404].contains(&status), "{status}");
    }
    hsm.recover();
    wait_until_ready(&node);
    sample.opens(&client);
}
