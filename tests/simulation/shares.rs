//! One caller's changes and calls against everyone else's.

use std::rc::Rc;
use std::time::Duration;

use kesbox_policy::{Identity, Rates};

use super::calls::{Ask, Event};
use super::signers::Release;
use super::world::World;
use super::{ADMIN, APPS, SECOND};
use crate::gate::{Failure, KeyError};
use crate::shares::RUNNING;

fn create(name: impl ToString) -> Ask {
    Ask::Create(name.to_string())
}

fn pile_up(world: &mut World, who: Identity, count: usize) -> Vec<Rc<Event>> {
    world.machines[0].hardware.store.cable.set_delay(Duration::from_millis(5));
    (0..count).map(|index| world.send(0, who, create(index), Duration::ZERO)).collect()
}

fn entries_under(world: &World, prefix: &str) -> usize {
    let mut count = 0;
    world.store.tamper(|all| count = all.keys().filter(|path| path.starts_with(prefix)).count());
    count
}

fn succeeded(events: &[Rc<Event>]) -> usize {
    events.iter().filter(|event| event.answer().is_some()).count()
}

#[test]
fn a_block_goes_first_and_no_queued_change_commits_after_it() {
    for blocking_node in [0, 1] {
        let mut world = World::running(2);
        let pile = pile_up(&mut world, APPS[0], 300);
        world.pass_until(|_| succeeded(&pile) >= 5);
        let earlier = entries_under(&world, "key/");
        world.done(blocking_node, ADMIN, Ask::Block(APPS[0]));
        let stored = entries_under(&world, "key/");
        assert!(stored - earlier <= 2 * RUNNING, "from {earlier} to {stored} before the block");

        world.pass_until(|_| pile.iter().all(|event| event.is_over()));
        assert_eq!(succeeded(&pile), stored);
        assert!(
            pile.iter()
                .flat_map(|event| event.failure())
                .all(|why| matches!(why, Failure::Prohibited))
        );
    }
}

#[test]
fn an_identity_has_a_bounded_queue_and_others_wait_only_for_its_running_changes() {
    let mut world = World::running(2);
    let pile = pile_up(&mut world, APPS[0], 1100);
    world.done(0, APPS[1], create("quiet"));
    assert!(succeeded(&pile) <= 2 * RUNNING, "{}", succeeded(&pile));
    let refused = pile.iter().filter(|event| matches!(event.failure(), Some(Failure::Busy(_))));
    assert_eq!(refused.count(), 1100 - 1024);
}

#[test]
fn changes_that_wait_together_share_a_commit_and_each_name_has_one_winner() {
    let mut world = World::running(2);
    let commits = |world: &World| entries_under(world, "journal/");
    let before = commits(&world);
    let pile = pile_up(&mut world, APPS[0], 200);
    world.pass_until(|_| pile.iter().all(|event| event.is_over()));
    assert_eq!(succeeded(&pile), 200);
    assert!((4..40).contains(&(commits(&world) - before)), "{}", commits(&world) - before);

    // Rivals within a group, and on another node, beside names that only one asks for.
    world.machines[1].hardware.store.cable.set_delay(Duration::from_millis(5));
    let mut send = |node, name: String| world.send(node, APPS[0], create(name), Duration::ZERO);
    let rivals =
        Vec::from_iter((0..10).map(|name| [0, 0, 1].map(|node| send(node, format!("r{name}")))));
    let alone = Vec::from_iter((0..20).map(|name| send(name % 2, format!("a{name}"))));
    world.pass_until(|_| rivals.iter().flatten().chain(&alone).all(|event| event.is_over()));
    assert_eq!(succeeded(&alone), 20);
    for rivals in &rivals {
        assert_eq!(succeeded(rivals), 1);
        let mut failures = rivals.iter().flat_map(|event| event.failure());
        assert!(failures.all(|why| matches!(why, Failure::Key(KeyError::AlreadyExists))));
    }
}

#[test]
fn a_change_that_does_nothing_takes_no_lasting_room_and_none_of_the_rate() {
    let mut world = World::running(2);
    let rate = Rates { changes: Some("2/m".to_owned().try_into().unwrap()), requests: None };
    world.done(0, ADMIN, Ask::push(Release { rate, ..Release::new(2, &APPS) }));
    world.done(0, APPS[0], create("a"));
    let size = world.node(0).audit.changes().size();
    for ask in [create("a"), Ask::Import("a".into()), Ask::Delete("missing".into())] {
        assert!(matches!(world.call(0, APPS[0], ask).failure(), Some(Failure::Key(_))));
    }
    assert_eq!(world.node(0).audit.changes().size(), size);

    world.done(0, APPS[0], create("b"));
    let size = world.node(0).audit.changes().size();
    assert!(matches!(world.call(0, APPS[0], create("c")).failure(), Some(Failure::TooOften(..))));
    assert_eq!(world.node(0).audit.changes().size(), size);
    world.done(0, APPS[0], Ask::Generate("a".into()));
    world.done(0, APPS[1], create("d"));
    world.pass(30 * SECOND);
    world.done(0, APPS[0], create("c"));
}

#[test]
fn a_policy_limits_each_of_its_identities_requests() {
    let mut world = World::running(2);
    world.done(0, ADMIN, create("a"));
    let rate = Rates { requests: Some("10/s".to_owned().try_into().unwrap()), changes: None };
    world.done(0, ADMIN, Ask::push(Release { rate, ..Release::new(2, &APPS) }));
    for who in [APPS[0], APPS[1], APPS[0]] {
        let burst =
            [(); 25].map(|()| world.send(0, who, Ask::Generate("a".into()), Duration::ZERO));
        world.pass(SECOND * 11 / 10);
        assert_eq!(succeeded(&burst), 10);
    }
}
