//! Documents, through the library, since the API shows them only as bundles and blocks.

use kesbox::config::Config;
use kesbox_harness::{Etcd, Fleet, kesbox};
use kesbox_keystore::hsm::Hsm;
use kesbox_keystore::{Document, KeyError, Keystore, LARGEST_DOCUMENT};
use tokio::runtime::Runtime;

use super::*;

fn open(runtime: &Runtime, node: &mut Node) -> Keystore {
    node.set("hsm.env.SOFTHSM2_CONF", json!(node.token.conf()));
    let config = Config::load(&node.config_file()).unwrap();
    let worker = vec![kesbox().get_program().into(), "hsm".into(), "worker".into()];
    let hsm = Hsm::start(config.hsms[0].clone(), worker, &config.state).unwrap();
    runtime.block_on(Keystore::open(&config.store, vec![hsm], config.cache, &config.state)).unwrap()
}

#[test]
fn a_large_document_is_swapped_whole_on_etcd_and_others_hear_of_it() {
    let (etcd, runtime, mut node) = (Etcd::cluster(1), Runtime::new().unwrap(), Node::configured());
    let (one, other) = (open(&runtime, etcd.attach(&mut node).init()), open(&runtime, &mut node));
    runtime.block_on(async {
        let mut changes = other.document_changes();
        assert_eq!(other.document("bundle").await.unwrap(), None);
        let value = Vec::from_iter((0..5 << 20).map(|index: u32| (index % 251) as u8));
        assert_eq!(one.put_document("bundle", None, &value).await.unwrap(), 1);
        tokio::time::timeout(kesbox_harness::PATIENCE, changes.changed()).await.unwrap().unwrap();
        assert!(other.document("bundle").await.unwrap() == Some(Document { revision: 1, value }));

        let put =
            async |store: &Keystore, value| store.put_document("bundle", Some(1), value).await;
        let winner = match tokio::join!(put(&one, b"one"), put(&other, b"two")) {
            (Ok(2), Err(KeyError::Conflict)) => b"one",
            (Err(KeyError::Conflict), Ok(2)) => b"two",
            both => panic!("{both:?}"),
        };
        assert_eq!(one.document("bundle").await.unwrap().unwrap().value, winner);
        assert_eq!(other.document_names("bun").await.unwrap(), ["bundle"]);
        assert!(one.put_document("huge", None, &vec![0; LARGEST_DOCUMENT + 1]).await.is_err());
    });
    let parts = etcd.ctl(&["get", "--prefix", "--keys-only", "kesbox/part/"]).succeeds();
    assert_eq!(parts.split_whitespace().count(), 1, "{parts}");
}

#[test]
fn a_document_that_was_altered_removed_or_put_back_is_never_called_absent() {
    let (runtime, mut node) = (Runtime::new().unwrap(), Node::configured());
    let store = open(&runtime, node.init());
    let rows = Rows::of(&node);
    let without = rows.get("header");
    runtime.block_on(async {
        store.put_document("blocks", None, b"root").await.unwrap();
        let backup = store.survey().await.unwrap().copy;
        let part = rows.paths("part/").remove(0);
        for damage in [Some(b"none".to_vec()), None] {
            rows.set(&part, damage);
            assert!(matches!(store.document("blocks").await, Err(KeyError::Damaged(_))));
        }
        let finding = store.survey().await.unwrap().findings.remove(0);
        assert!(!store.mend(&finding, None, &[b"none".to_vec()]).await.unwrap());
        assert!(store.mend(&finding, Some(&backup), &[]).await.unwrap());
        assert_eq!(store.document("blocks").await.unwrap().unwrap().value, b"root");

        rows.set("header", without);
        assert!(matches!(store.document("blocks").await, Err(KeyError::WentBack(_))));
        assert_eq!(store.document_names("").await.unwrap(), ["blocks"]);
        assert!(store.put_document("other", None, b"").await.is_err());
    });
}

#[test]
fn a_damaged_bundle_is_mended_from_the_nodes_own_copy() {
    let (fleet, mut node) = (Fleet::create(), Node::configured());
    fleet.release(1, &node.root.identity, json!({}));
    wait_until_ready(fleet.attach(&mut node).init().start());
    let rows = Rows::of(node.stop());
    rows.set(&rows.paths("part/")[0], None);
    assert!(node.local(&["store", "check"]).run().stdout.contains("was altered"));
    assert!(node.local(&["store", "mend"]).succeeds().contains("Put back document"));
    wait_until_ready(node.start());
}
