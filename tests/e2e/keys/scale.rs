//! Many keys, through every command that handles all of them.
//!
//! `KESBOX_KEYS=100000` runs it at full size; `--nocapture` shows how long each step takes.

use std::process::Command;
use std::time::Instant;

use kesbox_harness::Etcd;

use super::*;

fn timed<T>(step: &str, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    eprintln!("{step}: {:.2?}", started.elapsed());
    result
}

/// Without the usual deadline, which a full-size run on a busy machine would miss.
fn run(step: &str, command: &mut Command) {
    let output = timed(step, || command.output().unwrap());
    assert!(output.status.success(), "{step}: {}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_key_survives_migrate_backup_restore_and_rewrap() {
    let count = std::env::var("KESBOX_KEYS").map_or(300, |count| count.parse().unwrap());
    let (kes, etcd, mut node) = (Kes::empty(), Etcd::cluster(1), Node::configured());
    let samples: Vec<_> =
        (0..count).map(|n| Sample::of_kes_key(&kes, &format!("k{n:07}"))).collect();
    let expect_all = |node: &mut Node, store: &str| {
        timed(&format!("start on {store}"), || wait_until_ready(node.start()));
        let client = node.root_client();
        let list = || client.request(Method::GET, "/v1/key/list/").header("accept", "*/*").send();
        let listed: Value = timed(&format!("list {store}"), list).unwrap().json().unwrap();
        assert!(listed["names"].as_array().unwrap().iter().eq(samples.iter().map(|s| &s.name)));
        all_open(node, samples.iter().step_by(count / 100 + 1).chain(samples.last()));
        node.stop();
    };
    let rewrap = |node: &mut Node, store: &str, label: &str| {
        prepare_rewrap(node, label);
        run(&format!("rewrap {store}"), &mut node.local(&["hsm", "rewrap"]));
        adopt_next(node, label);
    };

    run("migrate to SQLite", &mut kes.migrate_to(node.init()));
    rewrap(&mut node, "SQLite", "wrap-2");
    expect_all(&mut node, "SQLite");
    run("back up SQLite", &mut node.local(&["backup", "first"]));

    run("restore to etcd", &mut etcd.attach(&mut node).local(&["store", "restore", "first"]));
    rewrap(&mut node, "etcd", "wrap-3");
    expect_all(&mut node, "etcd");
    run("back up etcd", &mut node.local(&["backup", "second"]));

    node.set("keystore", json!({"sqlite": {"path": "again.db"}}));
    run("restore to SQLite", &mut node.local(&["store", "restore", "second"]));
    let sound = node.local(&["store", "check"]).succeeds();
    assert!(sound.contains(&format!("{count} keys with {count} versions")), "{sound}");
}
