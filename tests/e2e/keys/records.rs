//! Stored records: who wins a race, and what happens when the store is not what it should be.

use kesbox_harness::b64;

use super::*;

#[test]
fn one_of_racing_creates_wins_and_survives_kill_9() {
    let mut node = Node::running();
    let client = node.root_client();
    let replies = at_once(32, |racer| {
        let body = json!({"key": b64([racer as u8; 32]), "cipher": "AES256"});
        client.post("/v1/key/import/prize", body)
    });
    let (won, lost): (Vec<_>, Vec<_>) = (0..32).partition(|&racer| replies[racer].status == 200);
    assert_eq!(won.len(), 1);
    lost.iter().for_each(|&racer| replies[racer].is_error(400, "key already exists"));

    let mut ciphertext = Vec::new();
    MasterKey::from_bytes(Cipher::Aes256, &[won[0] as u8; 32]).seal(b"won", b"", &mut ciphertext);
    let client = node.kill().start().root_client();
    assert_eq!(client.decrypt("prize", &ciphertext, b"").bytes("plaintext"), b"won");
    assert_eq!(versions(&client, "prize", "state"), ["current"]);
}

#[test]
fn a_record_that_was_altered_moved_or_removed_is_refused_and_never_called_absent() {
    let mut node = Node::running();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    let live = |name: &str| format!("key/live/{name}");
    let names = ["owner", "order", "wrapped", "cut", "swapped", "removed", "older", "undeleted"];
    let samples = names.map(|name| Sample::of_new_key(&client, name));
    let sound = Sample::of_new_key(&client, "sound");
    let before = ["older", "undeleted"].map(|name| rows.get(&live(name)));
    change(&client, "rotate", "order").ok();
    change(&client, "rotate", "older").ok();
    delete(&client, "undeleted").ok();
    node.local(&["backup", "good.backup"]).succeeds();
    node.stop();

    rows.edit(&live("owner"), |record| record["versions"][0]["info"]["created_by"] = json!("me"));
    rows.edit(&live("order"), |record| record["versions"].as_array_mut().unwrap().reverse());
    rows.edit(&live("wrapped"), |record| {
        record["versions"][0]["secret"]["wrapped"] = json!("AA==")
    });
    rows.set(&live("cut"), Some(Vec::new()));
    rows.set(&live("swapped"), rows.get(&live("sound")));
    rows.set(&live("copy"), rows.get(&live("sound")));
    rows.set(&live("removed"), None);
    let [older, undeleted] = before;
    rows.set(&live("older"), older);
    rows.set(&live("undeleted"), undeleted);
    rows.set("key/deleted/undeleted", None);

    let client = node.start().root_client();
    for name in names.iter().chain(&["copy"]) {
        generate(&client, name).is_error(502, UNREADABLE);
        describe(&client, name).is_error(502, UNREADABLE);
        change(&client, "create", name).is_error(502, "failed to create key");
        delete(&client, name).is_error(502, "failed to delete key");
    }
    sound.opens(&client);
    describe(&client, "never").is_error(404, ABSENT);

    rows.set(&live("copy"), None);
    let check = node.local(&["store", "check"]).run();
    assert!(names.iter().all(|name| check.stdout.contains(name)), "{check:?}");
    assert!(check.failure().contains("8 of the store's records are refused"));

    assert!(node.local(&["store", "mend", "good.backup"]).succeeds().contains("store is sound"));
    describe(&client, "undeleted").is_error(404, ABSENT);
    change(&client, "restore", "undeleted").ok();
    all_open(&node, &samples);
}

/// Makes writes to the node's memory fail for the paths that match `pattern`.
fn break_memory(node: &Node, pattern: &str) -> Rows {
    let memory = Rows::in_file(node, "state/store-seen.db");
    let trigger = format!(
        "CREATE TRIGGER fault BEFORE INSERT ON entries WHEN new.path GLOB '{pattern}'
         BEGIN SELECT raise(FAIL, 'bad disk'); END"
    );
    memory.0.execute_batch(&trigger).unwrap();
    memory
}

#[test]
fn no_key_is_called_absent_while_the_nodes_memory_cannot_be_written() {
    let node = Node::running();
    let client = node.root_client();
    let sound = Sample::of_new_key(&client, "sound");
    let memory = break_memory(&node, "*");
    Sample::of_new_key(&client, "lost");
    Rows::of(&node).set("key/live/lost", None);

    node.wait_for_line("is no longer served");
    let expect_refusal = || {
        generate(&client, "lost").is_error(502, UNREADABLE);
        change(&client, "create", "lost").is_error(502, "failed to create key");
    };
    expect_refusal();
    describe(&client, "never").is_error(502, UNREADABLE);
    describe(&client, "sound").ok();
    sound.opens(&client);

    memory.0.execute_batch("DROP TRIGGER fault").unwrap();
    describe(&client, "never").is_error(404, ABSENT);
    assert!(memory.get("edit/key/lost").is_some());
    expect_refusal();
}

#[test]
fn a_header_that_cannot_be_remembered_stops_no_create() {
    let mut node = Node::configured();
    node.init();
    break_memory(&node, "header")
        .0
        .execute_batch("DELETE FROM entries WHERE path = 'header'")
        .unwrap();
    let client = node.start().root_client();
    node.wait_for_line("bad disk");
    client.create_key("first");
    client.create_key("second");
    describe(&client, "never").is_error(404, ABSENT);
}

#[test]
fn a_store_that_vanishes_or_is_swapped_is_an_outage_until_it_returns() {
    let mut node = Node::running();
    let cold = Sample::of_new_key(&node.root_client(), "cold");
    let client = restart_cold(&mut node).root_client();
    let warm = Sample::of_new_key(&client, "warm");
    // It has the same wrapping key.
    let mut other = node.sibling();
    other.init();

    let expect_outage = || {
        warm.opens(&client);
        cold.decrypt(&client).is_error(502, UNREADABLE);
        describe(&client, "never").is_error(502, UNREADABLE);
        change(&client, "create", "never").is_error(502, "failed to create key");
        client.get("/v1/key/list/").is_error(502, "failed to list keys");
        assert_eq!(client.get("/v1/ready").status, 502);
    };
    fs::rename(node.path("keys.db"), node.path("aside.db")).unwrap();
    expect_outage();
    assert!(!node.path("keys.db").exists());
    fs::copy(other.path("keys.db"), node.path("keys.db")).unwrap();
    expect_outage();

    put_file(&node, "aside.db", "keys.db");
    cold.opens(&client);
    wait_until_ready(&node);
}

#[test]
fn the_server_and_init_refuse_parts_that_do_not_belong_together() {
    let mut node = Node::configured();
    let refusal = |node: &Node, args: &[&str], reason: &str| {
        let error = node.local(args).fails();
        assert!(error.contains(reason), "{args:?}: {error}");
    };
    refusal(&node, &["store", "check"], "there is no key store");
    node.init();
    refusal(&node, &["init", "--no-recovery"], "--join");
    refusal(&node, &["init", "--join"], "joined a key store already");

    fs::rename(node.path("keys.db"), node.path("aside.db")).unwrap();
    refusal(&node, &["server"], "there is no key store");
    refusal(&node, &["init", "--no-recovery"], "has used a key store before");
    assert!(!node.path("keys.db").exists());

    let mut stranger = Node::configured();
    fs::copy(stranger.init().path("keys.db"), node.path("keys.db")).unwrap();
    refusal(&node, &["server"], "but this node belongs to");
    put_file(&node, "aside.db", "keys.db");

    let own_token = node.token.conf();
    node.env("SOFTHSM2_CONF", stranger.token.conf());
    refusal(&node, &["server"], "does not hold this store's wrapping key");
    node.env("SOFTHSM2_CONF", own_token);

    Rows::of(&node).edit("header", |header| header["revision"] = json!(7));
    refusal(&node, &["server"], "\"header\" was altered");
    put_file(&node, "aside.db", "keys.db");

    fs::write(node.path("state/store-seen.db"), "Not what it was. ".repeat(100)).unwrap();
    refusal(&node, &["server"], "store-seen.db");
    fs::remove_file(node.path("state/store-seen.db")).unwrap();
    refusal(&node, &["server"], "kesbox init --join");
    node.local(&["init", "--join"]).succeeds();
    node.start().root_client().create_key("works");
}
