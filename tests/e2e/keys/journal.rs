//! What the store's own journal tells a node that was not there to see.

use super::*;

/// An initialised node that is not running, on the SQLite store of `node`.
fn joined(node: &Node) -> Node {
    let mut other = node.sibling();
    other.set("keystore.sqlite.path", node.path("keys.db").to_str().unwrap());
    other.local(&["init", "--join"]).succeeds();
    other
}

#[test]
fn a_node_that_was_down_or_joins_later_refuses_a_lost_record_until_that_is_accepted() {
    let node = Node::running();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    let [mut was_down, unstarted] = [(); 2].map(|()| joined(&node));
    ["removed", "older"].iter().for_each(|name| client.create_key(name));
    let older = rows.get("key/live/older");
    change(&client, "rotate", "older").ok();
    rows.set("key/live/removed", None);
    rows.set("key/live/older", older);

    assert!(unstarted.local(&["store", "check"]).fails().contains("2 of the store's records"));
    for other in [&mut was_down, &mut joined(&node)] {
        let client = other.start().root_client();
        change(&client, "create", "removed").is_error(502, "failed to create key");
        generate(&client, "older").is_error(502, UNREADABLE);
    }

    accept_loss(&node);
    let mut newcomer = joined(&node);
    newcomer.local(&["store", "check"]).succeeds();
    let client = newcomer.start().root_client();
    describe(&client, "removed").is_error(404, ABSENT);
    generate(&client, "older").ok();
}

#[test]
fn a_gap_is_not_taken_for_the_end_of_the_journal() {
    let node = Node::running();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    let mut was_down = joined(&node);
    let samples = ["hidden", "later"].map(|name| Sample::of_new_key(&client, name));
    rows.set("key/live/hidden", None);
    rows.set(&rows.paths("journal/")[1], None);

    let client = was_down.start().root_client();
    change(&client, "create", "hidden").is_error(502, "failed to create key");
    assert!(accept_loss(&was_down).contains("has a gap after write 0"));
    wait_until_ready(&was_down);
    samples[1].opens(&client);
}

#[test]
fn accepting_does_not_forget_what_a_damaged_record_was() {
    let mut node = Node::running();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    client.create_key("key");
    node.local(&["backup", "old.backup"]).succeeds();
    change(&client, "rotate", "key").ok();
    node.stop();
    rows.edit("key/live/key", |record| record["last_number"] = json!(3));
    let damaged = rows.get("key/live/key");
    node.local(&["store", "accept"]).succeeds();

    assert!(node.local(&["store", "mend", "old.backup"]).fails().contains("1 of the store's"));
    generate(&node.start().root_client(), "key").is_error(502, UNREADABLE);
    // It has the only copy of the second version.
    assert_eq!(rows.get(&rows.paths("replaced/key/live/key/")[0]), damaged);
}

#[test]
fn accepting_a_great_loss_takes_several_journal_entries_and_leaves_none_of_it() {
    let (kes, mut node) = (Kes::empty(), Node::configured());
    (0..300).for_each(|n| drop(Sample::of_kes_key(&kes, &format!("k{n}"))));
    kes.migrate_to(node.init()).succeeds();
    let rows = Rows::of(&node);
    let entries = rows.paths("journal/").len();
    assert_eq!(rows.0.execute("DELETE FROM entries WHERE path LIKE 'key/%'", []), Ok(300));

    accept_loss(&node);
    assert_eq!(rows.paths("journal/").len(), entries + 2);
    joined(&node).local(&["store", "check"]).succeeds();
}
