//! What reaches the HSM, and how long keys stay without it.

use futures_util::future::join_all;
use kesbox_harness::{Fault, FaultyHsm, assert_mentions};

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
fn keys_that_were_in_use_are_served_after_a_restart_without_the_hsm() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    let client = node.init().start().root_client();
    let samples = Vec::from_iter((0..20).map(|n| Sample::of_new_key(&client, &format!("hot-{n}"))));
    client.create_key("unused");
    hsm.change(|faults| faults.latency = std::time::Duration::from_millis(20));

    let client = node.restart().root_client();
    eventually("they are loaded, with no request", || node.metric(CACHED) == 20.0);
    hsm.fail(Fault::Code(0x30));
    samples.iter().for_each(|sample| sample.opens(&client));
    assert_eq!(node.metric(CACHED), 20.0);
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

#[test]
fn a_warm_key_stops_encrypting_when_its_record_is_lost_behind_the_journals_back() {
    const UNREADABLE_KEYS: &str = r#"kesbox_fault{fault="keys_unreadable"}"#;
    let node = Node::running();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    let names = ["removed", "altered", "older"];
    let samples = names.map(|name| Sample::of_new_key(&client, name));
    let (sound, older) = (Sample::of_new_key(&client, "sound"), rows.get("key/live/older"));
    change(&client, "rotate", "older").ok();
    generate(&client, "older").ok();
    node.local(&["backup", "good.backup"]).succeeds();
    let unwraps = node.metric(UNWRAPS);

    rows.set("key/live/removed", None);
    rows.edit("key/live/altered", |record| record["last_number"] = json!(9));
    rows.set("key/live/older", older);
    for name in names {
        eventually("the key is refused", || generate(&client, name).status == 502);
    }
    node.wait_for_line("is no longer served");
    sound.opens(&client);
    assert_eq!(node.metric(UNWRAPS), unwraps);
    let status = node.cli(&["status"]).run();
    assert_eq!((status.code, node.metric(UNREADABLE_KEYS)), (Some(1), 1.0));
    assert_mentions(&status.stdout, &["keys_unreadable", "altered, older, removed;"]);

    node.local(&["store", "mend", "good.backup"]).succeeds();
    eventually("the fault ends with no request", || node.metric(UNREADABLE_KEYS) == 0.0);
    all_open(&node, &samples);
}

#[test]
fn a_warm_key_stops_encrypting_when_its_page_of_the_file_is_bad() {
    const PAGE: usize = 4096;
    let node = Node::running();
    let client = node.root_client();
    let samples = Vec::from_iter((0..20).map(|n| Sample::of_new_key(&client, &format!("k{n}"))));
    let record = Rows::of(&node).get("key/live/k10").unwrap();
    let mut file = fs::read(node.path("keys.db")).unwrap();
    let page = memchr::memmem::find(&file, &record).unwrap() / PAGE;
    file[page * PAGE..][..PAGE].fill(0);
    fs::write(node.path("bad.db"), file).unwrap();
    let unwraps = node.metric(UNWRAPS);
    put_file(&node, "bad.db", "keys.db");

    eventually("the key is refused", || generate(&client, "k10").status == 502);
    all_open(&node, [&samples[0], &samples[19]]);
    assert_eq!(node.metric(UNWRAPS), unwraps, "keys on sound pages stay warm");
}

#[test]
fn a_passing_fault_of_the_store_leaves_keys_warm() {
    let mut node = Node::configured();
    node.set("cache.expiry.any", "1h").init().start();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    let [sound, _] = ["sound", "removed"].map(|name| Sample::of_new_key(&client, name));
    let unwraps = node.metric(UNWRAPS);

    // Long enough for one read of the warm keys to give up, but not the read after it.
    rows.0.execute_batch("BEGIN EXCLUSIVE").unwrap();
    node.wait_for_line("database is locked");
    let lease = || node.metric("kesbox_cache_lease_seconds");
    let goal = lease() - 5.0;
    eventually("the lock outlasts the read", || lease() < goal);
    rows.0.execute_batch("ROLLBACK").unwrap();

    rows.set("key/live/removed", None);
    eventually("the keys have been read again", || generate(&client, "removed").status == 502);
    sound.opens(&client);
    assert_eq!(node.metric(UNWRAPS), unwraps);
}

#[test]
fn a_node_listens_while_its_first_login_hangs_and_does_not_wait_it_out() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    let sample = Sample::of_new_key(&node.init().start().root_client(), "key");
    node.stop().set("hsm.timeout", "6s").set("keys", json!([{"name": "key"}]));
    hsm.fail(Fault::Hang);

    node.start().wait_for_line("it has not answered in 6.0s");
    assert_eq!(sample.decrypt(&node.root_client()).status / 100, 5);
    hsm.recover();
    wait_until_ready(&node);
    sample.opens(&node.root_client());
    assert!(!node.log().contains("no answer within 30.0s"), "{}", node.log());
    eventually("the stuck workers are gone", || node.worker_pids().len() == 1);
}
