//! The audit log when the server, its disk, its HSM or its clients misbehave.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use kesbox_harness::{Client, Fault, FaultyHsm, Load, Method, SmallDisk, eventually};

use super::*;

fn audit_status(node: &Node) -> Value {
    node.root_client().get("/v1/node/status").json()["audit"].clone()
}

/// Sends `count` requests from four threads, and expects `status` for each.
fn repeat(client: &Client, path: &str, count: usize, status: u16) {
    std::thread::scope(|scope| {
        for _ in 0..4 {
            let send = || client.post(path, json!({})).status;
            scope.spawn(move || (0..count / 4).for_each(|_| assert_eq!(send(), status)));
        }
    });
}

#[test]
fn after_kill_9_the_log_verifies_and_accounts_for_every_key() {
    let rounds = std::env::var("KESBOX_AUDIT_KILLS").map_or(10, |kills| kills.parse().unwrap());
    let (mut node, _) = node_with_app();
    node.init();
    let next = Arc::new(AtomicUsize::new(0));
    for round in 0..rounds {
        let client = node.start().root_client();
        let create = |(client, next): (Client, Arc<AtomicUsize>)| {
            Load::start(move || {
                let path = format!("/v1/key/create/k{}", next.fetch_add(1, Relaxed));
                client
                    .try_send(Method::POST, &path, "")
                    .map(drop)
                    .map_err(|error| error.to_string())
            })
        };
        let loads = [(); 4].map(|()| create((client.clone(), next.clone())));
        loads[0].wait_for_rounds(1 + round % 7);
        node.kill();
        drop(loads.map(Load::finish));
    }

    node.start();
    let outcomes = eventually_some("every change has an outcome", || {
        let (outcomes, changes): (Vec<_>, Vec<_>) =
            show(&node, &["--changes"]).into_iter().partition(|r| r["event"] == "outcome");
        (outcomes.len() == changes.len()).then_some(outcomes)
    });
    let took_effect = |outcome: &&Value| {
        outcome["outcome"] == "done" || outcome["found"].as_array().is_some_and(|v| !v.is_empty())
    };
    let mut logged: Vec<_> =
        outcomes.iter().filter(took_effect).filter_map(|o| o["key"].as_str()).collect();
    logged.sort_unstable();
    assert_eq!(node.root_client().get("/v1/key/list/").json()["names"], json!(logged));
    assert!(logged.len() >= rounds);

    assert_eq!(verify(node.stop()), 0);
    let records = show(&node, &[]);
    let count = |event| records.iter().filter(|record| record["event"] == event).count();
    assert_eq!((count("started"), count("stopped")), (rounds + 1, 1));
}

#[test]
fn a_full_disk_refuses_requests_loses_no_record_and_passes() {
    let (mut node, app) = node_with_app();
    let disk = SmallDisk::attach(&mut node, 4);
    node.set("state", "disk/state").init().start();
    let budget = audit_status(&node)["budget_bytes"].as_u64().unwrap();
    assert!(budget <= 2 << 20, "the log may take {budget} bytes of a 4 MiB disk");
    node.client(&app).create_key("app-1");

    let (mut served, mut refused) = (0, 0);
    let mut until = |node: &Node, wanted: u16| {
        let client = node.client(&app);
        eventually("the node's answer changes", || {
            let status = client.post("/v1/key/generate/app-1", json!({})).status;
            assert!([200, 503].contains(&status), "{status}");
            *(if status == 200 { &mut served } else { &mut refused }) += 1;
            status == wanted
        });
    };
    disk.fill(0);
    until(&node, 503);
    assert!(audit_status(&node)["fault"].as_str().unwrap().contains("No space left"));
    let status = node.cli(&["status"]).run();
    assert!(status.stdout.contains("No space left"), "{status:?}");
    assert!(status.failure().contains(&format!("{}: the audit log cannot", node.url())));
    let delete = node.root_client().delete("/v1/key/delete/app-1");
    delete.is_error(503, "the audit log cannot be written");
    disk.clear();
    until(&node, 200);

    // A server that starts on a full disk recovers in the same way.
    node.stop();
    disk.fill(0);
    until(node.start(), 503);
    disk.clear();
    until(&node, 200);

    assert_eq!(verify(node.stop()), 0);
    let logged =
        |status| requests_in(&show(&node, &["--identity", &app.identity, "--status", status]));
    assert_eq!((logged("200"), logged("503")), (served + 1, refused));
}

#[test]
fn an_hsm_outage_delays_checkpoints_but_no_request() {
    let (mut node, app) = node_with_app();
    let hsm = FaultyHsm::attach(&mut node);
    node.set("hsm.timeout", "2s").set("cache.expiry.any", "1h").init().start();
    let client = node.client(&app);
    client.create_key("app-1");
    client.generate("app-1", b"");

    hsm.fail(Fault::Hang);
    eventually("checkpoints fail", || audit_status(&node)["checkpoint_fault"].is_string());
    let last = audit_status(&node)["last_checkpoint"].clone();
    repeat(&client, "/v1/key/generate/app-1", 100, 200);
    show_when(&node, &["--key", "app-1", "--status", "200"], 102);
    assert_eq!(audit_status(&node)["last_checkpoint"], last);
    assert!(node.local(&["audit", "verify"]).fails().contains("give --public-key"));

    hsm.recover();
    eventually("checkpoints resume", || audit_status(&node)["last_checkpoint"] != last);
    eventually("every record is signed", || verify(&node) == 0);
}

#[test]
fn a_subscriber_that_does_not_read_slows_nobody_and_is_dropped() {
    const REQUESTS: usize = 20_000;
    let node = Node::running();
    let subscribe = || node.root_client().request(Method::GET, "/v1/log/audit").send().unwrap();
    let (mut slow, quick) = (subscribe(), subscribe());
    let path = format!("/{}", "p".repeat(250));
    std::thread::scope(|scope| {
        let lines = BufReader::new(quick).lines().map(Result::unwrap);
        let reader =
            scope.spawn(|| lines.filter(|line| line.contains(&path)).take(REQUESTS).count());
        repeat(&node.root_client(), &path, REQUESTS, 404);
        assert_eq!(reader.join().unwrap(), REQUESTS);
    });
    // Whether its stream ends cleanly or is reset, it does end, and early.
    let mut received = Vec::new();
    let _ = slow.read_to_end(&mut received);
    assert!(received.split(|byte| *byte == b'\n').count() < REQUESTS);
    eventually("both are gone", || audit_status(&node)["subscribers"] == 0);
    let logged = || requests_in(&show(&node, &["--status", "404"]));
    eventually("every request is logged", || logged() == REQUESTS as u64);
}

#[test]
fn a_flood_from_a_stranger_pushes_out_no_record_of_an_authorised_client() {
    const FLOOD: u64 = 6000;
    let (mut node, app) = node_with_app();
    node.set("audit.budget", "1MiB").init().start();
    node.client(&app).create_key("app-1");
    let load = Load::round_trips(node.client(&app), "app-1");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            let stranger = node.client(&node.pki.client());
            scope.spawn(move || {
                for _ in 0..FLOOD / 4 {
                    let path =
                        format!("/v1/key/generate/{}", hex::encode(rand::random::<[u8; 110]>()));
                    assert_eq!(stranger.post(&path, json!({})).status, 403);
                }
            });
        }
    });
    let tally = load.finish();
    tally.assert_no_failures();
    node.stop();

    let of_app = show(&node, &["--identity", &app.identity, "--status", "200"]);
    assert_eq!(of_app.len(), 1 + 2 * tally.succeeded);
    let records = show(&node, &[]);
    let pruned = |chain| records.iter().any(|r| r["event"] == "pruned" && r["chain"] == chain);
    assert!(pruned("strangers") && !pruned("requests"));
    assert_eq!(verify(&node), 0);
}

#[test]
fn a_second_server_is_refused_the_state_folder() {
    let node = Node::running();
    let error = node.local(&["server", "--addr", "127.0.0.1:0"]).fails();
    assert!(error.contains("another kesbox server is using the state folder"), "{error}");
    node.root_client().create_key("still-serving");
}

#[test]
fn a_damaged_log_stops_the_server_until_it_is_moved_aside() {
    let mut node = Node::running();
    node.root_client().create_key("k");
    fs::write(node.stop().path("state/audit/changes.head"), "").unwrap();
    let error = node.local(&["server"]).fails();
    assert!(error.contains("changes.head is damaged") && error.contains("aside"), "{error}");
    fs::rename(node.path("state/audit"), node.path("evidence")).unwrap();
    node.start().root_client().generate("k", b"");
    assert_eq!(verify(node.stop()), 0);
}
