//! Replacing the custodians of a serving store.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use kesbox_harness::{Load, Node, Run, eventually_some, tool};

use super::{Custodians, back_up, lose_the_token};

#[test]
fn new_custodians_take_over_and_the_old_shares_open_nothing_new() {
    let mut node = Node::configured();
    let (old, new) = (Custodians::of(&node), Custodians::create());
    let client = node.start().root_client();
    client.create_key("before");
    client.create_key("deleted");
    client.delete("/v1/key/delete/deleted").ok();
    let key = client.generate("before", b"");
    let old_backup = back_up(&node, "old");
    let replace = |present: &[usize]| {
        let mut command = node.local(&["recover", "custodians"]);
        new.appoint(old.present(&mut command, present)).run()
    };

    assert!(replace(&[]).failure().contains("give 2 shares"));
    assert!(replace(&[3]).failure().contains("2 different shares are needed"));
    let load = Load::round_trips(node.root_client(), "before");
    load.wait_for_rounds(1);
    assert!(replace(&[2, 3]).success().contains("All 2 keys are sealed"));
    load.finish().assert_no_failures();
    client.create_key("after");
    // This is how an interrupted replacement is finished.
    new.present(&mut node.local(&["recover", "custodians"]), &[1, 2]).succeeds();

    let backup = back_up(&node, "new");
    assert!(old.rehearse(&backup, &[1, 2, 3]).fails().contains("belongs to recovery key"));
    old.rehearse(&old_backup, &[1, 2]).succeeds();
    assert!(node.local(&["audit", "show", "--json"]).succeeds().contains("\"custodians\""));

    let mut rebuilt = lose_the_token(&mut node);
    assert!(new.recover(&backup, &rebuilt).succeeds().contains("3 keys"));
    let opened = rebuilt.start().root_client().decrypt("before", &key.ciphertext, b"");
    assert_eq!(opened.bytes("plaintext"), key.plaintext);
}

#[test]
fn a_store_without_a_recovery_key_can_be_given_one() {
    let (node, people) = (Node::running(), Custodians::create());
    node.root_client().create_key("key");
    let show = node.command(&["recover", "show", "--store", "config.yml"]).fails();
    assert!(show.contains("--no-recovery"));

    people.appoint(&mut node.local(&["recover", "custodians"])).succeeds();
    assert!(people.rehearse(&back_up(&node, "backup"), &[1, 2]).succeeds().contains("1 versions"));
}

#[test]
fn a_snapshot_that_undoes_a_change_of_custodians_says_so() {
    let node = Node::configured();
    let (old, new) = (Custodians::of(&node), Custodians::create());
    fs::copy(node.path("keys.db"), node.path("old.db")).unwrap();
    new.appoint(old.present(&mut node.local(&["recover", "custodians"]), &[1, 2])).succeeds();
    node.local(&["store", "check"]).succeeds();

    fs::rename(node.path("old.db"), node.path("keys.db")).unwrap();
    let shown = node.local(&["store", "accept"]).run();
    assert!(shown.stdout.contains("the change of recovery custodians is missing"), "{shown:?}");
}

#[test]
fn a_replacement_that_was_overtaken_changes_nothing() {
    let node = Node::configured();
    let (old, slow, quick) = (Custodians::of(&node), Custodians::create(), Custodians::create());
    // A pipe holds the command up as the question for a passphrase would.
    let pipe = node.path("pipe");
    tool("mkfifo").arg(&pipe).succeeds();
    let mut overtaken = node.local(&["recover", "custodians", "--identity", "pipe"]);
    slow.appoint(old.present(&mut overtaken, &[1, 2]));

    std::thread::scope(|scope| {
        let refusal = scope.spawn(|| overtaken.fails());
        let mut options = File::options();
        options.write(true).custom_flags(nix::libc::O_NONBLOCK);
        let mut pipe = eventually_some("it reads the pipe", || options.open(&pipe).ok());
        quick.appoint(old.present(&mut node.local(&["recover", "custodians"]), &[1, 2])).succeeds();
        pipe.write_all(&fs::read(old.key(3)).unwrap()).unwrap();
        drop(pipe);
        assert!(refusal.join().unwrap().contains("has just changed the custodians"));
    });
    quick.rehearse(&back_up(&node, "backup"), &[1, 2]).succeeds();
}
