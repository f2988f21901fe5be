//! What is recorded, and how it reads back.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use jiff::Timestamp;
use kesbox_policy::Digest;
use serde_json::json;

use super::*;

#[test]
fn a_request_has_the_documented_line_and_zstd_alone_reads_it() {
    let fixture = Fixture::new();
    let digest = Digest::from_bytes([0xab; 32]);
    fixture.run(|_, recorder| {
        let client = Client::new(Some(identity(1)), "::ffff:192.0.2.7".parse().unwrap());
        for bundle in [Some(&digest), None] {
            recorder.record(&RequestRecord {
                door: None,
                key_version: None,
                opened_versions: &[],
                time: SystemTime::UNIX_EPOCH + Duration::new(1_800_000_000, 7_000),
                client: &client,
                known: true,
                method: "PUT",
                path: "/v1/key/generate/k",
                status: 200,
                duration: Duration::from_nanos(12_345),
                rule: "root",
                bundle,
            });
        }
    });
    let text = zstd::decode_all(fs::File::open(fixture.segment(Chain::Requests)).unwrap());
    let text = String::from_utf8(text.unwrap()).unwrap();
    let line = |bundle: &str| {
        format!(
            r#"{{"time":"2027-01-15T08:00:00.000007Z","identity":"{}","address":"192.0.2.7","method":"PUT","path":"/v1/key/generate/k","status":200,"duration_us":12,"rule":"root","policy_bundle_sha256":{bundle}}}"#,
            identity(1)
        )
    };
    let requests: Vec<_> = text.lines().filter(|line| !line.contains("event")).collect();
    assert_eq!(requests, [line(&format!("\"{digest}\"")), line("null")]);
}

#[test]
fn paths_stay_text_and_are_bounded() {
    let mut paths: Vec<String> =
        (0..=0xa0_u8).map(|code| format!("/a{}", char::from(code))).collect();
    paths.extend(["/\",\"status\":200}\n{", "/\u{202e}\u{2028}😀", "/\\u0041"].map(String::from));
    let long = "é".repeat(5000);
    let fixture = Fixture::new();
    fixture.run(|_, recorder| {
        paths.iter().for_each(|path| request(recorder, 1, path, 404));
        request(recorder, 1, &format!("/{long}"), 404);
    });

    paths.push(format!("/{}", &long[..254]));
    assert_eq!(fixture.paths(), paths);
    let mut reader = Reader::open(&[fixture.state()]).unwrap();
    let mut lengths = Vec::new();
    while let Some(entry) = reader.next_entry().unwrap() {
        assert!(
            !entry.line.contains(|c: char| c.is_control() || c == '\u{202e}'),
            "{}",
            entry.line
        );
        lengths.extend(entry.path_length);
    }
    assert_eq!(lengths, [10_001]);
}

#[test]
fn no_record_of_any_core_is_lost_or_repeated() {
    let fixture = Fixture::new();
    fixture.run(|log, _| {
        std::thread::scope(|scope| {
            for core in 0..4 {
                let recorder = log.recorder();
                let paths = (0..5000).map(move |n| format!("/{core}/{n}"));
                scope.spawn(move || paths.for_each(|path| request(&recorder, 1, &path, 200)));
            }
        });
    });
    let paths = fixture.paths();
    assert_eq!((paths.len(), BTreeSet::from_iter(&paths).len()), (20_000, 20_000));
    assert!(fixture.verify().unwrap().chains.iter().all(|chain| chain.unsigned == 0));
}

#[test]
fn records_of_different_cores_and_chains_read_in_order_of_time() {
    let fixture = Fixture::new();
    let log = fixture.try_open().unwrap();
    // With the flusher held up at the first, the rest share one batch a chain.
    let stall = faults::stall(&fixture);
    let recorders = [log.recorder(), log.recorder()];
    request(&recorders[0], 1, "/first", 200);
    eventually("the flusher has taken it", || log.status().recorded == 1);
    let start = SystemTime::now();
    for n in 0..30 {
        let (time, who) = (start + Duration::from_micros(n), if n % 3 == 0 { 100 } else { 1 });
        request_at(time, &recorders[n as usize % 2], who, &format!("/{n}"), 200);
    }
    drop(stall);
    fixture.runtime.block_on(log.shutdown()).unwrap();
    assert_eq!(fixture.paths()[1..], Vec::from_iter((0..30).map(|n| format!("/{n}"))));
}

#[test]
fn a_flood_of_strangers_is_counted_and_pushes_out_nothing_else() {
    let fixture = Fixture::with_smallest_budget();
    fixture.run(|log, recorder| {
        request(recorder, 1, "/before", 200);
        for n in 0..30_000 {
            request(recorder, 100 + n, &random_path(), 403);
        }
        request(recorder, 1, "/refused", 403);
        eventually("all are accounted for", || {
            log.status().recorded + log.status().counted == 30_002
        });
        assert!(log.status().counted > 10_000);
        request(recorder, 100, "/one-more-segment", 403);
        eventually("some are pruned", || {
            request(recorder, 100, "/and-more", 403);
            log.status().pruned_bytes > 0
        });
    });
    assert!(!fixture.events("pruned").is_empty());
    assert!(fixture.events("pruned").iter().all(|pruned| pruned["chain"] != "requests"));
    let paths = fixture.paths();
    assert!(paths.contains(&"/before".into()) && paths.contains(&"/refused".into()));
    fixture.verify().unwrap();
}

#[test]
fn each_identity_has_its_own_ration_of_failures_and_the_rest_are_counted() {
    let fixture = Fixture::new();
    fixture.run(|_, recorder| {
        (0..10_000).for_each(|_| request(recorder, 7, "/missing", 404));
        (0..1000).for_each(|_| request(recorder, 8, "/denied", 403));
    });
    let counts = fixture.events("counted");
    assert!(counts.iter().all(|c| c["identity"] == json!(identity(7)) && c["status"] == 404));
    let counted: u64 = counts.iter().map(|count| count["count"].as_u64().unwrap()).sum();
    let lines = fixture.paths().len() as u64;
    assert!(lines >= 3000 && counted > 0);
    assert_eq!(lines + counted, 11_000);
}

#[test]
fn the_budget_prunes_requests_says_so_and_keeps_changes() {
    let fixture = Fixture::with_smallest_budget();
    fixture.serve("old");
    fixture.run(|log, recorder| fill(log, recorder, 1, 1_500_000));

    let sizes = fixture.audit().path().read_dir().unwrap();
    let size: u64 = sizes.map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
    assert!((500_000..1 << 20).contains(&size), "{size}");
    let of_old = fixture.records().into_iter().filter(|it| it["path"] == "/v1/key/generate/old");
    assert_eq!(Vec::from_iter(of_old.map(|record| record["event"].clone())), ["counted"]);
    assert_eq!(fixture.events("change")[0]["key"], "old");
    let chains = fixture.verify().unwrap().chains;
    assert_eq!([&chains[0].start, &chains[1].start], [&Start::Beginning, &Start::Pruned]);

    let oldest = fixture.audit().segments(Chain::Requests).unwrap()[0];
    fs::remove_file(fixture.audit().segment_path(Chain::Requests, oldest)).unwrap();
    assert_fails(fixture.verify(), "the log does not say it pruned them");
}

#[test]
fn a_change_is_on_the_disk_before_it_is_made_and_its_outcome_follows() {
    let fixture = Fixture::new();
    let changes = ChangeLog::open(&fixture.state()).unwrap();
    let change = |key| Change::new(Action::KeyDelete).key(key).with("versions", [1, 2]);
    fixture.runtime.block_on(async {
        let work = async {
            assert_eq!(fixture.events("change")[0]["details"], json!({"versions": [1, 2]}));
            assert!(fixture.events("outcome").is_empty());
            anyhow::Ok(7)
        };
        assert_eq!(changes.apply(change("a"), work).await.unwrap().unwrap(), 7);
        let failing = async { Err::<(), _>("no such key") };
        assert!(changes.apply(change("b"), failing).await.unwrap().is_err());
        drop(changes.begin(change("c")).await.unwrap());
    });
    eventually("all three have an outcome", || fixture.events("outcome").len() == 3);

    let outcomes = fixture.events("outcome");
    for (index, expected) in ["done", "failed", "interrupted"].into_iter().enumerate() {
        assert_eq!(outcomes[index]["outcome"], expected);
        assert_eq!(outcomes[index]["id"], fixture.events("change")[index]["id"]);
    }
    assert_eq!(outcomes[1]["error"], "no such key");
}

#[test]
fn other_writers_append_changes_beside_the_server_which_signs_them() {
    let fixture = Fixture::new();
    fixture.run(|log, _| {
        let others = [(); 2].map(|()| ChangeLog::open(&fixture.state()).unwrap());
        std::thread::scope(|scope| {
            for changes in [log.changes(), log.changes(), &others[0], &others[1]] {
                scope.spawn(|| (0..10).for_each(|_| fixture.create(changes, "k").unwrap()));
            }
        });
    });
    let changes = &fixture.verify().unwrap().chains[0];
    assert_eq!((changes.records, changes.unsigned), (80, 0));
}

#[test]
fn filters_combine() {
    let fixture = Fixture::new();
    let at = |second| Timestamp::from_second(second).unwrap();
    let clock = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
    fixture.run(|log, recorder| {
        fixture.create(log.changes(), "a").unwrap();
        request_at(clock(10), recorder, 1, "/v1/key/generate/a", 200);
        request_at(clock(20), recorder, 2, "/v1/key/bulk/decrypt/a", 400);
        request_at(clock(30), recorder, 2, "/v1/key/list/a", 200);
        request_at(clock(40), recorder, 100, "/v1/key/generate/aa", 403);
        request_at(clock(50), recorder, 1, "/v1/policy/read/a", 200);
    });
    let chosen = |filter: Filter| {
        let mut found = Vec::new();
        let visit = |entry: &Entry, is_chosen: bool| {
            let name = entry.event.unwrap_or(&entry.time[17..19]);
            found.extend(is_chosen.then(|| name.to_owned()));
            Ok(())
        };
        filter.run(Reader::open(&[fixture.state()]).unwrap(), visit).unwrap();
        found.sort();
        found.join(" ")
    };
    let all = Filter::default;
    assert_eq!(chosen(Filter { key: Some("a".into()), ..all() }), "10 20 change outcome");
    assert_eq!(chosen(Filter { since: Some(at(20)), until: Some(at(40)), ..all() }), "20 30");
    assert_eq!(chosen(Filter { status: Some(400..=499), ..all() }), "20 40");
    assert_eq!(
        chosen(Filter {
            identity: Some(identity(2).to_string()),
            status: Some(200..=200),
            ..all()
        }),
        "30"
    );
    assert_eq!(chosen(Filter { only_changes: true, ..all() }), "change outcome");
}

#[test]
fn lines_read_back_however_they_were_saved() {
    let fixture = Fixture::new();
    fixture.serve("k");
    let lines: Vec<String> = fixture.records().iter().map(Value::to_string).collect();
    let file = [fixture.folder.path().join("lines.jsonl")];
    for text in [lines.join("\n"), format!("\u{feff}{}\r\n\r\n", lines.join("\r\n"))] {
        fs::write(&file[0], text).unwrap();
        assert_eq!(records_in(&file), fixture.records());
    }
    fs::write(&file[0], "\n{\"time\":\"now\"}\n").unwrap();
    assert_fails(Reader::open(&file).unwrap().next_entry(), "lines.jsonl, line 2 is not an audit");
}

#[test]
fn a_slow_subscriber_is_dropped_and_a_quick_one_misses_nothing() {
    let fixture = Fixture::new();
    fixture.run(|log, recorder| {
        let [mut quick, mut slow] = [(); 2].map(|()| Box::pin(log.subscribe().unwrap()));
        for _ in 0..30 {
            (0..1000).for_each(|_| request(recorder, 1, "/v1/status", 200));
            let mut text = Vec::new();
            while memchr::memchr_iter(b'\n', &text).count() < 1000 {
                text.extend(fixture.runtime.block_on(quick.next()).unwrap());
            }
            let line = text.split(|byte| *byte == b'\n').nth(999).unwrap();
            let line: Value = serde_json::from_slice(line).unwrap();
            let request = json!({"ip": "192.0.2.1", "path": "/v1/status", "identity": identity(1)});
            assert_eq!(line["request"], request);
            assert_eq!(line["response"], json!({"code": 200, "time": 42_000}));
        }
        assert!(fixture.runtime.block_on(slow.next()).is_none());
        assert_eq!(log.status().subscribers, 1);
        let others: Vec<_> = std::iter::from_fn(|| log.subscribe()).take(100).collect();
        assert_eq!(others.len(), 31);
    });
}
