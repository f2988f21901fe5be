//! A server under load while its HSM hangs, dies, restarts, lies or turns into another token.
//!
//! Run with `--nocapture` to see how long each refusal and each return took.

use std::fs;
use std::time::{Duration, Instant};

use kesbox_harness::{
    Call, Client, Daemon, DataKey, Fault, FaultyHsm, Load, Node, RemoteToken, Run, Token,
    eventually, eventually_some, tool,
};
use serde_json::{Value, json};

const CKR_DEVICE_ERROR: u64 = 0x30;

/// A server with one key under load, and keys that it has not unwrapped since it started.
struct Scene {
    load: Load,
    client: Client,
    cold: Vec<(String, DataKey)>,
    node: Node,
}

impl Scene {
    fn begin(mut node: Node, outages: usize) -> Self {
        node.set("cache.expiry.any", "1h").init().start();
        let client = node.root_client();
        client.create_key("warm");
        let cold = (0..outages).map(|n| {
            let name = format!("cold-{n}");
            client.create_key(&name);
            let data_key = client.generate(&name, b"");
            (name, data_key)
        });
        let cold = cold.collect();
        // The default deadline, so that the times printed are those that users get.
        crate::keys::restart_cold(node.set("hsm.timeout", Value::Null));
        let client = node.root_client();
        eventually("the key is warm", || generate(&client, "warm") == 200);
        Self { load: Load::round_trips(node.root_client(), "warm"), client, cold, node }
    }

    /// Checks the answers during an outage that has begun, then ends it and checks them again.
    fn ride_out(&mut self, what: &str, end_outage: impl FnOnce(&Node)) {
        let (cold, data_key) = self.cold.pop().unwrap();
        let (client, new) = (&self.client, format!("new-{cold}"));
        let refusal_times = [(); 3].map(|()| {
            let began = Instant::now();
            let status = generate(client, &cold);
            assert!((500..600).contains(&status), "{what}: a cold key gave {status}");
            began.elapsed()
        });
        let create = |name: &str| client.post(&format!("/v1/key/create/{name}"), json!({}));
        for name in ["warm", &cold] {
            create(name).is_error(400, "key already exists");
        }
        assert!((500..600).contains(&create(&new).status), "{what}");
        self.load.wait_for_rounds(20);

        end_outage(&self.node);
        let ended = Instant::now();
        eventually("service returns", || generate(client, &cold) == 200);
        eprintln!("{what}: refused in {refusal_times:.1?}, back in {:.1?}", ended.elapsed());
        assert_eq!(
            client.decrypt(&cold, &data_key.ciphertext, b"").bytes("plaintext"),
            data_key.plaintext
        );
        let status = eventually_some("a create is answered", || {
            Some(create(&new).status).filter(|status| *status < 500)
        });
        assert_eq!(status, 200, "{what}: the create that failed left a key behind");
        eventually("stuck workers are gone", || self.node.worker_pids().len() == 1);
    }

    fn end(self) {
        self.load.finish().assert_no_failures();
    }
}

fn generate(client: &Client, key: &str) -> u16 {
    client.post(&format!("/v1/key/generate/{key}"), json!({})).status
}

#[test]
#[ignore = "needs conda-forge"]
fn warm_keys_outlast_a_remote_token_that_hangs_dies_and_comes_back_as_another() {
    let mut node = Node::configured();
    let mut remote = RemoteToken::attach(&mut node);
    let mut scene = Scene::begin(node, 5);

    remote.freeze();
    scene.ride_out("frozen, then resumed", |_| remote.resume());
    remote.freeze();
    scene.ride_out("frozen, then restarted", |node| remote.serve(&node.token));
    remote.kill();
    scene.ride_out("dead", |node| remote.serve(&node.token));

    // The same label, PIN and key name, and another key.
    let mut stranger = Node::configured();
    remote.serve(&stranger.init().token);
    scene.node.wait_for_line("is not the key that wraps this store's records");
    scene.ride_out("another token", |node| remote.serve(&node.token));

    remote.kill();
    let other = Token::create();
    (tool("pkcs11-tool").env("SOFTHSM2_CONF", other.conf()))
        .args(["--module", Token::MODULE, "--token-label", Token::LABEL, "--change-pin"])
        .args(["--pin", Token::PIN, "--new-pin", "another-pin"])
        .succeeds();
    remote.serve(&other);
    scene.node.wait_for_line("rejected the PIN");
    scene.ride_out("another token, which rejects our PIN", |node| remote.serve(&node.token));
    scene.end();
}

#[test]
fn warm_keys_outlast_a_slow_library_that_hangs_crashes_fails_or_returns_garbage() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    let faults = [Fault::Hang, Fault::Crash, Fault::Code(CKR_DEVICE_ERROR), Fault::Garbage];
    let mut scene = Scene::begin(node, faults.len());
    hsm.change(|faults| faults.latency = Duration::from_millis(150));
    for fault in faults {
        hsm.fail(fault);
        scene.ride_out(&format!("{fault:?}"), |_| hsm.recover());
    }
    scene.end();
}

#[test]
fn a_warm_key_stops_working_when_its_lease_ends_and_returns_with_the_hsm() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    node.set("cache.expiry.any", "2s").set("cache.expiry.offline", "2s").init().start();
    let client = node.root_client();
    client.create_key("warm");
    let data_key = client.generate("warm", b"");

    hsm.fail(Fault::Code(CKR_DEVICE_ERROR));
    let status = eventually_some("the lease ends", || {
        Some(generate(&client, "warm")).filter(|status| *status != 200)
    });
    assert!((500..600).contains(&status), "{status}");
    hsm.recover();
    eventually("service returns", || generate(&client, "warm") == 200);
    assert_eq!(
        client.decrypt("warm", &data_key.ciphertext, b"").bytes("plaintext"),
        data_key.plaintext
    );
}

#[test]
fn a_rejected_pin_is_tried_once_however_often_the_server_starts() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    node.init();
    let logins = hsm.count(Call::Login);
    fs::write(node.token.pin_file(), "not-the-pin\n").unwrap();
    for _ in 0..5 {
        let mut server = Daemon::start(&mut node.local(&["server"]));
        let line = server.wait_for_line("not tried again");
        assert!(line.contains("hsm.pin") && !server.log().contains("not-the-pin"), "{line}");
    }
    assert_eq!(hsm.count(Call::Login), logins + 1);

    fs::write(node.token.pin_file(), Token::PIN).unwrap();
    node.start().root_client().create_key("works-again");
}
