//! Rotating, deleting, restoring and purging.

use kesbox_harness::b64;

use super::*;

fn on_versions(client: &Client, operation: &str, ids: &[&String]) -> Reply {
    client.post(&format!("/v1/key/{operation}/key"), json!({"versions": ids}))
}

#[test]
fn a_rotation_keeps_old_data_the_cipher_and_the_hmac() {
    let mut node = Node::running();
    let client = node.root_client();
    client.post("/v1/key/import/key", json!({"key": b64([1; 32]), "cipher": "ChaCha20"})).ok();
    let (before, described, mac) =
        (Sample::of(&client, "key"), describe(&client, "key").json(), hmac(&client, "key"));
    // KES leaves no hint of the version in a ciphertext.
    let mut foreign = before.clone();
    foreign.key.ciphertext.clear();
    let outside = MasterKey::from_bytes(Cipher::ChaCha20, &[1; 32]);
    outside.seal(&foreign.key.plaintext, CONTEXT, &mut foreign.key.ciphertext);

    let samples = at_once(8, |_| {
        change(&client, "rotate", "key").ok();
        Sample::of(&client, "key")
    });
    let client = node.restart().root_client();
    assert_eq!(versions(&client, "key", "state"), [&["previous"; 8][..], &["current"]].concat());
    assert_eq!(versions(&client, "key", "algorithm"), ["ChaCha20"; 9]);
    assert_eq!((describe(&client, "key").json(), hmac(&client, "key")), (described, mac));
    all_open(&node, samples.iter().chain([&before, &foreign]));
    change(&client, "rotate", "never").is_error(404, ABSENT);
}

#[test]
fn a_rewrapped_ciphertext_needs_only_the_newest_version() {
    let node = Node::running();
    let client = node.root_client();
    let old = Sample::of_new_key(&client, "key");
    let mac = hmac(&client, "key");
    change(&client, "rotate", "key").ok();
    let body = json!({"ciphertext": b64(&old.key.ciphertext), "context": b64(CONTEXT)});
    let reply = client.post("/v1/key/rewrap/key", body);
    assert_eq!(Vec::from_iter(reply.json().as_object().unwrap().keys()), ["ciphertext"]);
    let mut new = old.clone();
    new.key.ciphertext = reply.bytes("ciphertext");

    let ids = versions(&client, "key", "id");
    delete(&client, "key").ok();
    on_versions(&client, "restore", &[&ids[1]]).ok();
    on_versions(&client, "purge", &[&ids[0]]).ok();
    new.opens(&client);
    old.decrypt(&client).is_error(400, NOT_AUTHENTIC);
    assert_eq!(hmac(&client, "key"), mac);
}

#[test]
fn a_restore_puts_old_versions_beneath_a_fresh_one_and_brings_back_the_hmac_key() {
    let node = Node::running();
    let client = node.root_client();
    let old = Sample::of_new_key(&client, "key");
    let mac = hmac(&client, "key");
    assert_eq!(change(&client, "restore", "key").status, 409);

    delete(&client, "key").ok();
    for reply in [old.decrypt(&client), describe(&client, "key"), delete(&client, "key")] {
        reply.is_error(404, ABSENT);
    }
    assert_eq!(client.get("/v1/key/list/").json()["names"], json!([]));

    let new = Sample::of_new_key(&client, "key");
    assert_eq!(versions(&client, "key", "state"), ["deleted", "current"]);
    old.decrypt(&client).is_error(400, NOT_AUTHENTIC);
    assert_ne!(hmac(&client, "key"), mac);

    change(&client, "restore", "key").ok();
    assert_eq!(versions(&client, "key", "state"), ["previous", "previous", "current"]);
    assert_eq!(hmac(&client, "key"), mac);
    all_open(&node, [&old, &new]);

    // A version that was superseded never encrypts again.
    let ids = versions(&client, "key", "id");
    delete(&client, "key").ok();
    on_versions(&client, "restore", &[&ids[0]]).ok();
    on_versions(&client, "restore", &[&ids[1]]).ok();
    assert_eq!(versions(&client, "key", "state"), ["previous", "previous", "deleted", "current"]);
}

#[test]
fn a_purge_destroys_only_the_deleted_versions_that_it_names() {
    let node = Node::running();
    let client = node.root_client();
    let old = Sample::of_new_key(&client, "key");
    let stored = Rows::of(&node).get("key/live/key").unwrap();
    let record: Value = serde_json::from_slice(&stored[33..]).unwrap();
    let wrapped = record["versions"][0]["secret"]["wrapped"].as_str().unwrap();
    let is_stored =
        || String::from_utf8_lossy(&fs::read(node.path("keys.db")).unwrap()).contains(wrapped);
    delete(&client, "key").ok();
    let new = Sample::of_new_key(&client, "key");
    let ids = versions(&client, "key", "id");

    assert_eq!(on_versions(&client, "purge", &[]).status, 400);
    assert_eq!(on_versions(&client, "purge", &[&ids[0], &ids[1]]).status, 409);
    assert!(is_stored());
    on_versions(&client, "purge", &[&ids[0]]).ok();
    assert!(!is_stored());
    assert_eq!(change(&client, "restore", "key").status, 409);
    old.decrypt(&client).is_error(400, NOT_AUTHENTIC);
    new.opens(&client);

    delete(&client, "key").ok();
    on_versions(&client, "purge", &[&ids[1]]).ok();
    change(&client, "restore", "key").is_error(404, ABSENT);
    client.create_key("key");
    assert_eq!(versions(&client, "key", "state"), ["current"]);
}

#[test]
fn a_migration_may_reuse_a_deleted_name_but_never_undoes_a_delete_or_a_purge() {
    let (node, kes) = (Node::running(), Kes::empty());
    let client = node.root_client();
    let early = Sample::of_new_key(&client, "key");
    let moved = Sample::of_kes_key(&kes, "key");
    kes.migrate_to(&node).fails();
    delete(&client, "key").ok();
    kes.migrate_to(&node).succeeds();
    change(&client, "restore", "key").ok();
    all_open(&node, [&early, &moved]);

    delete(&client, "key").ok();
    kes.migrate_to(&node).succeeds();
    describe(&client, "key").is_error(404, ABSENT);
    on_versions(&client, "purge", &[&versions(&client, "key", "id")[1]]).ok();
    kes.migrate_to(&node).succeeds();
    assert_eq!(versions(&client, "key", "state"), ["deleted"; 2]);
}

#[test]
#[ignore = "needs conda-forge"]
fn minio_reads_every_object_after_a_rotation_and_after_a_mistaken_delete() {
    let node = Node::running();
    let (client, mut minio) = (node.root_client(), Minio::configured());
    minio.use_kms(&[&node], &node.root, "default").start();
    make_encrypted_bucket(&minio);
    let write = |minio: &Minio, name: &str| {
        put_object(minio, name).success();
        assert!(minio.mc(&["stat", &format!("local/data/{name}")]).succeeds().contains("SSE-S3"));
    };

    write(&minio, "first");
    node.cli(&["key", "rotate", "default"]).succeeds();
    write(&minio, "rotated");
    for name in ["first", "rotated"] {
        assert_eq!(get_object(&minio, name).success(), name);
    }

    // MinIO makes another key of that name as it starts. It cannot then read its own settings, so
    // the object under the new key comes from the MinIO that was still running.
    node.cli(&["key", "rm", "default"]).succeeds();
    Minio::configured().use_kms(&[&node], &node.root, "default").start();
    assert_eq!(versions(&client, "default", "state"), ["deleted", "deleted", "current"]);
    write(&minio, "after-the-mistake");
    assert_ne!(get_object(&minio, "first").code, Some(0));

    node.cli(&["key", "restore", "default"]).succeeds();
    minio.stop().start();
    for name in ["first", "rotated", "after-the-mistake"] {
        assert_eq!(get_object(&minio, name).success(), name);
    }
}
