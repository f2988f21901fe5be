//! Kills the server, upgrade, rewrap and migrate at random moments, and fills their disk.
//!
//! `KESBOX_KILLS` sets how often, and `KESBOX_SEED` which operations and pauses are drawn.

use std::collections::BTreeMap;
use std::thread::{scope, sleep};
use std::time::Duration;

use kesbox_harness::{Daemon, Signal, SmallDisk, b64};
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use super::*;

/// A fresh store after this many kills keeps rewraps short enough to be finished now and then.
const KILLS_A_STORE: u64 = 25;
const UPGRADE: &[&str] = &["store", "upgrade"];
const MOST_OPERATIONS: usize = 200;

#[test]
fn nothing_that_was_acknowledged_is_lost() {
    let setting = |name, default| std::env::var(name).map_or(default, |n| n.parse().unwrap());
    let (kills, seed) = (setting("KESBOX_KILLS", 20), setting("KESBOX_SEED", 1));
    eprintln!("KESBOX_SEED={seed}");
    let (mut random, mut tally) = (StdRng::seed_from_u64(seed), Tally::new());
    let stores = kills.div_ceil(KILLS_A_STORE).max(2);
    for store in 0..stores {
        let mut site = Site::new(store % 2 == 1);
        for round in 0..(kills + store) / stores {
            site.crash(round, &mut random, &mut tally);
        }
        site.check_everything();
    }
    eprintln!("{tally:#?}");
    assert_eq!(tally["kills"], kills as usize);
    assert!(tally["acknowledged"] >= kills as usize);
}

type Tally = BTreeMap<&'static str, usize>;

struct Site {
    node: Node,
    disk: SmallDisk,
    /// A new one for each run of migrate, so that it is killed while it writes.
    sources: Vec<Kes>,
    migrating: Vec<Sample>,
    keys: BTreeMap<String, Promise>,
    /// The number in the label of `hsm.next`.
    next_key: usize,
    is_upgraded: bool,
}

/// What the server has acknowledged about one name.
#[derive(Default)]
struct Promise {
    versions: usize,
    /// `None` while a delete or a restore has had no answer.
    is_live: Option<bool>,
    samples: Vec<Sample>,
    /// Whether version 1 may be retired.
    has_retired: bool,
    is_checked: bool,
}

impl Site {
    /// On a disk that it shares with the store, a full audit log stops most writes early.
    fn new(is_state_on_disk: bool) -> Self {
        let mut node = Node::configured();
        let disk = SmallDisk::attach(&mut node, 16);
        node.set("keystore.sqlite.path", "disk/keys.db");
        node.set("state", if is_state_on_disk { "disk/state" } else { "state" });
        // Every store begins in format 1, with enough records for an upgrade to be killed midway.
        node.use_first_release(true).init().use_first_release(false);
        prepare_rewrap(&mut node, "wrap-2");
        let (sources, migrating, keys) = Default::default();
        let mut site =
            Self { node, disk, sources, migrating, keys, next_key: 2, is_upgraded: false };
        site.new_migration().succeeds();
        site.node.start();
        site
    }

    fn crash(&mut self, round: u64, random: &mut StdRng, tally: &mut Tally) {
        let mut count = |what, amount| *tally.entry(what).or_default() += amount;
        let (what, command) = match round % 3 {
            0 => ("", None),
            1 if !self.is_upgraded => {
                ("kills of a running upgrade", Some(self.node.local(UPGRADE)))
            }
            1 => ("kills of a running rewrap", Some(self.node.local(&["hsm", "rewrap"]))),
            _ => ("kills of a running migrate", Some(self.new_migration())),
        };
        let mut beside = command.map(|mut command| Daemon::start(&mut command));
        let spare = random.random_ratio(1, 4).then(|| random.random_range(0..64 << 10));
        let longest = if round % 3 == 1 && !self.is_upgraded { 200_000 } else { 600_000 };
        let (pause, is_upgraded) =
            (Duration::from_micros(random.random_range(0..longest)), self.is_upgraded);
        let (client, keys) = (self.node.root_client(), &mut self.keys);
        let mut own_random = StdRng::seed_from_u64(random.random());
        // The first is certain to be acknowledged, however slow the machine.
        operate(&client, keys, is_upgraded, &mut own_random).unwrap();

        let mut has_ended = false;
        let answers = scope(|scope| {
            let worker = scope.spawn(move || {
                let answers = (0..MOST_OPERATIONS)
                    .map(|_| operate(&client, keys, is_upgraded, &mut own_random));
                Vec::from_iter(answers.take_while(|answer| *answer != Err(Unanswered::Gone)))
            });
            sleep(pause / 2);
            spare.inspect(|&spare| self.disk.fill(spare));
            sleep(pause / 2);
            self.node.kill();
            if let Some(beside) = &mut beside {
                let status = beside.end(Signal::SIGKILL);
                count(what, usize::from(status.code().is_none()));
                has_ended = status.success();
                assert!(status.code() != Some(1) || spare.is_some(), "{}", beside.log());
            }
            worker.join().unwrap()
        });
        let refused = answers.iter().filter(|answer| answer.is_err()).count();
        assert!(refused == 0 || spare.is_some(), "{}", self.node.log());
        count("kills", 1);
        count("acknowledged", 1 + answers.len() - refused);
        count("refused on a full disk", refused);
        count("full disks", usize::from(spare.is_some()));

        if has_ended && round % 3 == 1 && spare.is_none() && self.is_upgraded {
            self.retire_old_key();
        }
        self.node.start();
        spare.inspect(|_| self.disk.clear());
        wait_until_ready(&self.node);
        count(
            "restarts in mid-rewrap",
            usize::from(status(&self.node)["hsm"]["rewrapping"] == true),
        );
        count(
            "restarts with the store key half replaced",
            usize::from(status(&self.node)["store"]["accepts_earlier_key"] == true),
        );
        self.check_promises();
        if round == 4 {
            self.upgrade();
        }
        if round % 9 == 7 {
            self.finish_rewrap();
        }
    }

    fn check_promises(&mut self) {
        let client = self.node.root_client();
        for (name, promise) in self.keys.iter_mut().filter(|(_, promise)| !promise.is_checked) {
            let states = versions(&client, name, "state");
            assert!(states.len() >= promise.versions, "{name} lost a version");
            let is_live = states.iter().any(|state| state == "current");
            assert_eq!(*promise.is_live.get_or_insert(is_live), is_live, "{name}");
            if is_live && std::mem::take(&mut promise.has_retired) {
                let reply =
                    client.post(&format!("/v1/key/restore/{name}"), json!({"versions": ["1"]}));
                assert_eq!(reply.status == 200, states[0] == "deleted", "{name}: {reply:?}");
            }
            for sample in &promise.samples {
                match is_live {
                    true => sample.opens(&client),
                    false => sample.decrypt(&client).is_error(404, ABSENT),
                }
            }
            promise.is_checked = true;
        }
    }

    fn check_everything(&mut self) {
        for kes in &self.sources {
            self.migrate(kes).succeeds();
        }
        self.finish_rewrap();
        self.node.local(&["store", "check"]).succeeds();
        let client = self.node.root_client();
        for (name, promise) in &mut self.keys {
            if promise.is_live == Some(false) {
                change(&client, "restore", name).ok();
            }
            (promise.is_live, promise.is_checked) = (Some(true), false);
        }
        self.check_promises();
        all_open(&self.node, &self.migrating);
    }

    fn upgrade(&mut self) {
        self.node.local(UPGRADE).succeeds();
        self.is_upgraded = true;
    }

    fn finish_rewrap(&mut self) {
        self.upgrade();
        self.node.stop().local(&["hsm", "rewrap"]).succeeds();
        self.retire_old_key();
        wait_until_ready(self.node.start());
    }

    /// From here on, whatever still needed the old key would be lost.
    fn retire_old_key(&mut self) {
        adopt_next(&mut self.node, &format!("wrap-{}", self.next_key));
        self.next_key += 1;
        prepare_rewrap(&mut self.node, &format!("wrap-{}", self.next_key));
    }

    fn new_migration(&mut self) -> std::process::Command {
        let kes = Kes::empty();
        // The command does not start in KES's folder, so the path must be absolute.
        let config = json!({"keystore": {"fs": {"path": kes.path("keys")}}});
        fs::write(kes.path("kes.yml"), config.to_string()).unwrap();
        let names = (self.migrating.len()..).take(150).map(|n| format!("kes-{n}"));
        self.migrating.extend(names.map(|name| Sample::of_kes_key(&kes, &name)));
        self.sources.push(kes);
        self.migrate(self.sources.last().unwrap())
    }

    fn migrate(&self, kes: &Kes) -> std::process::Command {
        let mut command = self.node.command(&["migrate", "--to", "config.yml", "--from"]);
        command.arg(kes.path("kes.yml"));
        command
    }
}

#[derive(Debug, PartialEq)]
enum Unanswered {
    Refused,
    Gone,
}

/// Makes one change, and then one data key if the key is live.
fn operate(
    client: &Client,
    keys: &mut BTreeMap<String, Promise>,
    is_upgraded: bool,
    random: &mut StdRng,
) -> Result<(), Unanswered> {
    let send = |method, operation: &str, name: &str, body: String| {
        let reply = client.try_send(method, &format!("/v1/key/{operation}/{name}"), body);
        let reply = reply.map_err(|_| Unanswered::Gone)?;
        assert!([200, 502, 503].contains(&reply.status), "{operation} {name}: {reply:?}");
        (reply.status == 200).then_some(reply).ok_or(Unanswered::Refused)
    };
    let known = keys.iter().filter_map(|(name, promise)| Some((name.clone(), promise.is_live?)));
    let (operation, name) = match (random.random_range(0..6), known.choose(random)) {
        (0, _) | (_, None) => ("create", format!("key-{:016x}", random.random::<u64>())),
        (_, Some((name, false))) => ("restore", name),
        (1, Some((name, true))) => ("delete", name),
        (2, Some((name, true))) if is_upgraded => ("rotate-hmac", name),
        (3, Some((name, true))) if keys[&name].versions > 1 && !keys[&name].has_retired => {
            ("retire", name)
        }
        (_, Some((name, true))) => ("rotate", name),
    };
    if let Some(promise) = keys.get_mut(&name) {
        (promise.is_checked, promise.is_live) =
            (false, (!["delete", "restore"].contains(&operation)).then_some(true));
        promise.has_retired |= operation == "retire";
    }
    let method = if operation == "delete" { Method::DELETE } else { Method::POST };
    let body = if operation == "retire" { r#"{"versions": ["1"]}"# } else { "" };
    send(method, operation, &name, body.into())?;

    let promise = keys.entry(name.clone()).or_default();
    promise.versions += usize::from(["create", "rotate", "rotate-hmac"].contains(&operation));
    promise.is_live = Some(operation != "delete");
    if operation != "delete" {
        let body = json!({"context": b64(CONTEXT)}).to_string();
        let reply = send(Method::POST, "generate", &name, body)?;
        let (plaintext, ciphertext) = (reply.bytes("plaintext"), reply.bytes("ciphertext"));
        promise.samples.push(Sample { name, key: DataKey { plaintext, ciphertext } });
    }
    Ok(())
}
