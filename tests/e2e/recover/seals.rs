//! Every version must be sealed to the present custodians, and one that is not costs only itself.

use kesbox_harness::{Node, Run, assert_mentions, eventually};
use serde_json::json;

use super::{Custodians, back_up, database, lose_the_token};

const KEY: &str = "path = 'key/live/key'";

fn wait_for_unbacked(node: &Node, versions: u64) {
    eventually("status counts them", || {
        let status = node.root_client().get("/v1/node/status").json();
        status["store"]["versions_in_no_backup"] == versions
    });
}

#[test]
fn a_mend_from_before_the_custodians_seals_what_it_puts_back() {
    let (node, people) = (Node::running(), Custodians::create());
    node.root_client().create_key("key");
    back_up(&node, "unsealed");
    wait_for_unbacked(&node, 0);
    people.appoint(&mut node.local(&["recover", "custodians"])).succeeds();
    wait_for_unbacked(&node, 1);

    database(&node).execute(&format!("UPDATE entries SET value = x'00' WHERE {KEY}"), []).unwrap();
    node.local(&["store", "mend", "unsealed"]).succeeds();
    people.rehearse(&back_up(&node, "sealed"), &[1, 2]).succeeds();
}

#[test]
fn a_version_with_no_seal_is_noticed_and_costs_no_other_version() {
    let (mut node, people) = (Node::running(), Custodians::create());
    let (client, store) = (node.root_client(), database(&node));
    client.create_key("key");
    let unsealed = client.generate("key", b"");
    // The first change of custodians stops after its header.
    let fault = format!(
        "CREATE TRIGGER fault BEFORE INSERT ON entries WHEN new.{KEY} BEGIN SELECT raise(FAIL, 'bad disk'); END"
    );
    store.execute_batch(&fault).unwrap();
    people.appoint(&mut node.local(&["recover", "custodians"])).fails();
    store.execute_batch("DROP TRIGGER fault").unwrap();
    client.post("/v1/key/rotate/key", json!({})).ok();
    let sealed = client.generate("key", b"");

    let backup = node.local(&["backup", "partly"]).run();
    assert_mentions(&backup.stdout, &["not sealed to the present recovery key"]);
    backup.failure();
    node.local(&["store", "mend"]).succeeds();
    people.rehearse(&back_up(&node, "whole"), &[1, 2]).succeeds();

    let mut new = lose_the_token(&mut node);
    let mut recover = people.recover(&node.path("partly"), &new);
    assert_mentions(&recover.arg("--accept-damage").succeeds(), &["version 1 of key"]);
    new.local(&["store", "check"]).succeeds();
    let client = new.start().root_client();
    assert_eq!(client.decrypt("key", &sealed.ciphertext, b"").bytes("plaintext"), sealed.plaintext);
    assert_eq!(client.decrypt("key", &unsealed.ciphertext, b"").status, 400);
    wait_for_unbacked(&new, 2);
}
