//! How bundles reach nodes and come into force.

use std::collections::HashMap;
use std::fs;

use kesbox::bundles::read_bundle;
use kesbox::wire::ENDORSEMENT_HEADER;
use kesbox_harness::{
    Bundle, Client, Fleet, Load, Method, Minio, Run, WebServer, assert_mentions, eventually,
};
use kesbox_policy::Identity;
use serde_json::{Value, json};

use super::site::*;
use crate::frames::{Frames, HEADERS};

#[test]
fn with_no_bundle_a_node_refuses_everything_until_one_is_published() {
    let mut site = Site::configured();
    site.node.set("api./v1/ready.skip_auth", true).start();
    let root = site.node.root_client();
    for path in ["/v1/status", "/v1/key/list/", "/v1/node/status", "/v1/identity/self/describe"] {
        root.get(path).is_error(503, NO_RULES);
    }
    assert_eq!([generate(&root, "a"), root.get("/v1/ready").status], [503, 503]);
    site.node.wait_for_line("not ready: no valid bundle: nothing is published for fleet prod");

    site.wait_for(&site.node, &site.release(1, "a"));
    assert_eq!([generate(&root, "a"), root.get("/v1/ready").status], [200, 200]);
}

#[test]
fn under_load_no_request_fails_or_sees_two_bundles_mixed() {
    let mut site = Site::configured();
    // Odd versions allow by one rule and even ones by another; half of each would refuse.
    let policies = |version: u64| {
        let (name, rule) = [("even", "/v1/key/*/a"), ("odd", "/v1/key/*")][version as usize % 2];
        let mut policies = site.policies("b");
        policies["app"]["identities"] = json!([]);
        policies[name] = json!({"allow": [rule], "identities": [site.app.identity]});
        site.fleet.signed(&site.manifest(version), policies)
    };
    let bundles = Vec::from_iter((1..=8).map(policies));
    site.fleet.publish(&bundles[0]).succeeds();
    site.node.start();

    let loads = [(); 2].map(|()| Load::round_trips(site.node.client(&site.app), "a"));
    for bundle in &bundles {
        site.fleet.publish(bundle).succeeds();
        site.wait_for(&site.node, bundle);
        loads[0].wait_for_rounds(5);
    }
    loads.into_iter().for_each(|load| load.finish().assert_no_failures());
    assert_eq!(site.metric("kesbox_bundle_version"), 8.0);
    site.node.stop();

    let versions: HashMap<_, _> = bundles.iter().map(|bundle| &*bundle.digest).zip(1..).collect();
    let (mut logged, mut first_ended) = (HashMap::new(), HashMap::new());
    for record in site.audit() {
        let Some(&version) = record["policy_bundle_sha256"].as_str().and_then(|d| versions.get(d))
        else {
            continue;
        };
        let time = record["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        if record["event"] == "change" && record["action"] == "bundle" {
            logged.entry(version).or_insert(time.as_microsecond());
        } else if record["identity"] == *site.app.identity {
            let rule = ["even: allow /v1/key/*/a", "odd: allow /v1/key/*"][version % 2];
            assert_eq!(record["rule"], rule);
            // A request that had to wait is judged again, by rules that may be younger than it is.
            let end = time.as_microsecond() + record["duration_us"].as_i64().unwrap();
            first_ended.entry(version).and_modify(|first| *first = end.min(*first)).or_insert(end);
        }
    }
    for (version, end) in &first_ended {
        assert!(logged[version] <= *end, "version {version} was served before it was logged");
    }
    assert!(logged.len() == 8 && first_ended.contains_key(&8));
}

#[test]
fn open_connections_get_the_new_rules_at_once() {
    let (site, _) = Site::running();
    let (app, root) = (site.node.client(&site.app), site.node.root_client());
    assert_eq!([usable(&app), usable(&root)], [vec!["a"], vec!["a", "b"]]);
    site.wait_for(&site.node, &site.fleet.release(2, "disabled", site.policies("b")));
    assert_eq!([usable(&app), usable(&root)], [vec!["b"], vec![]]);
}

#[test]
fn an_old_and_a_new_node_start_while_the_artifact_store_is_down() {
    let (mut site, first) = Site::running();
    site.node.stop();
    fs::remove_dir_all(&site.fleet.store).unwrap();
    let mut joined = site.join();
    joined.set("bundles.store", &*site.fleet.store).start();
    site.node.start();
    for node in [&site.node, &joined] {
        assert_eq!(usable(&node.client(&site.app)), ["a"]);
        node.root_client().get("/v1/ready").ok();
        assert_eq!(site.status(node)["active"]["digest"], *first.digest);
    }
    site.wait_for_fault("artifact_fault", "artifacts");
}

#[test]
#[ignore = "needs conda-forge"]
fn nodes_poll_s3_and_ride_out_its_outage() {
    let (mut site, mut minio) = (Site::configured(), Minio::running());
    site.fleet.use_minio(&minio).attach(&mut site.node).start();
    site.wait_for(&site.node, &site.release(1, "a"));
    minio.stop();
    site.wait_for_fault("artifact_fault", "s3://artifacts");
    assert_eq!(usable(&site.node.client(&site.app)), ["a"]);
    minio.start();
    site.wait_for(&site.node, &site.release(2, "b"));
    eventually("the fault is over", || site.status(&site.node)["artifact_fault"].is_null());
}

#[test]
fn nodes_poll_https() {
    let mut site = Site::configured();
    let web = WebServer::serving(site.fleet.store.as_ref(), &site.node.pki);
    let ca = json!(site.node.pki.ca_file());
    site.node.set("bundles.store", web.url()).set("bundles.ca", ca).start();
    for (version, key) in [(1, "a"), (2, "b")] {
        site.wait_for(&site.node, &site.release(version, key));
        assert_eq!(usable(&site.node.client(&site.app)), [key]);
    }
}

#[test]
fn a_push_to_one_node_reaches_all_and_can_be_downloaded() {
    let (site, _) = Site::running();
    let mut joined = site.join();
    joined.start();
    let second = site.signed(2, "b");
    assert_mentions(&site.push(&site.operator, &second).succeeds(), &[&second.digest]);
    assert_eq!(usable(&site.node.client(&site.app)), ["b"]);
    site.wait_for(&joined, &second);
    site.push(&site.operator, &second).succeeds();

    let change = site.audited(|record| record["details"]["source"] == "push");
    assert_eq!(change["identity"], *site.operator.identity);
    joined.cli(&["bundle", "download", "--out", "active.tar.gz"]).succeeds();
    assert_eq!(fs::read(joined.path("active.tar.gz")).unwrap(), fs::read(&second.file).unwrap());
    joined.client(&site.app).get("/v1/bundle/active").is_error(403, PROHIBITED);
}

#[test]
fn a_bundle_may_be_pushed_by_whom_it_permits_itself() {
    let mut site = Site::configured();
    site.node.set("bundles.store", Value::Null).start();
    let (first, third) = (site.signed(1, "a"), site.signed(3, "b"));
    assert_mentions(&site.push(&site.app, &first).fails(), &[PROHIBITED]);
    site.push(&site.operator, &first).succeeds();

    let locks_everyone_out = site.fleet.signed(&Fleet::manifest(2, "disabled"), json!({}));
    site.push(&site.operator, &locks_everyone_out).succeeds();
    let unsigned = site.fleet.build(&site.manifest(4), site.policies("b"));
    for (caller, bundle) in
        [(&site.operator, &first), (&site.operator, &unsigned), (&site.app, &third)]
    {
        assert_mentions(&site.push(caller, bundle).fails(), &[PROHIBITED]);
    }
    site.node
        .client(&site.app)
        .send(Method::POST, "/v1/bundle/push", "junk")
        .is_error(403, PROHIBITED);
    site.push(&site.operator, &third).succeeds();
    assert_eq!(usable(&site.node.client(&site.app)), ["b"]);
}

#[test]
fn strangers_who_never_finish_their_pushes_do_not_keep_out_a_rescue() {
    let (site, _) = Site::running();
    let locks_everyone_out = site.fleet.signed(&Fleet::manifest(2, "disabled"), json!({}));
    site.push(&site.operator, &locks_everyone_out).succeeds();
    let stranger = site.node.pki.client();
    let mut frames = Frames::connect(&site.node, &stranger);
    (0..10).for_each(|_| _ = frames.unfinished_request("PUT", "/v1/bundle/push", 0));
    frames.send().unwrap();
    while frames.receive().unwrap().kind != HEADERS {}

    let rescue = site.signed(3, "b");
    let push = |client: Client, endorsed: &Bundle| {
        let endorsement = read_bundle(&endorsed.file).unwrap().endorsement();
        let request = client.request(Method::PUT, "/v1/bundle/push");
        let request = request.header(ENDORSEMENT_HEADER, json!(endorsement).to_string());
        request.body(fs::read(&rescue.file).unwrap()).send().unwrap().status()
    };
    let other_signers = Fleet::create();
    let foreign = other_signers.signed(&site.manifest(3), site.policies("b"));
    assert_eq!(push(site.node.client(&site.operator), &foreign), 403);
    assert_eq!(push(site.node.client(&stranger), &rescue), 403);
    assert_eq!(push(site.node.client(&site.operator), &rescue), 200);
    assert_eq!(usable(&site.node.client(&site.app)), ["b"]);
}

#[test]
fn of_racing_pushes_to_two_nodes_the_highest_version_stands() {
    let (site, _) = Site::running();
    let mut joined = site.join();
    joined.start();
    let bundles = Vec::from_iter((2..=7).map(|version| site.signed(version, "b")));
    std::thread::scope(|scope| {
        for (bundle, node) in bundles.iter().zip([&site.node, &joined].into_iter().cycle()) {
            let client = node.client(&site.operator);
            scope.spawn(move || {
                let reply =
                    client.send(Method::POST, "/v1/bundle/push", fs::read(&bundle.file).unwrap());
                assert!(reply.status == 200 || reply.text.contains("is older than"), "{reply:?}");
            });
        }
    });
    [&site.node, &joined].into_iter().for_each(|node| site.wait_for(node, &bundles[5]));
}

#[test]
fn a_thousand_policies_and_ten_thousand_identities_are_pushed_and_served() {
    let (site, _) = Site::running();
    let mut policies = site.policies("b");
    for n in 0..1000u32 {
        let identity = |m: u32| Identity::of_public_key(&(10 * n + m).to_le_bytes());
        let (allow, identities) =
            ([format!("/v1/key/*/app{n}-*")], Vec::from_iter((0..10).map(identity)));
        policies[format!("app{n}")] = json!({"allow": allow, "identities": identities});
    }
    site.push(&site.operator, &site.fleet.signed(&site.manifest(2), policies)).succeeds();
    assert_eq!(usable(&site.node.client(&site.app)), ["b"]);
    let listed = site.node.root_client().get("/v1/identity/list/").json();
    assert_eq!(listed["identities"].as_array().unwrap().len(), 10_003);
}

#[test]
fn a_review_replays_a_nodes_own_log() {
    let (mut site, first) = Site::running();
    assert_eq!(usable(&site.node.client(&site.app)), ["a"]);
    let next = site.fleet.build(&site.manifest(2), site.policies("b"));
    let mut review =
        site.node.stop().command(&["bundle", "review", "--json", "--audit", "state", "--active"]);
    let review: Value =
        serde_json::from_str(&review.args([first.file, next.file]).succeeds()).unwrap();
    let flipped =
        ["newly_refused", "newly_allowed"].map(|way| &review["traffic"][way]["list"][0]["path"]);
    assert_eq!(flipped, ["/v1/key/generate/a", "/v1/key/generate/b"]);
}
