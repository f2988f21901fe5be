//! Rotating and replacing signers while two nodes serve, each with its own copy of the trust file.

use std::fs;

use kesbox::bundles::read_trust;
use kesbox_harness::{Fleet, Load, Minio, Node, Run, Signer, eventually};
use kesbox_policy::Role;

use super::office::Office;
use super::*;

#[test]
fn token_signers_rotate_with_no_failed_request() {
    let fleet = Fleet::create();
    let mut cluster = Cluster::configured(&fleet);
    fleet.release(1, &cluster.root(), policies());
    fleet.release(2, &cluster.root(), policies());
    cluster.start();

    for (role, signer) in [(Role::Primary, &fleet.primary), (Role::Secondary, &fleet.secondary)] {
        fleet.rotate(signer).succeeds();
        cluster.distribute_trust();
        prints(&mut fleet.resign(signer), "Re-signed 2 of 2");
        fleet.retire(signer).succeeds();
        cluster.distribute_trust();
        cluster.expect_signature(role, &signer.name, "v2");
    }
    let third = fleet.release(3, &cluster.root(), policies());
    cluster.finish_on(&third);
}

#[test]
#[ignore = "needs conda-forge"]
fn vault_signers_rotate_with_no_failed_request_and_bundles_in_minio() {
    let (mut office, minio) = (Office::open(), Minio::running());
    office.fleet.use_minio(&minio);
    let fleet = &office.fleet;
    let mut cluster = Cluster::configured(fleet);
    let root = cluster.root();
    let release = |version| office.release_with(&Fleet::manifest(version, &root), policies());
    release(1);
    release(2);
    cluster.start();

    for (role, signer) in [(Role::Primary, &fleet.primary), (Role::Secondary, &fleet.secondary)] {
        let admin = office.using(signer, &office.key_admin.token);
        fleet.rotate(&admin).succeeds();
        cluster.distribute_trust();
        refuses(&mut fleet.retire(&admin), "still needed by 2 stored bundle(s)");
        let resigner = office.using(signer, &office.resigner_token(signer));
        prints(&mut fleet.resign(&resigner), "Re-signed 2 of 2");
        fleet.retire(&admin).succeeds();
        cluster.distribute_trust();
        cluster.expect_signature(role, &signer.name, "v2");
    }
    cluster.finish_on(&release(3));
}

#[test]
fn a_signer_who_lost_their_token_is_replaced_with_no_failed_request() {
    let fleet = Fleet::create();
    let mut cluster = Cluster::configured(&fleet);
    let first = fleet.release(1, &cluster.root(), policies());
    cluster.start();
    fs::remove_dir_all(fleet.secondary.token.as_ref().unwrap().objects()).unwrap();
    fs::remove_file(fleet.secondary.file()).unwrap();

    let carol = Signer::with_token("carol-secondary", "carol", "ed25519");
    fleet.trust(&carol).succeeds();
    cluster.distribute_trust();
    fleet.resign(&carol).args(["--replace", Fleet::SECONDARY]).succeeds();
    fleet.command(&["signer", "retire", "--lost", Fleet::SECONDARY]).succeeds();
    cluster.distribute_trust();
    cluster.expect_signature(Role::Secondary, "carol-secondary", "v1");
    cluster.expect_signature(Role::Primary, Fleet::PRIMARY, "v1");
    refuses(cluster.nodes[0].cli(&["bundle", "push"]).arg(&first.file), "unknown signer");

    let second = fleet.build(&Fleet::manifest(2, &cluster.root()), policies());
    fleet.sign(&fleet.primary, &second).succeeds();
    fleet.sign(&carol, &second).args(["--store", &fleet.store]).succeeds();
    fleet.publish(&second).succeeds();
    cluster.finish_on(&second);
}

#[test]
fn a_compromised_key_is_replaced_without_resigning_and_with_no_failed_request() {
    let fleet = Fleet::create();
    let mut cluster = Cluster::configured(&fleet);
    fleet.release(1, &cluster.root(), policies());
    let by_the_old_key = fleet.signed(&Fleet::manifest(9, &cluster.root()), policies());
    cluster.start();

    fleet.rotate(&fleet.primary).succeeds();
    fleet.primary.equip(fleet.command(&["signer", "retire", "--compromised"])).succeeds();
    let second = fleet.release(2, &cluster.root(), policies());
    cluster.distribute_trust();
    for node in &cluster.nodes {
        refuses(node.cli(&["bundle", "push"]).arg(&by_the_old_key.file), "retired key version");
    }
    cluster.finish_on(&second);
}

/// Two nodes on one key store, each under load.
struct Cluster<'a> {
    loads: Vec<Load>,
    nodes: [Node; 2],
    fleet: &'a Fleet,
}

impl<'a> Cluster<'a> {
    fn configured(fleet: &'a Fleet) -> Self {
        let first = Node::configured();
        let store = first.path("keys.db");
        let second = first.sibling();
        let mut nodes = [first, second];
        for node in &mut nodes {
            fs::copy(fleet.trust_file(), node.path("trust.json")).unwrap();
            fleet.attach(node).set("bundles.trust", "trust.json");
            node.set("keystore.sqlite.path", json!(store));
        }
        Self { loads: Vec::new(), nodes, fleet }
    }

    fn root(&self) -> String {
        self.nodes[0].root.identity.clone()
    }

    fn start(&mut self) {
        self.nodes[0].init();
        self.nodes[1].local(&["init", "--join"]).succeeds();
        for (node, key) in self.nodes.iter_mut().zip(["first", "second"]) {
            start_until_ready(node);
            node.root_client().create_key(key);
            self.loads.push(Load::round_trips(node.root_client(), key));
        }
    }

    /// One node at a time, so that for a while the two disagree.
    fn distribute_trust(&self) {
        let digest = read_trust(&self.fleet.trust_file()).unwrap().digest().to_string();
        for node in &self.nodes {
            fs::copy(self.fleet.trust_file(), node.path("next")).unwrap();
            fs::rename(node.path("next"), node.path("trust.json")).unwrap();
            eventually("the node takes the trust file", || status(node)["trust"] == *digest);
            self.loads.iter().for_each(|load| load.wait_for_rounds(5));
        }
    }

    #[track_caller]
    fn expect_signature(&self, role: Role, signer: &str, version: &str) {
        for node in &self.nodes {
            let signature = &status(node)["active"]["signatures"][role as usize];
            assert_eq!([&signature["signer"], &signature["key_version"]], [signer, version]);
        }
    }

    /// Both nodes load `last`, no request has failed, and a restart needs no old key.
    fn finish_on(mut self, last: &Bundle) {
        let is_on_last = |node: &Node| status(node)["active"]["digest"] == *last.digest;
        eventually("both nodes load the bundle", || self.nodes.iter().all(is_on_last));
        self.loads.drain(..).for_each(|load| load.finish().assert_no_failures());
        for node in &mut self.nodes {
            start_until_ready(node.stop());
            assert!(is_on_last(node));
        }
    }
}

fn start_until_ready(node: &mut Node) {
    let client = node.start().root_client();
    eventually("the node is ready", || client.get("/v1/ready").status == 200);
}

fn status(node: &Node) -> Value {
    node.root_client().get("/v1/node/status").json()["bundles"].take()
}
