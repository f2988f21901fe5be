//! Those who are removed can open the store key of their time, so it must stop counting.

use kesbox_harness::{Node, Run, Token, assert_mentions};
use serde_json::json;

use super::{Custodians, back_up, database, lose_the_token};

type Entries = Vec<(String, Vec<u8>)>;

fn entries(node: &Node) -> Entries {
    let store = database(node);
    let mut query = store.prepare("SELECT path, value FROM entries").unwrap();
    query.query_map([], |row| row.try_into()).unwrap().map(Result::unwrap).collect()
}

fn put_back(node: &Node, entries: &Entries, prefix: &str) {
    let mut store = database(node);
    let writes = store.transaction().unwrap();
    for (path, value) in entries.iter().filter(|(path, _)| path.starts_with(prefix)) {
        writes.execute("REPLACE INTO entries VALUES (?, ?)", (path, value)).unwrap();
    }
    writes.commit().unwrap();
}

fn generate(node: &Node) -> u16 {
    node.root_client().post("/v1/key/generate/key", json!({})).status
}

/// The record is the one that the node last saw in all but its tag.
fn expect_earlier_record_refused(node: &mut Node, earlier: &Entries) {
    let present = entries(node.stop());
    put_back(node, earlier, "key/");
    let check = node.local(&["store", "check"]).run();
    assert_mentions(&check.stdout, &["under a store key that has been replaced"]);
    assert_eq!(generate(node.start()), 502);
    put_back(node, &present, "key/");
    assert_eq!(generate(node), 200);
}

#[test]
fn after_a_change_of_custodians_nothing_under_the_earlier_store_key_is_served() {
    let mut node = Node::configured();
    let (old, new) = (Custodians::of(&node), Custodians::create());
    node.start().root_client().create_key("key");
    let earlier = entries(&node);
    new.appoint(old.present(&mut node.local(&["recover", "custodians"]), &[1, 2])).succeeds();
    expect_earlier_record_refused(&mut node, &earlier);

    // Unlike a store that has merely gone back, this one serves no key at all.
    put_back(&node, &earlier, "");
    assert_eq!(node.root_client().get("/v1/ready").status, 502);
    for _ in ["running", "restarted"] {
        assert_ne!(generate(&node), 200);
        assert_ne!(node.root_client().post("/v1/key/create/later", json!({})).status, 200);
        node.restart();
    }
    assert_mentions(&node.local(&["store", "accept"]).run().stdout, &["earlier custodians"]);
}

#[test]
fn a_rewrap_and_a_recovery_replace_the_store_key_too() {
    let mut node = Node::configured();
    let people = Custodians::of(&node);
    node.set("hsm.next.key", Token::uri("wrap-2"))
        .local(&["hsm", "rewrap", "--prepare"])
        .succeeds();
    node.start().root_client().create_key("key");
    let earlier = entries(&node);
    node.local(&["hsm", "rewrap"]).succeeds();
    expect_earlier_record_refused(&mut node, &earlier);

    let (backup, earlier) = (back_up(&node, "backup"), entries(&node));
    let mut new = lose_the_token(&mut node);
    people.recover(&backup, &new).succeeds();
    expect_earlier_record_refused(new.start(), &earlier);
}

#[test]
fn the_first_releases_shares_recover_its_backup_and_its_upgraded_store() {
    let mut node = Node::configured();
    let people = Custodians::of(node.use_first_release(true));
    let client = node.start().root_client();
    client.create_key("key");
    let (key, before) = (client.generate("key", b""), back_up(&node, "before"));
    let mut replace = node.stop().use_first_release(false).local(&["recover", "custodians"]);
    let refusal = Custodians::create().appoint(people.present(&mut replace, &[1, 2])).fails();
    assert_mentions(&refusal, &["store upgrade"]);
    node.local(&["store", "upgrade"]).succeeds();

    for backup in [before, back_up(&node, "after")] {
        let mut new = Node::configured();
        people.recover(&backup, &new).succeeds();
        let opened = new.start().root_client().decrypt("key", &key.ciphertext, b"");
        assert_eq!(opened.bytes("plaintext"), key.plaintext);
    }
}
