//! Three nodes, three etcd members, signed policies and MinIO, while their parts fail in turn.

use std::path::Path;
use std::sync::{Arc, Mutex};

use kesbox_harness::{Etcd, Fleet, Load, eventually_some};

use super::*;

/// Steady use of one node.
struct Traffic {
    warm: Load,
    creates: Load,
}

impl Traffic {
    fn start(node: &Node, acknowledged: &Arc<Mutex<Vec<Sample>>>) -> Self {
        let (client, acknowledged) = (node.root_client(), acknowledged.clone());
        let warm = Load::round_trips(client.clone(), "default");
        // A create may fail during an outage, but only as an outage.
        let creates = Load::start(move || {
            let name = format!("key-{:016x}", rand::random::<u64>());
            let mut reply = change(&client, "create", &name);
            if reply.status == 200 {
                let body = json!({"context": kesbox_harness::b64(CONTEXT)});
                reply = client.post(&format!("/v1/key/generate/{name}"), body);
            }
            match reply.status {
                200 => {
                    let (plaintext, ciphertext) =
                        (reply.bytes("plaintext"), reply.bytes("ciphertext"));
                    let key = DataKey { plaintext, ciphertext };
                    acknowledged.lock().unwrap().push(Sample { name, key });
                    std::thread::sleep(std::time::Duration::from_millis(100));
                    Ok(())
                }
                502 | 504 => Ok(()),
                _ => Err(format!("{name}: {reply:?}")),
            }
        });
        Self { warm, creates }
    }

    fn finish(self) {
        self.creates.finish().assert_no_failures();
        self.warm.finish().assert_no_failures();
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn no_key_is_lost_and_no_warm_key_fails() {
    let (mut etcd, fleet, first) = (Etcd::cluster(3), Fleet::create(), Node::configured());
    let (root, app) = (first.root.identity.clone(), first.pki.client());
    let policies = |extra: &[&str]| {
        let operations = ["create", "generate", "decrypt", "describe"];
        let rules = operations.iter().chain(extra).map(|name| format!("/v1/key/{name}/*"));
        json!({"minio": {"allow": Vec::from_iter(rules), "identities": [app.identity]}})
    };
    fleet.release(1, &root, policies(&[]));
    let mut nodes =
        three_nodes(first, |node| fleet.attach(etcd.attach(node)).set("cache.expiry.any", "1h"));
    let mut minio = Minio::configured();
    make_encrypted_bucket(minio.use_kms(&nodes.each_ref(), &app, "default").start());

    let acknowledged = Arc::default();
    let mut traffic = nodes.each_ref().map(|node| Some(Traffic::start(node, &acknowledged)));
    let mut objects = Vec::new();
    let mut use_minio = |stage: &str| {
        // MinIO's own failover sends the next endpoint an empty body, which is refused.
        eventually("MinIO writes", || put_object(&minio, stage).code == Some(0));
        objects.push(stage.to_owned());
        for name in &objects {
            eventually("MinIO reads", || get_object(&minio, name).stdout == *name);
        }
    };
    let wait_for_rounds = |traffic: &[Option<Traffic>]| {
        traffic.iter().flatten().for_each(|traffic| traffic.creates.wait_for_rounds(1));
    };
    use_minio("at-first");

    let leader = etcd.leader();
    etcd.kill(leader);
    use_minio("without-the-leader");
    wait_for_rounds(&traffic);

    etcd.kill((leader + 1) % 3);
    put_object(&minio, "without-a-quorum").success();
    use_minio("without-a-quorum");
    wait_for_rounds(&traffic);
    etcd.start_all();
    nodes.iter().for_each(wait_until_ready);

    for (index, node) in nodes.iter_mut().enumerate() {
        traffic[index].take().unwrap().finish();
        if index == 0 {
            node.kill()
        } else {
            node.stop()
        };
        use_minio(&format!("without-node-{index}"));
        wait_until_ready(node.start());
        traffic[index] = Some(Traffic::start(node, &acknowledged));
    }

    let may_list = |node: &Node| node.client(&app).get("/v1/key/list/default").status == 200;
    assert!(!nodes.iter().any(may_list));
    fleet.release(2, &root, policies(&["list"]));
    eventually("every node has the bundle", || nodes.iter().all(may_list));
    use_minio("under-the-new-bundle");

    traffic.into_iter().flatten().for_each(Traffic::finish);
    let acknowledged = acknowledged.lock().unwrap();
    assert!(acknowledged.len() > 6, "{}", acknowledged.len());
    for node in &nodes {
        all_open(node, acknowledged.iter());
    }
    nodes[0].local(&["store", "check"]).succeeds();
}

#[test]
fn a_renewed_certificate_for_etcd_is_taken_up_and_a_bad_file_is_not() {
    let (etcd, mut node) = (Etcd::cluster(1), Node::configured());
    etcd.attach(&mut node).init();
    for file in ["ca", "cert", "key"] {
        node.set(&format!("keystore.etcd.tls.{file}"), format!("etcd.{file}"));
    }
    let put = |node: &Node, file: &str, from: &Path| {
        put_file(node, from.to_str().unwrap(), &format!("etcd.{file}"));
    };
    // etcd refuses this one, as it would one that has expired.
    let refused = node.pki.client();
    put(&node, "ca", &etcd.pki.ca_file());
    put(&node, "cert", &refused.cert_file);
    put(&node, "key", &refused.key_file);
    let client = node.start().root_client();
    assert_ne!(client.get("/v1/ready").status, 200);

    put(&node, "cert", &etcd.client.cert_file);
    put(&node, "key", &etcd.client.key_file);
    wait_until_ready(&node);
    assert!(!node.log().contains("at the next start"));

    for (file, bad, good, reason) in [
        ("key", &refused.key_file, &etcd.client.key_file, "does not belong"),
        ("ca", &refused.key_file, &etcd.pki.ca_file(), "etcd.ca"),
    ] {
        put(&node, file, bad);
        let fault = || status(&node)["reload_fault"].as_str().map(str::to_owned);
        assert!(eventually_some("the reload fails", fault).contains(reason));
        client.create_key(file);
        put(&node, file, good);
        eventually("the reload works", || fault().is_none());
    }
}
