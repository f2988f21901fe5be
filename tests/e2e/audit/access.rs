//! Who could use a key and who did, over a fleet.

use kesbox_harness::{Fleet, assert_mentions, eventually};

use super::*;

/// Two nodes serve `billing`, which is blocked and let in again. Then `reports` takes its place.
struct Story {
    nodes: [Node; 2],
    fleet: Fleet,
    billing: Credentials,
}

impl Story {
    fn told() -> Self {
        let (fleet, mut one) = (Fleet::create(), Node::configured());
        let (mut two, [billing, reports]) = (one.sibling(), [(); 2].map(|()| one.pki.client()));
        let policy = |who: &Credentials, label: &str, rule: &str| json!({"allow": [rule], "identities": [who.identity], "labels": {&who.identity: label}});
        let policies = |key: &str| {
            json!({
                "billing": policy(&billing, "billing-app", &format!("/v1/key/*/{key}")),
                "reports": policy(&reports, "reports-app", &format!("/v1/key/generate/not-{key}")),
            })
        };
        let root = one.root.identity.clone();
        fleet.release(1, &root, policies("cards"));
        fleet.attach(&mut one).init().start();
        two.set("keystore.sqlite.path", json!(one.path("keys.db")));
        // This node does not name the bundles' root.
        fleet
            .attach(&mut two)
            .set("admin.identity", "disabled")
            .local(&["init", "--join"])
            .succeeds();
        two.start();
        let wait_for = |who: &Credentials, status: u16| {
            for node in [&one, &two] {
                let client = node.client(who);
                eventually("the rules hold", || {
                    client.post("/v1/key/generate/cards", json!({})).status == status
                });
            }
        };
        eventually("the key is made", || {
            one.root_client().post("/v1/key/create/cards", json!({})).status == 200
        });
        wait_for(&billing, 200);

        let printed = one.cli(&["identity", "block", &billing.identity]).succeeds();
        let mut manifest = Fleet::manifest(2, &root);
        let unblock: Value =
            serde_saphyr::from_str(&printed[printed.find("unblock:").unwrap()..]).unwrap();
        manifest["unblock"] = unblock["unblock"].clone();
        for node in [&one, &two] {
            let client = node.client(&billing);
            eventually("it is blocked", || client.get("/v1/key/describe/cards").status == 403);
        }
        show_when(&two, &["--changes", "--operation", "block"], 2);
        fleet.publish(&fleet.signed(&manifest, policies("cards"))).succeeds();
        wait_for(&billing, 200);

        let mut last = policies("other");
        last["reports"]["allow"] = json!(["/v1/key/generate/*"]);
        fleet.release(3, &root, last);
        wait_for(&reports, 200);
        one.stop();
        two.stop();
        Self { nodes: [one, two], fleet, billing }
    }
}

/// Checks what `audit access --key cards --json` says of the first node's folder and the second's export.
pub fn assert_tells_the_story(answer: &Value) {
    // Exports are listed first.
    let with_root = &answer["nodes"][1]["node"];
    let of = |label: Value| {
        let grants = answer["could"].as_array().unwrap().iter();
        Value::from_iter(grants.filter(|grant| grant["label"] == label).cloned())
    };
    let billing = of("billing-app".into());
    assert_eq!(columns(&billing, &["ended_by"]), json!([["block"], ["bundle"]]), "{answer}");
    assert_eq!(billing[0]["operations"], json!(["generate", "decrypt", "encrypt", "hmac"]));
    assert!(billing[0]["until"].as_str() < billing[1]["from"].as_str());
    assert_ne!(billing[0]["bundle"], billing[1]["bundle"]);
    assert_mentions(&billing[0]["signers"].to_string(), &["(ann)", "(bob)"]);
    assert_eq!(billing[0]["nodes"].as_array().unwrap().len(), 2);
    let reports = columns(&of("reports-app".into()), &["operations", "until"]);
    assert_eq!(reports, json!([[["generate"], null]]));
    assert_eq!(
        columns(&of(Value::Null), &["policy", "nodes"]),
        json!(vec![json!([null, [with_root]]); 3])
    );

    let mut did = columns(&answer["did"], &["label", "operation", "requests"]);
    did.as_array_mut().unwrap().sort_by_key(Value::to_string);
    assert_eq!(did, json!([["billing-app", "generate", 4], ["reports-app", "generate", 2]]));
    assert_eq!(answer["gaps"], json!([]));
}

#[test]
fn a_block_ends_no_access_on_a_node_that_never_learnt_of_it() {
    let (fleet, mut one) = (Fleet::create(), Node::configured());
    // With a store of its own, it is as good as cut off.
    let (mut two, app) = (one.sibling(), one.pki.client());
    let policies = json!({"app": {"allow": ["/v1/key/*"], "identities": [app.identity]}});
    fleet.release(1, &one.root.identity, policies);
    for node in [&mut one, &mut two] {
        let client = fleet.attach(node).init().start().client(&app);
        eventually("it serves", || client.post("/v1/key/create/k", json!({})).status == 200);
    }
    one.cli(&["identity", "block", &app.identity]).succeeds();
    two.client(&app).generate("k", b"");
    one.stop();
    two.stop().local(&["audit", "export"]).arg("-o").arg(one.path("two.zst")).succeeds();

    let ask = ["--key", "k", "--identity", &app.identity, "state", "two.zst"];
    assert_eq!(columns(&access(&one, &ask)["could"], &["ended_by"]), json!([[null]]));
    assert_eq!(columns(&access(&one, &ask[..5])["could"], &["ended_by"]), json!([["block"]]));
}

#[test]
fn a_fleets_logs_say_who_could_use_a_key_and_who_did() {
    let Story { nodes: [mut one, two], billing, fleet } = Story::told();
    two.local(&["audit", "export"]).arg("-o").arg(one.path("two.zst")).succeeds();
    let ask =
        |args: &[&str]| access(&one, &[&["--key", "cards", "state", "two.zst"], args].concat());
    let answer = ask(&[]);
    assert_tells_the_story(&answer);
    let text = one.local(&["audit", "access", "--key", "cards", "state", "two.zst"]).succeeds();
    assert_mentions(
        &text,
        &["Could use cards", "billing-app", "(root)", "(block)", "(ann)", "Did use"],
    );

    let own = ask(&["--identity", &billing.identity])["could"].take();
    let [blocked, lifted] = [&own[0]["until"], &own[1]["from"]].map(|time| time.as_str().unwrap());
    let meanwhile = ask(&["--since", blocked, "--until", lifted]);
    assert_eq!(
        (columns(&meanwhile["could"], &["policy"]), &meanwhile["did"]),
        (json!([[null]]), &json!([]))
    );
    assert_eq!(
        columns(&ask(&["--operation", "create"])["did"], &["identity"]),
        json!([[one.root.identity]])
    );

    // The block was made on the other node.
    let alone = access(&two, &["--key", "cards", "--identity", &billing.identity]);
    assert_eq!(alone["could"][0]["ended_by"], "block");
    let blocks =
        show(&one, &["--identity", &billing.identity[..12], "--operation", "block", "--changes"]);
    assert_eq!(
        columns(&json!(blocks[..2]), &["action", "outcome"]),
        json!([["block", null], ["block", "done"]])
    );

    let uses = show(&one, &["--operation", "generate", "--status", "200", "state", "two.zst"]);
    let (first, second) = (&uses[0]["node"], &uses[1]["node"]);
    assert_ne!(first, second);
    let expected = ["billing-app", "billing-app", "reports-app"]
        .map(|it| [json!([it, first]), json!([it, second])]);
    assert_eq!(columns(&json!(uses), &["label", "node"]), json!(expected.concat()));

    // The rules in force outlast an archiving, and a second.
    for name in ["1.zst", "2.zst"] {
        one.local(&["audit", "export", "-o", name]).succeeds();
        one.local(&["audit", "archive", name]).succeeds();
        let could = access(&one, &["--key", "cards"])["could"].take();
        let mut could = columns(&could, &["label", "until"]);
        could.as_array_mut().unwrap().sort_by_key(Value::to_string);
        assert_eq!(could, json!([["reports-app", null], [null, null]]));
        one.start().stop();
    }

    let candidate = fleet.build(&Fleet::manifest(4, &one.root.identity), json!({}));
    let mut review = fleet.command(&["bundle", "review", "--json", "--store", &fleet.store]);
    review
        .arg(&candidate.file)
        .arg("--audit")
        .arg(one.path("state"))
        .arg("--audit")
        .arg(one.path("two.zst"));
    assert_eq!(json_lines(&review.succeeds())[0]["traffic"]["nodes"].as_array().unwrap().len(), 2);
}

#[test]
fn a_log_that_was_left_behind_gives_no_access_once_a_later_bundle_is_loaded() {
    let (fleet, mut node) = (Fleet::create(), Node::configured());
    let app = node.pki.client();
    node.policy("app", &["/v1/key/decrypt/*"], &[], &[&app]).init().start().stop();
    std::fs::rename(node.path("state/audit"), node.path("earlier")).unwrap();
    let ask = |node: &Node, paths: &[&str]| {
        let answer = access(node, &[&["--key", "k", "--identity", &app.identity], paths].concat());
        columns(&answer["could"], &["policy", "bundle", "ended_by"])
    };
    assert_eq!(ask(&node, &["earlier"]), json!([["app", null, null]]));

    let bundle = fleet.release(1, &node.root.identity, json!({}));
    fleet.attach(node.set("policy", Value::Null)).start();
    show_when(&node, &["--bundle", &bundle.digest], 2);
    assert_eq!(ask(&node, &["state", "earlier"]), json!([["app", null, "bundle"]]));
}
