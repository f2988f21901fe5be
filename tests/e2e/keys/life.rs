//! The slips and tricks in a key's life that must neither lose data nor plant a key.

use kesbox_harness::{assert_mentions, b64};

use super::*;

fn import(client: &Client) -> Reply {
    client.post("/v1/key/import/key", json!({"key": b64([1; 32]), "cipher": "AES256"}))
}

fn key(node: &Node, arguments: &[&str]) -> Outcome {
    node.cli(&["key"]).args(arguments).run()
}

fn sealed(sample: &Sample) -> Value {
    json!({"ciphertext": b64(&sample.key.ciphertext), "context": b64(CONTEXT)})
}

#[test]
fn replies_and_the_audit_log_name_the_version_and_its_last_use_outlives_the_node() {
    let mut node = Node::running();
    let client = node.root_client();
    let old = Sample::of_new_key(&client, "key");
    assert_mentions(&key(&node, &["rotate", "key"]).success(), &["Version    2, made 2"]);
    let new = Sample::of(&client, "key");
    let version = |reply: Reply| reply.ok().header("kesbox-key-version").unwrap().to_owned();
    assert_eq!(version(old.decrypt(&client)), "1");
    assert_eq!(version(generate(&client, "key")), "2");
    let both = json!([sealed(&new), sealed(&old)]);
    let opened = client.post("/v1/key/bulk/decrypt/key", both.clone());
    assert_eq!(opened.header("kesbox-opened-versions"), Some("1, 2"));
    assert_eq!(version(client.post("/v1/key/rewrap/key", both)), "2");
    change(&client, "rotate", "key").ok();

    let client = node.restart().root_client();
    let listed = client.get("/v1/key/versions/key").json();
    let is_used = [0, 1, 2].map(|index| listed["versions"][index]["last_used_at"].is_string());
    assert_eq!(is_used, [true, true, false]);
    let log = node.local(&["audit", "show", "--json"]).succeeds();
    let record = |route: &str| log.lines().find(|line| line.contains(route)).unwrap();
    assert_mentions(record("/v1/key/decrypt/"), &[r#""key_version":1,"#]);
    assert_mentions(record("/rewrap/"), &[r#""key_version":2,"opened_versions":[1,2],"#]);
}

#[test]
fn retiring_disables_only_the_named_versions_and_can_be_undone() {
    let node = Node::running();
    let client = node.root_client();
    let (old, mac) = (Sample::of_new_key(&client, "key"), hmac(&client, "key"));
    change(&client, "rotate", "key").ok();
    let (new, ids) = (Sample::of(&client, "key"), versions(&client, "key", "id"));
    for version in ["1", &ids[0]] {
        assert_mentions(&key(&node, &["rm", "key", version]).failure(), &["key retire key"]);
    }
    for others in ["2", "3", "one"] {
        assert_mentions(&key(&node, &["retire", "key", "1", others]).failure(), &["no previous"]);
    }
    all_open(&node, [&old, &new]);

    let printed = key(&node, &["retire", "key", &ids[0]]).success();
    assert_mentions(&printed, &[r#"{"key": "key", "version": 1, "deletion": ""#]);
    old.decrypt(&client).is_error(400, NOT_AUTHENTIC);
    new.opens(&client);
    assert_eq!(hmac(&client, "key"), mac);

    // Undoing a later delete leaves it retired.
    delete(&client, "key").ok();
    change(&client, "restore", "key").ok();
    assert_eq!(versions(&client, "key", "state"), ["deleted", "current"]);
    key(&node, &["restore", "key", "1"]).success();
    assert_eq!(versions(&client, "key", "state"), ["previous", "current"]);
    old.opens(&client);
}

#[test]
fn a_deleted_keys_place_cannot_be_taken_by_a_known_key() {
    let node = Node::running();
    let client = node.root_client();
    import(&client).ok();
    change(&client, "rotate", "key").ok();
    delete(&client, "key").ok();
    assert_eq!(import(&client).status, 409);

    key(&node, &["restore", "key", "1"]).success();
    assert_eq!(generate(&client, "key").header("kesbox-key-version"), Some("3"));
    key(&node, &["rm", "key"]).success();
    key(&node, &["restore", "key", "2"]).success();
    assert_eq!(generate(&client, "key").header("kesbox-key-version"), Some("4"));
}

#[test]
fn a_reused_name_shows_its_new_creator_and_what_can_be_restored() {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.set("policy.app", json!({"allow": ["/v1/key/*"], "identities": [app.identity]}));
    let client = node.init().start().root_client();
    client.create_key("key");
    delete(&client, "key").ok();
    node.client(&app).create_key("key");
    node.wait_for_line("kesbox key restore key");

    let client = node.restart().root_client();
    eventually("status says so", || status(&node)["keys"]["reused"] == json!({"key": [1]}));
    assert_mentions(&node.cli(&["status"]).succeeds(), &["kesbox key restore key"]);
    change(&client, "restore", "key").ok();
    assert_eq!(describe(&client, "key").json()["created_by"], app.identity);
    eventually("status is clear", || status(&node)["keys"]["reused_count"] == 0);
}

#[test]
fn a_declared_key_stays_deleted() {
    let mut node = Node::configured();
    node.set("keys", json!([{"name": "key"}])).init().start();
    delete(&node.root_client(), "key").ok();
    let client =
        node.stop().set("keys", json!([{"name": "key"}, {"name": "later"}])).start().root_client();
    eventually("the last is created", || describe(&client, "later").status == 200);
    assert_eq!(versions(&client, "key", "state"), ["deleted"]);
}

#[test]
fn a_rewrap_needs_the_store_and_reads_it_once_for_all_items() {
    let node = Node::running();
    let client = node.root_client();
    let mut sample = Sample::of_new_key(&client, "key");
    let reads = || node.metric(r#"kesbox_store_calls_total{call="read"}"#);
    let before = reads();
    let moved = client.post("/v1/key/rewrap/key", json!(vec![sealed(&sample); 1000])).json();
    assert!(reads() - before < 500.0);
    sample.key.ciphertext = kesbox_harness::unb64(&moved[999]["ciphertext"]);

    Rows::of(&node).set("header", None);
    sample.opens(&client);
    client.post("/v1/key/rewrap/key", sealed(&sample)).is_error(502, UNREADABLE);
}

#[test]
fn a_purge_cuts_its_version_out_of_what_a_mend_set_aside() {
    let node = Node::running();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    client.create_key("key");
    node.local(&["backup", "first.backup"]).succeeds();
    change(&client, "rotate", "key").ok();
    let ids = versions(&client, "key", "id");
    let mut stored = rows.get("key/live/key").unwrap();
    stored[1] ^= 1;
    rows.set("key/live/key", Some(stored));
    node.local(&["store", "mend", "first.backup"]).fails();
    accept_loss(&node);

    eventually("the loss is accepted", || delete(&client, "key").status == 200);
    key(&node, &["purge", "key", "1"]).success();
    let kept = rows.get(&rows.paths("replaced/")[0]).unwrap();
    assert_eq!(
        ids.iter().map(|id| String::from_utf8_lossy(&kept).contains(id)).collect::<Vec<_>>(),
        [false, true]
    );
}

#[test]
fn a_replaced_hmac_key_never_comes_back() {
    let mut node = Node::running();
    let client = node.root_client();
    let (old, leaked) = (Sample::of_new_key(&client, "key"), hmac(&client, "key"));
    key(&node, &["rotate", "--hmac", "key"]).success();
    let new = hmac(&client, "key");
    assert_ne!(new, leaked);
    change(&client, "rotate", "key").ok();
    key(&node, &["retire", "key", "2"]).success();
    let client = node.restart().root_client();
    assert_eq!(hmac(&client, "key"), new);

    delete(&client, "key").ok();
    key(&node, &["restore", "key", "1"]).success();
    old.opens(&client);
    assert_ne!(hmac(&client, "key"), leaked);
    key(&node, &["restore", "key", "3"]).success();
    assert_eq!(hmac(&client, "key"), new);
}

#[test]
fn rotating_its_successor_to_the_limit_does_not_keep_a_deleted_key_from_being_restored() {
    let node = Node::running();
    let client = node.root_client();
    let old = Sample::of_new_key(&client, "key");
    delete(&client, "key").ok();
    client.create_key("key");
    assert_eq!((0..400).filter(|_| change(&client, "rotate", "key").status == 200).count(), 398);
    key(&node, &["restore", "key"]).success();
    old.opens(&client);
}
