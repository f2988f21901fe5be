//! Custodians and recovery where there is a standby HSM.

use std::fs;

use kesbox_harness::{Node, NssToken, Run, Token};
use serde_json::json;

use super::{Custodians, back_up};

#[test]
#[ignore = "needs conda-forge"]
fn a_standby_seals_to_new_custodians_and_a_recovery_sets_up_its_own() {
    let (mut node, nss) = (Node::configured(), NssToken::create());
    node.set("hsm.standby", json!([nss.section()]));
    let (old, new) = (Custodians::of(&node), Custodians::create());
    let client = node.start().root_client();
    client.create_key("before");
    let before = client.generate("before", b"");
    let replace = |node: &Node, by: &Custodians, with: &Custodians| {
        with.appoint(by.present(&mut node.local(&["recover", "custodians"]), &[1, 2])).run()
    };
    replace(&node, &old, &new).success();
    // On a busy machine, a change may not have waited for the standby.
    node.local(&["hsm", "add"]).succeeds();

    fs::remove_dir_all(node.stop().token.objects()).unwrap();
    let client = node.start().root_client();
    client.create_key("after");
    let after = client.generate("after", b"");
    assert!(replace(&node, &new, &old).failure().contains("needs each of the store's HSMs"));
    let backup = back_up(&node, "keys.backup");

    let other = NssToken::create();
    let mut rebuilt = Node::with(node.pki.clone(), Token::create().into(), node.root.clone());
    rebuilt.set("hsm.standby", json!([other.section()]));
    new.recover(&backup, &rebuilt).succeeds();
    fs::remove_dir_all(rebuilt.token.objects()).unwrap();
    let client = rebuilt.start().root_client();
    for (name, key) in [("before", before), ("after", after)] {
        assert_eq!(client.decrypt(name, &key.ciphertext, b"").bytes("plaintext"), key.plaintext);
    }
}
