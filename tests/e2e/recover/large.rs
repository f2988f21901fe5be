//! The commands that handle a whole store need little memory, and can be interrupted.
//!
//! By default padding makes the store too large to hold within the limit. `KESBOX_KEYS=1000000` gives it that
//! many real keys instead, and `--nocapture` shows each peak.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use kesbox_harness::{Daemon, Node, Run, Signal, assert_mentions, eventually_some, tool};
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::kes_file::{self, KesKey};

use super::{Custodians, back_up, database, destroy_the_token, lose_the_token};
use crate::floods::peak_memory_kib;
use crate::migrate::Kes;

const KEYS_A_MIGRATION: usize = 20_000;

fn add_keys(node: &Node, count: usize) {
    for first in (0..count).step_by(KEYS_A_MIGRATION) {
        let kes = Kes::empty();
        for number in first..count.min(first + KEYS_A_MIGRATION) {
            let (master, hmac) = (MasterKey::generate(Cipher::Aes256), Some(HmacKey::generate()));
            let key = KesKey { master, hmac, created_at: None, created_by: None };
            kes.put(&format!("key-{number:07}"), &kes_file::write(&key));
        }
        assert!(kes.migrate_to(node).stdout(Stdio::null()).status().unwrap().success());
    }
}

fn pad(node: &Node, mebibytes: usize) {
    let fill = "WITH RECURSIVE count(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM count WHERE n < ?)
                INSERT INTO entries SELECT 'used/' || n, zeroblob(65536) FROM count";
    database(node).execute(fill, [mebibytes as i64 * 16]).unwrap();
}

fn write_continuous_copy(node: &mut Node) {
    let (began, client) = (Instant::now(), node.set("backup.to", "copy").start().root_client());
    while client.get("/v1/node/status").json()["copy"]["checked_at"].is_null() {
        assert!(began.elapsed() < Duration::from_hours(1), "{}", node.log());
        std::thread::sleep(Duration::from_millis(200));
    }
    let peak = peak_memory_kib(node) as f64 / 1024.0;
    eprintln!("the server, writing and checking a copy: {peak:.1} MiB, {:.1?}", began.elapsed());
    node.stop();
}

/// It has no deadline, which a full-size run would miss.
fn expect_small(step: &str, command: &mut Command) {
    let (began, mut child) = (Instant::now(), command.stdout(Stdio::null()).spawn().unwrap());
    let (status, mut peak) = (format!("/proc/{}/status", child.id()), 0);
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(&status).unwrap_or_default();
        let now = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        // Until the program has been loaded, the figure is that of this test's own process.
        let now = now.filter(|_| status.starts_with("Name:\tkesbox\n"));
        peak = now.map_or(peak, |now| now.trim().parse().unwrap());
        std::thread::sleep(Duration::from_millis(2));
    }
    eprintln!("{step}: {:.1} MiB, {:.1?}", peak as f64 / 1024.0, began.elapsed());
    assert!(child.wait().unwrap().success(), "{step} failed");
    // An unoptimised program takes some 30 MiB more before it has read anything.
    let limit = if cfg!(debug_assertions) { 96 } else { 64 };
    assert!(peak <= limit << 10, "{step} took {peak} KiB");
}

#[test]
fn whole_store_commands_stay_within_64_mib() {
    let mut node = Node::configured();
    let people = Custodians::of(&node);
    match std::env::var("KESBOX_KEYS") {
        Ok(count) => add_keys(&node, count.parse().unwrap()),
        Err(_) => {
            add_keys(&node, 20);
            pad(&node, 64);
        }
    }
    expect_small("backup", &mut node.local(&["backup", "backup"]));
    expect_small("store check", &mut node.local(&["store", "check"]));
    let (mut joiner, backup) = (node.sibling(), node.path("backup"));
    joiner.set("keystore.sqlite.path", node.path("keys.db").to_str());
    expect_small("init --join", &mut joiner.local(&["init", "--join"]));
    expect_small("store restore", node.sibling().local(&["store", "restore"]).arg(&backup));
    if std::env::var("KESBOX_KEYS").is_ok() {
        write_continuous_copy(&mut node);
        expect_small(
            "recover from the copy",
            &mut people.recover(&node.path("copy"), &node.sibling()),
        );
    }
    let new = destroy_the_token(&node);
    expect_small("recover", &mut people.recover(&backup, &new));
}

#[test]
fn a_backup_that_is_killed_leaves_a_whole_file_or_nothing() {
    let mut node = Node::configured();
    pad(node.init(), 16);
    let folder = node.path("backups");
    fs::create_dir(&folder).unwrap();
    let mut backup = Daemon::start(&mut node.local(&["backup", "backups/file"]));
    let open_files = format!("/proc/{}/fd", backup.pid());
    let is_writing = || {
        let mut files = fs::read_dir(&open_files).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it.starts_with(&folder)))
    };
    while !is_writing() && backup.exit_status().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    backup.end(Signal::SIGKILL);
    for left in fs::read_dir(&folder).unwrap().map(Result::unwrap) {
        assert_eq!(left.file_name(), "file");
        kesbox_keystore::Backup::read(fs::File::open(left.path()).unwrap()).unwrap();
    }
}

#[test]
fn an_interrupted_restore_or_recovery_says_so_and_is_replaced_by_the_next() {
    let mut old = Node::configured();
    let people = Custodians::of(&old);
    let early = back_up(&old, "early");
    add_keys(&old, 3);
    let (late, new) = (back_up(&old, "late"), lose_the_token(old.start()));

    tool("mkfifo").arg(new.path("pipe")).succeeds();
    let mut restore = Daemon::start(&mut new.local(&["store", "restore", "pipe"]));
    let mut writing = fs::OpenOptions::new();
    std::os::unix::fs::OpenOptionsExt::custom_flags(writing.write(true), nix::libc::O_NONBLOCK);
    let _held = eventually_some("it reads the pipe", || writing.open(new.path("pipe")).ok());
    assert_eq!(restore.end(Signal::SIGTERM).code(), Some(143));
    assert_mentions(&restore.log(), &["Interrupted", "the same command"]);

    // This is how the store stands before a recovery's last write.
    people.recover(&late, &new).succeeds();
    fs::remove_dir_all(new.path("state")).unwrap();
    let undo = "UPDATE entries SET path = 'restoring' WHERE path = 'header'";
    database(&new).execute(undo, []).unwrap();
    for command in [&["init", "--join"][..], &["init", "--no-recovery"], &["server"]] {
        assert_mentions(&new.local(command).fails(), &["has not finished", "run it again"]);
    }
    people.recover(&early, &new).succeeds();
    assert_mentions(&new.local(&["store", "check"]).succeeds(), &["sound: 0 keys"]);
}
