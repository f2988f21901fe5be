//! The machine and its token vanish at a random moment, under creates and rotations.
//!
//! `KESBOX_VANISHINGS` sets how often, and `KESBOX_SEED` which operations and pauses are drawn.

use std::thread::{scope, sleep};
use std::time::Duration;

use kesbox_harness::{Client, Method};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// Each heir goes on with the same copy, and a fresh store after this many bounds the work.
const ROUNDS_A_STORE: u64 = 10;
const WRITERS: u64 = 3;
const MOST_OPERATIONS: usize = 100;
/// Few enough for writers to race for a name.
const NAMES_A_ROUND: u64 = 6;

#[test]
fn every_ciphertext_that_was_returned_opens_from_the_copy_and_two_shares() {
    let setting = |name, default| std::env::var(name).map_or(default, |n| n.parse().unwrap());
    let (rounds, seed) = (setting("KESBOX_VANISHINGS", 3), setting("KESBOX_SEED", 1));
    let (mut random, mut returned) = (StdRng::seed_from_u64(seed), 0);
    for first in (0..rounds).step_by(ROUNDS_A_STORE as usize) {
        let (copy, mut node) = (tempfile::tempdir().unwrap(), Node::configured());
        let people = Custodians::of(node.set("backup.to", copy.path().to_str()));
        let mut samples = Vec::new();
        node.start();
        for round in first..rounds.min(first + ROUNDS_A_STORE) {
            follows(&node);
            samples.push(sample_after(&node, "create", &format!("key-{round}-0")));
            samples.extend(work_until_killed(&mut node, round, &mut random));

            node = destroy_the_token(&node);
            people.recover(copy.path(), node.set("backup.to", copy.path().to_str())).succeeds();
            node.local(&["store", "check"]).succeeds();
            all_open(node.start(), &samples);
        }
        returned += samples.len();
    }
    eprintln!("KESBOX_SEED={seed}: {rounds} machines vanished, and {returned} ciphertexts opened");
}

fn work_until_killed(node: &mut Node, round: u64, random: &mut StdRng) -> Vec<Sample> {
    scope(|scope| {
        let writers = Vec::from_iter((0..WRITERS).map(|_| {
            let (client, mut random) = (node.root_client(), StdRng::seed_from_u64(random.random()));
            let name = move |_| format!("key-{round}-{}", random.random_range(0..NAMES_A_ROUND));
            let names = (0..MOST_OPERATIONS).map(name);
            scope.spawn(move || {
                Vec::from_iter(names.map_while(|name| change_and_use(&client, name)))
            })
        }));
        sleep(Duration::from_micros(random.random_range(0..700_000)));
        node.kill();
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    })
}

/// `None` once the server is gone.
fn change_and_use(client: &Client, name: String) -> Option<Sample> {
    let call =
        |operation| client.try_send(Method::POST, &format!("/v1/key/{operation}/{name}"), "{}");
    if call("create").ok()?.status != 200 {
        call("rotate").ok()?;
    }
    let reply = call("generate").ok().filter(|reply| reply.status == 200)?;
    let key =
        DataKey { plaintext: reply.bytes("plaintext"), ciphertext: reply.bytes("ciphertext") };
    Some((name, key))
}
