//! The header, without which no key opens.

use kesbox_harness::Fleet;

use super::*;

const MENDED: &str = "Put back the header";

#[test]
fn a_lost_header_is_mended_from_the_nodes_own_copy_and_costs_no_key() {
    let (fleet, mut node, mut stranger) = (Fleet::create(), Node::configured(), Node::configured());
    let rows = Rows::of(fleet.attach(&mut node).init());
    let first = rows.get("header");
    fleet.release(1, &node.root.identity, json!({}));
    wait_until_ready(node.start());
    let sample = Sample::of_new_key(&node.root_client(), "key");
    node.stop();
    let (right, foreign) = (rows.get("header"), Rows::of(stranger.init()).get("header"));
    assert_ne!(first, right);

    let damages: [&dyn Fn(); 6] = [
        &|| rows.set("header", None),
        &|| rows.set("header", Some(b"rubbish".to_vec())),
        &|| rows.set("header", foreign.clone()),
        &|| rows.set("header", first.clone()),
        &|| rows.edit("header", |header| header["revision"] = json!(99)),
        &|| rows.edit("header", |header| header["wrapping"]["canary"] = json!("AA==")),
    ];
    for damage in damages {
        damage();
        let check = node.local(&["store", "check"]).run();
        let said = format!("{}{}", check.stdout, check.stderr);
        assert!(check.code == Some(1) && said.contains("`kesbox store mend` puts"), "{check:?}");
        assert!(node.local(&["store", "mend"]).succeeds().contains(MENDED));
        assert_eq!(rows.get("header"), right);
    }
    all_open(node.start(), [&sample]);
}

#[test]
fn a_backup_mends_the_header_for_a_node_without_a_copy_and_later_keys_stay() {
    let mut node = Node::running();
    node.local(&["backup", "early.backup"]).succeeds();
    let later = Sample::of_new_key(&node.root_client(), "later");
    fs::remove_file(node.stop().path("state/store-seen.db")).unwrap();
    Rows::of(&node).set("header", Some(Vec::new()));

    assert!(node.local(&["store", "mend", "early.backup"]).run().stdout.contains(MENDED));
    node.local(&["init", "--join"]).succeeds();
    all_open(node.start(), [&later]);
}

#[test]
fn a_mend_spares_a_later_header_another_store_and_half_a_restore() {
    let (mut node, mut stranger) = (Node::configured(), Node::configured());
    node.init().local(&["backup", "early.backup"]).succeeds();
    let expect_no_change = |node: &Node| {
        let before = Rows::of(node).get("header");
        node.local(&["store", "mend", "early.backup"]).fails();
        assert_eq!(Rows::of(node).get("header"), before);
    };

    put_file(&node, "keys.db", "whole.db");
    Rows::of(&node).set("header", None);
    Rows::of(&node).set("restoring", Some(b"claim".to_vec()));
    expect_no_change(&node);
    fs::copy(stranger.init().path("keys.db"), node.path("keys.db")).unwrap();
    expect_no_change(&node);

    put_file(&node, "whole.db", "keys.db");
    prepare_rewrap(&mut node, "wrap-2");
    node.local(&["hsm", "rewrap"]).succeeds();
    let rows = Rows::of(&node);
    rows.paths("journal/")[1..].iter().for_each(|path| rows.set(path, None));
    expect_no_change(&node);
}
