//! Random histories of calls and faults. `KESBOX_SEEDS=17..18` repeats one, and a wider range
//! searches further.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kesbox_keystore::Moment;
use kesbox_keystore::simulation::Condition::{self, *};
use kesbox_policy::{DeletedVersion, Identity, Purge, Unblock};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::calls::{Answer, Ask};
use super::invariants::{Breach, Findings, false_claims, judge, may_be_purged};
use super::signers::{Release, Signed};
use super::world::World;
use super::{ADMIN, APPS, LEASE, SECOND, STRANGER};
use crate::gate::{Failure, KeyError};
use crate::shares::RUNNING;

const KEYS: [&str; 2] = ["a", "b"];
const ROUNDS: usize = 100;
/// How soon a fault must show in a node's status.
const NOTICED: Duration = Duration::from_secs(8);

#[test]
fn random_histories_break_no_invariant() {
    let seeds = std::env::var("KESBOX_SEEDS").unwrap_or("0..16".into());
    let (first, end) = seeds.split_once("..").expect("KESBOX_SEEDS is FIRST..END");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let findings = History::run(seed, LEASE);
        let shown = findings.iter().take(3).map(|(breach, how)| format!("\n{breach:?}: {how}"));
        assert!(findings.is_empty(), "seed {seed}:{}", shown.collect::<String>());
    }
}

/// With no lease at the gate, all that is left is the timer that wipes the cache.
#[test]
fn they_find_each_kind_of_stale_allow_when_the_gate_ignores_the_lease() {
    let mut missing = BTreeSet::from([Breach::StaleRules, Breach::StaleBlock, Breach::StaleKey]);
    for seed in 0..64 {
        for (breach, _) in History::run(seed, Duration::from_hours(1000)) {
            missing.remove(&breach);
        }
        if missing.is_empty() {
            return;
        }
    }
    panic!("no history showed {missing:?}");
}

struct History {
    world: World,
    random: StdRng,
    version: u64,
    /// The damaged entries, with what they held and what they hold.
    damage: BTreeMap<String, [Vec<u8>; 2]>,
    /// When each machine last woke, started, or had a part fail or return.
    steady_since: Vec<Moment>,
    findings: Findings,
}

impl History {
    fn run(seed: u64, lease_at_gate: Duration) -> Findings {
        let nodes = 2 + seed as usize % 2;
        let mut history = Self {
            world: World::with_lease_at_gate(nodes, lease_at_gate),
            random: StdRng::seed_from_u64(seed),
            version: 1,
            damage: BTreeMap::new(),
            steady_since: vec![Moment::now(); nodes],
            findings: Findings::new(),
        };
        for name in KEYS {
            history.world.done(0, ADMIN, Ask::Create(name.into()));
        }
        for _ in 0..ROUNDS {
            history.round();
        }
        history.heal();
        history.check_data();
        history.findings.extend(judge(&history.world.events));
        history.findings
    }

    fn round(&mut self) {
        match self.random.random_range(0..20) {
            0..7 => self.change_key(),
            7..10 => self.change_rules(),
            10..14 => self.upset_machine(),
            14 => self.damage_or_repair(),
            15 => self.flood(),
            16 => self.sleep_through_a_change(),
            _ => {}
        }
        self.traffic();
        let pause = *[20, 60, 200, 600, 1500].choose(&mut self.random).unwrap();
        self.world.pass(Duration::from_millis(pause));
        self.check_status();
    }

    /// Paused nodes get their share, which waits for them.
    fn traffic(&mut self) {
        for node in 0..self.world.machines.len() {
            for who in [APPS[0], APPS[1], self.one_of(&[ADMIN, STRANGER])] {
                let name = self.key();
                let known = self.world.events.iter().rev().find_map(|event| match event.answer() {
                    Some(Answer::DataKey(key)) if event.ask.key() == Some(&name) => {
                        Some(key.clone())
                    }
                    _ => None,
                });
                let ask = match known.filter(|_| self.random.random()) {
                    Some(key) if self.random.random_ratio(1, 4) => Ask::Rewrap(name, key),
                    Some(key) => Ask::Decrypt(name, key),
                    None => Ask::Generate(name),
                };
                let delay =
                    if self.random.random_ratio(1, 10) { 2 * LEASE } else { Duration::ZERO };
                self.send(node, who, ask, delay);
            }
        }
    }

    fn change_key(&mut self) {
        let (node, name, who) = (self.node(), self.key(), self.one_of(&[ADMIN, ADMIN, APPS[0]]));
        let asks = [
            Ask::Create,
            Ask::Import,
            Ask::Rotate,
            Ask::RotateHmac,
            Ask::Delete,
            Ask::Restore,
            Ask::Restore,
        ];
        if self.random.random_ratio(1, 6) {
            return self.purge(node, name);
        }
        let ask = match self.random.random_ratio(1, 6) {
            true => Ask::Retire(name, self.random.random_range(1..4)),
            false => self.one_of(&asks)(name),
        };
        self.send(node, who, ask, Duration::ZERO);
    }

    /// Sometimes nobody has signed for it.
    fn purge(&mut self, node: usize, name: String) {
        let Some(Answer::Versions(versions)) = self.wait_for(node, Ask::Versions(name.clone()))
        else {
            return;
        };
        let deleted = versions.iter().filter(|version| version.deleted.is_some());
        let numbers: Vec<_> = deleted.clone().map(|version| version.number.to_string()).collect();
        if self.random.random_ratio(2, 3) {
            let mut release = self.release(&APPS);
            release.manifest.purge.extend(deleted.map(|version| {
                let deletion = version.deleted.as_ref().unwrap().id().to_string();
                Purge::Version(DeletedVersion {
                    key: name.clone(),
                    version: version.number,
                    deletion,
                })
            }));
            self.wait_for(node, Ask::push(release));
        }
        self.send(node, ADMIN, Ask::Purge(name, numbers), Duration::ZERO);
    }

    fn change_rules(&mut self) {
        let ask = self.rule_change();
        let node = self.node();
        self.send(node, ADMIN, ask, Duration::ZERO);
    }

    fn rule_change(&mut self) -> Ask {
        if self.random.random_ratio(1, 4) {
            return Ask::Block(self.one_of(&APPS));
        }
        let apps: Vec<_> = APPS.into_iter().filter(|_| self.random.random_ratio(2, 3)).collect();
        let mut release = self.release(&apps);
        release.signed =
            self.one_of(&[Signed::ByBoth, Signed::ByBoth, Signed::WithNewKey, Signed::ByOne]);
        if release.signed == Signed::ByOne {
            release.apps.push(STRANGER);
        } else if self.random.random() {
            release.manifest.unblock.extend(self.world.events.iter().filter_map(|event| {
                let Some(Answer::Block(block)) = event.answer() else { return None };
                Some(Unblock { identity: block.identity, block: block.block.clone() })
            }));
        }
        Ask::push(release)
    }

    fn upset_machine(&mut self) {
        let (node, choice) = (self.node(), self.random.random_range(0..10));
        let delay = Duration::from_millis(self.random.random_range(0..12));
        let (store, hsm) = (self.one_of(&[Down, Hung, Full, ReadOnly]), self.one_of(&[Down, Hung]));
        self.steady_since[node] = Moment::now();
        let machine = &mut self.world.machines[node];
        match choice {
            0 => machine.is_paused = true,
            1 | 2 => machine.hardware.store.cable.set(store),
            3 => machine.hardware.hsm.set(hsm),
            4 => machine.hardware.disk.cable.set(Full),
            5 => {
                self.world.kill(node);
                // A node that finds its own disk full stops with an error.
                self.world.machines[node].hardware.disk.cable.set(Sound);
                self.world.start(node);
            }
            _ => {
                self.mend_machine(node);
                self.world.machines[node].hardware.store.cable.set_delay(delay);
            }
        }
    }

    /// Requests are waiting when the node wakes, and reach it before its timers fire.
    fn sleep_through_a_change(&mut self) {
        let (sleeper, count) = (self.node(), self.world.machines.len());
        self.world.machines[sleeper].is_paused = true;
        let ask = match self.random.random_range(0..3) {
            0 => Ask::Delete(self.key()),
            1 => Ask::Block(self.one_of(&APPS)),
            _ => self.rule_change(),
        };
        self.wait_for((sleeper + 1) % count, ask);
        self.world.pass(LEASE + SECOND);
        self.traffic();
        (self.world.machines[sleeper].is_paused, self.steady_since[sleeper]) =
            (false, Moment::now());
    }

    fn damage_or_repair(&mut self) {
        if !self.damage.is_empty() {
            return self.repair();
        }
        let (prefix, pick) =
            (self.one_of(&["part/", "part/", "key/"]), self.random.random::<u32>());
        self.world.store.tamper(|entries| {
            let mut found =
                Vec::from_iter(entries.iter_mut().filter(|(path, _)| path.starts_with(prefix)));
            let (path, value) = found.swap_remove(pick as usize % found.len());
            let sound = value.clone();
            value.truncate(sound.len() / 2);
            self.damage.insert(path.clone(), [sound, value.clone()]);
        });
    }

    fn repair(&mut self) {
        self.world.store.tamper(|entries| {
            for (path, [sound, damaged]) in std::mem::take(&mut self.damage) {
                entries
                    .entry(path)
                    .and_modify(|now| *now = if *now == damaged { sound } else { now.clone() });
            }
        });
    }

    /// A sound node serves another caller's change while one application's are piled up.
    fn flood(&mut self) {
        let (node, mark) = (self.node(), self.world.events.len());
        if !self.damage.is_empty()
            || (0..self.world.machines.len()).any(|node| !self.is_sound(node))
        {
            return;
        }
        for index in 0..3 * RUNNING {
            self.send(node, APPS[1], Ask::Create(format!("flood-{mark}-{index}")), Duration::ZERO);
        }
        let quiet = self.world.call(node, ADMIN, Ask::Create(format!("quiet-{mark}")));
        let flood = self.world.events[mark..][..3 * RUNNING].iter();
        let overtakers =
            flood.filter(|event| event.answer().is_some() && event.end < quiet.end).count();
        if overtakers > 2 * RUNNING
            || matches!(quiet.failure(), Some(Failure::Busy(_) | Failure::TooOften(..)))
        {
            self.findings.push((Breach::Starved, format!("{overtakers} went before {quiet:?}")));
        }
    }

    fn check_status(&mut self) {
        for (index, machine) in self.world.machines.iter().enumerate() {
            if machine.is_paused || self.steady_since[index].elapsed() < NOTICED {
                continue;
            }
            let lies = false_claims(self.world.node(index), &machine.hardware);
            self.findings
                .extend(lies.map(|lie| (Breach::FalseStatus, format!("node {index}: {lie}"))));
        }
    }

    /// Mends everything, and gives every node a bundle that it trusts.
    fn heal(&mut self) {
        self.repair();
        (0..self.world.machines.len()).for_each(|node| self.mend_machine(node));
        self.world.pass_until(|world| world.events.iter().all(|event| event.is_over()));
        self.world.pass(2 * SECOND);
        let release = self.release(&APPS);
        self.world.done(0, ADMIN, Ask::push(release));
        self.world.pass(2 * SECOND);
        for node in 0..self.world.machines.len() {
            self.world.done(node, ADMIN, Ask::Ready);
        }
    }

    /// Every data key that was ever returned opens, once its key's versions have been restored.
    fn check_data(&mut self) {
        for name in KEYS {
            while self.world.call(0, ADMIN, Ask::Restore(name.into())).answer().is_some() {}
        }
        let events = self.world.events.clone();
        let mut checks = Vec::new();
        for event in events.iter().filter(|event| !may_be_purged(&events, event)) {
            if let (Ask::Generate(name) | Ask::Rewrap(name, _), Some(Answer::DataKey(key))) =
                (&event.ask, event.answer())
            {
                let (node, ask) = (self.node(), Ask::Decrypt(name.clone(), key.clone()));
                checks.push((event, self.world.send(node, ADMIN, ask, Duration::ZERO)));
            }
        }
        self.world.pass_until(|_| checks.iter().all(|(_, check)| check.is_over()));
        for (event, check) in checks.iter().filter(|(_, check)| check.answer().is_none()) {
            let is_lost = matches!(
                check.failure(),
                Some(Failure::Key(KeyError::NotAuthentic | KeyError::NotFound))
            );
            assert!(is_lost, "a healed node failed: {check:?}");
            self.findings.push((Breach::LostData, format!("{event:?}")));
        }
    }

    fn mend_machine(&mut self, node: usize) {
        let machine = &mut self.world.machines[node];
        let hardware = &machine.hardware;
        for cable in [&hardware.store.cable, &hardware.disk.cable, &hardware.hsm] {
            cable.set(Sound);
        }
        machine.is_paused = false;
    }

    fn is_sound(&self, node: usize) -> bool {
        let machine = &self.world.machines[node];
        let cables =
            [&machine.hardware.store.cable, &machine.hardware.disk.cable, &machine.hardware.hsm];
        !machine.is_paused && cables.map(|cable| cable.condition()) == [Condition::Sound; 3]
    }

    fn send(&mut self, node: usize, who: Identity, ask: Ask, delay: Duration) {
        self.world.send(node, who, ask, delay);
    }

    /// Gives up after a second, as the node may be paused or cut off.
    fn wait_for(&mut self, node: usize, ask: Ask) -> Option<Answer> {
        let event = self.world.send(node, ADMIN, ask, Duration::ZERO);
        self.world.pass_until(|_| event.is_over() || event.start.elapsed() > SECOND);
        event.answer().cloned()
    }

    fn release(&mut self, apps: &[Identity]) -> Release {
        self.version += 1;
        Release::new(self.version, apps)
    }

    fn node(&mut self) -> usize {
        self.random.random_range(0..self.world.machines.len())
    }

    fn key(&mut self) -> String {
        self.one_of(&KEYS).into()
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }
}
