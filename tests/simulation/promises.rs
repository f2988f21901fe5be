//! The times that the manual gives for a fault to bite, to show and to be over.

use std::time::Duration;

use kesbox_keystore::simulation::Condition::{Down, Full, Hung, ReadOnly, Sound};

use super::calls::{Answer, Ask, DataKey};
use super::signers::{Release, Signed};
use super::world::World;
use super::{ADMIN, APPS, LEASE, SECOND};
use crate::gate::{Failure, KeyError, StoreError};

/// A call or two, in the simulation's steps.
const AT_ONCE: Duration = Duration::from_millis(100);

/// Two nodes with the warm key `a`.
fn warm() -> World {
    let mut world = World::running(2);
    world.done(0, ADMIN, Ask::Create("a".into()));
    assert!(serves(&mut world, 0) && serves(&mut world, 1));
    world
}

fn generate() -> Ask {
    Ask::Generate("a".into())
}

fn serves(world: &mut World, node: usize) -> bool {
    world.call(node, APPS[0], generate()).answer().is_some()
}

fn is_ready(world: &mut World, node: usize) -> bool {
    world.call(node, ADMIN, Ask::Ready).answer().is_some()
}

#[test]
fn warm_keys_last_for_the_lease_and_service_returns_within_a_second() {
    for part in ["store", "hsm"] {
        let mut world = warm();
        let hardware = world.machines[1].hardware.clone();
        let cable = if part == "store" { hardware.store.cable } else { hardware.hsm };
        cable.set(Down);
        let lasted = world.pass_until(|world| !serves(world, 1));
        // The lease runs from the last check, and checks are a quarter of a short lease apart.
        assert!(
            lasted > LEASE * 3 / 4 - AT_ONCE && lasted < LEASE + SECOND / 2,
            "{part}: {lasted:?}"
        );
        let refusal = world.call(1, APPS[0], generate());
        assert!(refusal.start.elapsed() < AT_ONCE && !is_ready(&mut world, 1), "{refusal:?}");

        cable.set(Sound);
        let returned = world.pass_until(|world| serves(world, 1) && is_ready(world, 1));
        assert!(returned < SECOND, "{part}: {returned:?}");
    }
}

#[test]
fn a_delete_a_block_and_a_bundle_reach_a_connected_node_at_once() {
    for ask in [Ask::Delete("a".into()), Ask::Block(APPS[0]), Ask::push(Release::new(2, &[]))] {
        let mut world = warm();
        world.done(0, ADMIN, ask);
        assert!(!serves(&mut world, 0));
        assert!(world.pass_until(|world| !serves(world, 1)) < AT_ONCE);
    }
}

#[test]
fn a_node_that_cannot_use_the_latest_bundle_changes_nothing_and_stops_with_its_lease() {
    let mut world = warm();
    world.done(0, ADMIN, Ask::push(Release { signed: Signed::WithNewKey, ..Release::new(2, &[]) }));
    let change = world.call(1, APPS[0], Ask::Delete("a".into()));
    assert!(matches!(change.failure(), Some(Failure::NoRules(_))), "{change:?}");
    assert!(world.pass_until(|world| !serves(world, 1)) < LEASE);
    assert!(matches!(world.call(1, ADMIN, generate()).failure(), Some(Failure::NoRules(_))));
    assert!(!is_ready(&mut world, 1));

    world.done(0, ADMIN, Ask::push(Release::new(3, &APPS)));
    assert!(world.pass_until(|world| serves(world, 1) && is_ready(world, 1)) < AT_ONCE);
}

#[test]
fn a_node_that_wakes_past_its_lease_catches_up_before_it_answers() {
    let mut world = warm();
    world.done(0, ADMIN, Ask::Create("b".into()));
    world.machines[1].is_paused = true;
    world.done(0, ADMIN, Ask::Delete("a".into()));
    world.done(0, ADMIN, Ask::Block(APPS[1]));
    world.pass(LEASE + AT_ONCE);
    let [deleted, blocked, sound] = [(APPS[0], "a"), (APPS[1], "b"), (APPS[0], "b")]
        .map(|(who, name)| world.send(1, who, Ask::Generate(name.into()), Duration::ZERO));
    world.machines[1].is_paused = false;
    world.pass(AT_ONCE);
    assert!(matches!(deleted.failure(), Some(Failure::Key(KeyError::NotFound))), "{deleted:?}");
    assert!(matches!(blocked.failure(), Some(Failure::Prohibited)), "{blocked:?}");
    assert!(sound.answer().is_some(), "{sound:?}");
}

#[test]
fn a_slow_body_does_not_outlast_a_block() {
    let mut world = warm();
    let slow = world.send(0, APPS[0], generate(), SECOND);
    world.pass(AT_ONCE);
    world.done(0, ADMIN, Ask::Block(APPS[0]));
    world.pass(SECOND);
    assert!(matches!(slow.failure(), Some(Failure::Prohibited)), "{slow:?}");
}

#[test]
fn each_fault_of_storage_is_named_within_seven_seconds_and_forgotten_within_three() {
    for (is_store, condition, name) in [
        (true, Hung, "store_hung"),
        (true, Full, "store_full"),
        (true, ReadOnly, "store_read_only"),
        (false, Full, "memory_unwritable"),
    ] {
        let mut world = warm();
        let hardware = world.machines[0].hardware.clone();
        let cable = if is_store { hardware.store.cable } else { hardware.disk.cable };
        let is_named = |world: &mut World| world.node(0).status(None).faults.contains_key(name);
        cable.set(condition);
        assert!(world.pass_until(is_named) <= 7 * SECOND + AT_ONCE, "{name}");
        assert_eq!(serves(&mut world, 0), condition != Hung, "{name}");
        cable.set(Sound);
        assert!(world.pass_until(|world| !is_named(world)) < 3 * SECOND, "{name}");
    }
}

#[test]
fn a_hung_store_keeps_no_request_waiting_once_it_is_known() {
    let mut world = warm();
    world.machines[0].hardware.store.cable.set(Hung);
    world.pass(7 * SECOND);
    let refusal = world.call(0, APPS[0], generate());
    assert!(refusal.start.elapsed() < AT_ONCE);
    let failure = refusal.failure();
    assert!(
        matches!(failure, Some(Failure::Lapsed(KeyError::Store(StoreError::Hung(_))))),
        "{failure:?}"
    );
}

#[test]
fn a_cold_key_with_a_hundred_versions_waits_for_one_unwrap_and_then_gets_the_others() {
    const UNWRAP: Duration = Duration::from_millis(200);
    let mut world = World::running(3);
    let data_key = |world: &mut World| match world.done(0, APPS[0], generate()) {
        Answer::DataKey(key) => key,
        other => panic!("{other:?}"),
    };
    world.done(0, ADMIN, Ask::Create("a".into()));
    let oldest = data_key(&mut world);
    (1..100).for_each(|_| drop(world.done(0, ADMIN, Ask::Rotate("a".into()))));
    let newest = data_key(&mut world);
    assert_eq!((oldest.version, newest.version), (1, 100));
    let opening = |world: &mut World, node, key: &DataKey| {
        let event = world.call(node, APPS[0], Ask::Decrypt("a".into(), key.clone()));
        assert!(matches!(event.answer(), Some(Answer::Plaintext(it)) if *it == key.plaintext));
        event.start.elapsed()
    };

    world.machines[1].hardware.hsm.set_delay(UNWRAP);
    assert!((UNWRAP..2 * UNWRAP).contains(&opening(&mut world, 1, &newest)));
    world.machines[1].hardware.hsm.set_delay(Duration::ZERO);
    world.pass(3 * SECOND);
    world.machines[1].hardware.hsm.set(Down);
    opening(&mut world, 1, &oldest);

    opening(&mut world, 2, &oldest);
}
