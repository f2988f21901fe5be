//! Crashes, damage, a stalled disk and a missing HSM.

use super::*;

/// Holds up every write of requests, as a stalled disk would, until the result is dropped.
pub fn stall(fixture: &Fixture) -> fs::File {
    let head = fs::File::open(fixture.audit().head_path(Chain::Requests)).unwrap();
    head.lock_shared().unwrap();
    head
}

#[test]
fn a_write_torn_at_any_byte_is_discarded_and_noted() {
    let fixture = Fixture::new();
    fixture.serve("first");
    let segment = fixture.segment(Chain::Changes);
    let (restore, before) = (fixture.save(), fs::read(&segment).unwrap().len());
    let changes = ChangeLog::open(&fixture.state()).unwrap();
    let pending = fixture.runtime.block_on(changes.begin(Change::new(Action::Trust))).unwrap();
    std::mem::forget(pending);
    let after = fs::read(&segment).unwrap();

    restore();
    for length in before..after.len() {
        fs::write(&segment, &after[..length]).unwrap();
        assert_eq!(fixture.verify().unwrap().torn_bytes as usize, length - before);
    }
    fixture.serve("second");
    assert_eq!(fixture.events("torn")[0]["discarded_bytes"], after.len() - before - 1);
    assert_eq!(fixture.verify().unwrap().torn_bytes, 0);

    // Written whole, but the crash came before the head file was updated.
    restore();
    fs::write(&segment, &after).unwrap();
    fixture.serve("second");
    assert_eq!(fixture.events("change")[1]["action"], "trust");
    fixture.verify().unwrap();
}

#[test]
fn a_head_file_that_is_segments_behind_catches_up() {
    let fixture = Fixture::with_smallest_budget();
    fixture.serve("first");
    let head = fixture.audit().head_path(Chain::Requests);
    let stale = fs::read(&head).unwrap();
    fixture.run(|log, recorder| fill(log, recorder, 1, 390_000));
    fs::write(&head, stale).unwrap();
    let next = read_batches(&fixture.segment(Chain::Requests)).len();
    assert!(fixture.audit().segments(Chain::Requests).unwrap()[1] > next as u64);

    fixture.serve("second");
    assert_eq!(fixture.paths().len(), 3002);
    fixture.verify().unwrap();
}

#[test]
fn damage_is_not_taken_for_a_crash_or_for_an_empty_log() {
    let fixture = Fixture::new();
    fixture.run(|log, recorder| {
        fixture.create(log.changes(), "k").unwrap();
        request(recorder, 100, "/", 403);
    });
    let restore = fixture.save();
    type Damage = fn(&PathBuf, Vec<u8>) -> std::io::Result<()>;
    let damages: [Damage; 4] = [
        |path, _| fs::remove_file(path),
        |path, _| fs::write(path, ""),
        |path, bytes| fs::write(path, vec![0; bytes.len()]),
        |path, bytes| fs::write(path, &bytes[..bytes.len() / 2]),
    ];
    for chain in Chain::ALL {
        for path in [fixture.audit().head_path(chain), fixture.segment(chain)] {
            for damage in damages {
                restore();
                damage(&path, fs::read(&path).unwrap()).unwrap();
                assert_fails(fixture.try_open(), path.to_str().unwrap());
                assert_fails(fixture.verify(), path.to_str().unwrap());
            }
        }
    }
    fs::rename(fixture.audit().path(), fixture.state().join("evidence")).unwrap();
    fixture.serve("k");
    fixture.verify().unwrap();
}

#[test]
fn starting_reads_only_the_end_of_the_log() {
    let fixture = Fixture::new();
    fixture.serve("first");
    let segment = fixture.segment(Chain::Requests);
    let mut bytes = fs::read(&segment).unwrap();
    bytes[170] ^= 1;
    fs::write(&segment, bytes).unwrap();
    fixture.serve("second");
    assert_fails(fixture.verify(), "byte 0: a batch's records have been changed");
}

#[test]
fn a_log_that_vanishes_stops_the_node_until_it_is_back() {
    let fixture = Fixture::new();
    let aside = fixture.state().join("aside");
    fixture.run(|log, recorder| {
        let pending = fixture.runtime.block_on(log.changes().begin(Change::new(Action::Trust)));
        fs::rename(fixture.audit().path(), &aside).unwrap();
        fixture.runtime.block_on(pending.unwrap().finish(&anyhow::Ok(())));
        request(recorder, 1, "/served", 200);
        eventually("the node refuses", || !log.is_writable());
        assert!(log.status().fault.unwrap().contains("requests.head"));
        let work =
            std::future::poll_fn::<Result<()>, _>(|_| panic!("the change was made unlogged"));
        let refused = log.changes().apply(Change::new(Action::KeyDelete), work);
        assert_fails(fixture.runtime.block_on(refused), "cannot write the audit log");

        fs::rename(&aside, fixture.audit().path()).unwrap();
        eventually("the node serves", || log.is_writable());
        eventually("the outcome is written", || fixture.events("outcome").len() == 1);
    });
    assert_eq!(fixture.paths(), ["/served"]);
    assert_eq!(fixture.events("change").len(), 1);
    fixture.verify().unwrap();
}

#[test]
fn a_running_server_does_not_go_on_from_a_log_that_was_cut_back() {
    let fixture = Fixture::new();
    fixture.serve("first");
    let head = fixture.audit().head_path(Chain::Changes);
    let old = [head, fixture.segment(Chain::Changes)].map(|path| (fs::read(&path).unwrap(), path));
    fixture.run(|log, _| {
        fixture.create(log.changes(), "second").unwrap();
        old.iter().for_each(|(content, path)| fs::write(path, content).unwrap());
        assert_fails(fixture.create(log.changes(), "third"), "replaced or cut back");
    });
}

#[test]
fn a_stalled_disk_takes_bounded_memory_and_loses_nothing() {
    let fixture = Fixture::new();
    let mut sent = 0;
    fixture.run(|log, recorder| {
        let stall = stall(&fixture);
        let mut send = || {
            request(recorder, 1, &random_path(), 200);
            sent += 1;
        };
        while log.is_writable() {
            send();
        }
        // A server that went on regardless would still not grow.
        (0..70_000).for_each(|_| send());
        assert!(log.status().recorded < 55_000);
        // The use of a key that was under way keeps the key's name.
        request(recorder, 1, "/v1/key/hmac/late", 200);
        sent += 1;
        drop(stall);
        eventually("the node serves", || log.is_writable());
    });
    let count = |record: &Value| record["count"].as_u64().or(record.get("path").map(|_| 1));
    assert_eq!(fixture.records().iter().filter_map(count).sum::<u64>(), sent);
    assert!(fixture.paths().contains(&"/v1/key/hmac/late".into()));
}

#[test]
fn a_stalled_disk_stops_a_quiet_node_too() {
    let fixture = Fixture::new();
    fixture.run(|log, recorder| {
        let _stall = stall(&fixture);
        request(recorder, 1, "/only", 200);
        eventually("the node refuses", || !log.is_writable());
        assert_eq!(log.status().fault.unwrap(), "the disk has stalled");
    });
    assert_eq!(fixture.paths(), ["/only"]);
}

#[test]
fn shutdown_says_when_records_are_lost() {
    let fixture = Fixture::new();
    let log = fixture.try_open().unwrap();
    fs::rename(fixture.audit().path(), fixture.state().join("aside")).unwrap();
    request(&log.recorder(), 1, "/served", 200);
    assert_fails(fixture.runtime.block_on(log.shutdown()), "the last requests are missing");
}

#[test]
fn two_servers_cannot_share_a_state_folder() {
    let fixture = Fixture::new();
    fixture.run(|_, _| assert_fails(fixture.try_open(), "another kesbox server is using"));
    fixture.serve("k");
}

#[test]
fn an_outage_delays_checkpoints_and_the_key_may_change() {
    let fixture = Fixture::new();
    let unsigned = |seeds: &[u8]| {
        let keys: Vec<_> = seeds.iter().copied().map(public_key).collect();
        verify(&[fixture.state()], &keys, &[]).map(|verified| verified.chains[1].unsigned)
    };
    fixture.run(|log, recorder| {
        eventually("there is a checkpoint", || log.status().last_checkpoint.is_some());
        fixture.signer.switch_to(None);
        request(recorder, 1, "/during", 200);
        eventually("the outage shows", || log.status().checkpoint_fault.is_some());
        assert!(log.is_writable());
        assert_eq!(unsigned(&[1]).unwrap(), 1);

        fixture.signer.switch_to(Some(2));
        eventually("the outage is over", || log.status().checkpoint_fault.is_none());
        assert_eq!(unsigned(&[1, 2]).unwrap(), 0);
    });
    assert_eq!(unsigned(&[2]).unwrap(), 0);
    assert_fails(unsigned(&[1]), "signed by another key");
}

#[test]
fn an_idle_log_leaves_the_hsm_alone() {
    let fixture = Fixture::new();
    fixture.run(|log, _| {
        eventually("there is a checkpoint", || log.status().last_checkpoint.is_some());
        // Absence has no event to wait for. This is ten intervals.
        std::thread::sleep(10 * fixture.settings.checkpoint_interval);
        assert_eq!(fixture.signer.signatures.load(Relaxed), 1);
    });
}

#[test]
fn a_change_cut_short_by_a_crash_is_closed_once_from_the_store() {
    let fixture = Fixture::new();
    fixture.serve("finished");
    let changes = ChangeLog::open(&fixture.state()).unwrap();
    fixture.runtime.block_on(async {
        let begin = |key| changes.begin(Change::new(Action::KeyRotate).key(key));
        std::mem::forget(begin("crashed").await.unwrap());
        let started = jiff::Timestamp::now();
        std::mem::forget(begin("running").await.unwrap());

        let down = |_| async { Err::<(), _>(anyhow::anyhow!("the store is down")) };
        assert_fails(changes.close_interrupted(started, down).await, "the store is down");
        for _ in 0..2 {
            changes.close_interrupted(started, |key| async move { Ok([key]) }).await.unwrap();
        }
    });
    let outcomes = fixture.events("outcome");
    assert_eq!(outcomes.len(), 2);
    assert_eq!(outcomes[1]["id"], fixture.events("change")[1]["id"]);
    assert_eq!(outcomes[1]["outcome"], "interrupted");
    assert_eq!(outcomes[1]["found"][0], "crashed");
}

#[test]
fn a_change_that_only_a_newer_release_knows_is_closed_too() {
    let fixture = Fixture::new();
    let changes = ChangeLog::open(&fixture.state()).unwrap();
    let change = r#"{"subject": {"id": "1", "action": "key-new", "key": "k"}, "details": {}}"#;
    fixture.runtime.block_on(async {
        std::mem::forget(changes.begin(serde_json::from_str(change).unwrap()).await.unwrap());
        changes
            .close_interrupted(jiff::Timestamp::now(), |key| async move { Ok([key]) })
            .await
            .unwrap();
    });
    assert_eq!(fixture.events("outcome")[0]["action"], "key-new");
}
