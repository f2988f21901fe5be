//! Two HSMs that fail in turn, at random and on each node by itself.

use kesbox_keystore::simulation::Condition::{Down, Hung, Sound};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::calls::{Answer, Ask, DataKey};
use super::world::World;
use super::{ADMIN, APPS, LEASE, SECOND};

const NODES: usize = 2;

#[test]
fn no_call_fails_while_one_hsm_works_and_either_opens_everything_in_the_end() {
    for seed in 0..4 {
        let (mut random, mut world) = (StdRng::seed_from_u64(seed), World::with_standby(NODES));
        let first = world.machines[0].process.as_ref().unwrap();
        let (keystore, standby) =
            (first.node.keystore.clone(), first.node.hsms.handles().remove(1));
        let adding =
            first.runtime.spawn_local(async move { keystore.add_hsm(&standby).await.unwrap() });
        world.pass_until(|_| adding.is_finished());
        world.pass(LEASE);

        let mut samples = Vec::new();
        for round in 0..6 {
            let (loses_standby, how) =
                (random.random(), *[Down, Hung].choose(&mut random).unwrap());
            let cables = Vec::from_iter(world.machines.iter().map(|machine| match loses_standby {
                true => machine.hardware.standby.clone(),
                false => machine.hardware.hsm.clone(),
            }));
            let affected = &cables[..random.random_range(1..=NODES)];
            affected.iter().for_each(|cable| cable.set(how));

            let (name, node) = (format!("key-{round}"), random.random_range(0..affected.len()));
            for change in [Ask::Create, Ask::Rotate] {
                world.done(node, ADMIN, change(name.clone()));
                let Answer::DataKey(key) = world.done(node, APPS[0], Ask::Generate(name.clone()))
                else {
                    panic!("no data key");
                };
                samples.push((name.clone(), key));
            }
            if affected.len() == NODES {
                world.pass_until(|world| (0..NODES).all(|node| missing(world, node) == 2));
            }
            world.pass(LEASE + SECOND);
            restart_and_open(&mut world, random.random_range(0..NODES), &samples);

            affected.iter().for_each(|cable| cable.set(Sound));
            world.pass(3 * SECOND);
            world.pass_until(|world| {
                (0..NODES).all(|node| world.node(node).status(None).faults.is_empty())
            });
        }
        world.machines[0].hardware.hsm.set(Down);
        world.machines[1].hardware.standby.set(Down);
        (0..NODES).for_each(|node| restart_and_open(&mut world, node, &samples));
    }
}

fn missing(world: &World, node: usize) -> u64 {
    world.node(node).status(None).hsm.versions_missing_a_copy
}

#[track_caller]
fn restart_and_open(world: &mut World, node: usize, samples: &[(String, DataKey)]) {
    world.kill(node);
    world.start(node);
    for (name, key) in samples {
        let opened = world.done(node, APPS[0], Ask::Decrypt(name.clone(), key.clone()));
        assert!(matches!(opened, Answer::Plaintext(plaintext) if plaintext == key.plaintext));
    }
}
