//! Wrong shares, and stores that someone has written to.

use std::fs;

use kesbox_harness::{Node, Run, kesbox};
use serde_json::json;

use super::{Custodians, back_up, database, lose_the_token};
use crate::migrate::Kes;

#[test]
fn too_few_or_wrong_shares_say_what_is_wrong_and_create_nothing() {
    let (old, other, new) = (Node::configured(), Node::configured(), Node::configured());
    let (people, strangers) = (Custodians::of(&old), Custodians::of(&other));
    let backup = back_up(&old, "backup");
    let refusal = |ours: &[usize], theirs: &[usize]| {
        let mut command = new.local(&["recover"]);
        people.present(command.arg("--backup").arg(&backup), ours);
        strangers.present(&mut command, theirs).fails()
    };

    assert!(refusal(&[], &[]).contains("give 2 shares"));
    assert!(refusal(&[1], &[]).contains("2 different shares are needed, and 1 given"));
    assert!(refusal(&[1, 1], &[]).contains("and 1 given"));
    let wrong = refusal(&[1], &[2]);
    assert!(wrong.contains(strangers.share(2).to_str().unwrap()), "{wrong}");
    assert!(wrong.contains("share 2 belongs to recovery key"));

    let no_key = people.rehearse(&backup, &[1]).arg("--share").arg(people.share(2)).fails();
    assert!(no_key.contains("none of the private keys given opens this share"));
    let text = fs::read_to_string(people.share(2)).unwrap();
    fs::write(people.share(2), &text[..text.len() - 60]).unwrap();
    assert!(refusal(&[1, 2], &[]).contains("damaged"));
    assert!(!new.path("keys.db").exists() && !new.path("state").exists());
}

#[test]
fn init_refuses_unusable_custodians_and_never_echoes_a_private_key() {
    let (node, people) = (Node::configured(), Custodians::create());
    let private = fs::read_to_string(people.key(2)).unwrap();
    let public = people.key(2).with_extension("pub");
    let [private, public] = [private.lines().last().unwrap(), public.to_str().unwrap()];
    for (keys, threshold, expected) in [
        (&[public, private][..], "2", "custodian 2"),
        (&[public, "typo.pub"], "2", "neither a file nor a public key"),
        (&[public, public], "2", "the same public key"),
        (&[public], "2", "the threshold is 2"),
    ] {
        let refusal =
            node.local(&["init", "--threshold", threshold]).arg("--custodian").args(keys).fails();
        assert!(refusal.contains(expected) && !refusal.contains("AGE-SECRET"), "{refusal}");
    }
    assert!(!node.path("keys.db").exists() && !node.path("recovery-shares").exists());
}

#[test]
fn a_recovery_key_swapped_into_the_store_gets_nothing_sealed_to_it() {
    let (mut node, intruders) = (Node::configured(), Node::configured());
    let people = Custodians::of(&node);
    Custodians::of(&intruders);
    let header = |node: &Node| -> Vec<u8> {
        let query = "SELECT value FROM entries WHERE path = 'header'";
        database(node).query_row(query, [], |row| row.get(0)).unwrap()
    };
    let public_key = |header: &[u8]| {
        let start = memchr::memmem::find(header, b"\"public_key\":\"").unwrap() + 14;
        start..start + 64
    };
    let (mut ours, theirs) = (header(&node), header(&intruders));
    ours.splice(public_key(&ours), theirs[public_key(&theirs)].iter().copied());

    let client = node.start().root_client();
    client.create_key("before");
    for swapped in [ours, theirs] {
        database(&node)
            .execute("UPDATE entries SET value = ?1 WHERE path = 'header'", [swapped])
            .unwrap();
        assert_eq!(client.post("/v1/key/create/after", json!({})).status, 502);
        let mut rehearsal = kesbox();
        rehearsal.args(["recover", "rehearse", "--store"]).arg(node.config_file());
        assert!(
            people.present(&mut rehearsal, &[1, 2]).fails().contains("belongs to recovery key")
        );
    }
}

#[test]
fn damaged_and_missing_records_are_listed_and_the_rest_can_be_had() {
    let mut old = Node::configured();
    let people = Custodians::of(&old);
    Kes::with_vectors().migrate_to(&old).succeeds();
    let mut new = lose_the_token(old.start());
    let edits = "
        DELETE FROM entries WHERE path = 'key/live/declared';
        UPDATE entries SET value = (SELECT value FROM entries WHERE path = 'key/live/legacy-aes')
            WHERE path = 'key/live/created'";
    database(&old).execute_batch(edits).unwrap();
    let recover = |flags: &[&str]| {
        let mut command = new.local(&["recover"]);
        people.present(command.args(flags).arg("--store").arg(old.config_file()), &[1, 2]).run()
    };

    let refused = recover(&[]);
    assert!(
        refused.stdout.contains("\"declared\"") && refused.stdout.contains("live/created"),
        "{refused:?}"
    );
    assert!(refused.failure().contains("2 of the store's records cannot be recovered"));
    assert!(!new.path("keys.db").exists());

    assert!(recover(&["--accept-damage"]).success().contains("10 keys"));
    let client = new.start().root_client();
    client.generate("legacy-aes", b"");
    for name in ["created", "declared"] {
        assert_eq!(client.post(&format!("/v1/key/generate/{name}"), json!({})).status, 502);
    }
}

#[test]
fn a_damaged_journal_is_reported_and_costs_no_key() {
    let mut old = Node::configured();
    let people = Custodians::of(&old);
    let client = old.start().root_client();
    client.create_key("key");
    client.post("/v1/key/rotate/key", json!({})).ok();
    let key = client.generate("key", b"");
    let mut new = lose_the_token(&mut old);
    let damage = "UPDATE entries SET value = x'00' WHERE path = 'journal/0000000000000002'";
    assert_eq!(database(&old).execute(damage, []), Ok(1));
    let recover = |flags: &[&str]| {
        let mut command = new.local(&["recover"]);
        people.present(command.args(flags).arg("--store").arg(old.config_file()), &[1, 2]).run()
    };

    assert!(recover(&[]).failure().contains("--accept-damage"));
    assert!(recover(&["--accept-damage"]).success().contains("the journal's end is damaged"));
    let opened = new.start().root_client().decrypt("key", &key.ciphertext, b"");
    assert_eq!(opened.bytes("plaintext"), key.plaintext);
    people.rehearse(&super::back_up(&new, "backup"), &[1, 2]).succeeds();
}
