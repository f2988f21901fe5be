//! What is left when the budget prunes requests, and what readers say of it.

use std::collections::BTreeMap;

use super::*;
use crate::format::batch::Kind;
use crate::format::event::Folded;
use crate::format::remnant::Text;
use crate::read::entry::Entry;
use crate::tidy::tally::Tally;
use crate::write::appender::Appender;

const USE: &str = "/v1/key/decrypt/secret";

fn upgraded() -> Fixture {
    Fixture { is_upgraded: true, ..Fixture::with_smallest_budget() }
}

/// How many requests the records stand for, by identity and by whether they are counts.
fn totals(paths: &[PathBuf]) -> BTreeMap<(u32, bool), u64> {
    let (mut reader, mut totals) = (Reader::open(paths).unwrap(), BTreeMap::new());
    let names = BTreeMap::from_iter((0..10).map(|who| (identity(who).to_string(), who)));
    while let Some(entry) = reader.next_entry().unwrap() {
        if entry.requests() > 0 {
            let who = names[entry.identity.unwrap()];
            *totals.entry((who, !entry.is_request())).or_default() += entry.requests();
        }
    }
    totals
}

fn losses(paths: &[PathBuf]) -> Vec<Loss> {
    let gaps = Reader::open(paths).unwrap().gaps().to_vec();
    gaps.iter().filter(|gap| gap.chain == Chain::Requests).map(|gap| gap.event).collect()
}

fn did(paths: &[PathBuf]) -> Vec<(Identity, u64)> {
    let (key, operations) = ("secret".into(), vec![]);
    let question = Question { key, since: None, until: None, identity: None, operations };
    question.answer(paths).unwrap().did.iter().map(|it| (it.identity, it.requests)).collect()
}

#[test]
fn a_flood_costs_only_its_own_detail_and_every_request_is_told_once() {
    let fixture = upgraded();
    fixture.run(|log, recorder| {
        for _ in 0..3 {
            (0..50).for_each(|_| request(recorder, 2, USE, 200));
            request(recorder, 1, USE, 200);
            fill(log, recorder, 1, 1_040_000);
        }
    });
    let (state, export) = ([fixture.state()], [fixture.export("all", None).0]);
    for paths in [&state, &export] {
        let totals = totals(paths);
        assert_eq!((totals[&(2, false)], totals.get(&(2, true))), (150, None));
        assert_eq!(totals[&(1, false)] + totals[&(1, true)], 24_003);
        assert!(totals[&(1, true)] > 15_000);
        let mut expected = [(identity(1), 3), (identity(2), 150)];
        expected.sort();
        assert_eq!(did(paths), expected);
        assert_eq!(losses(paths), [Loss::CountsOnly]);
        let verified = verify(paths, &[public_key(1)], &[]).unwrap();
        assert!(verified.chains.iter().all(|chain| chain.unsigned == 0));
    }
    assert!(fixture.audit().size(Chain::Changes) < 30_000);

    // The counts are signed like any change.
    let mut batches = read_batches(&export[0]);
    batches.remove(batches.iter().position(|(header, _)| header.holds_counts()).unwrap());
    write_batches(&export[0], &batches);
    assert!(verify(&export, &[public_key(1)], &[]).is_err());
}

#[test]
fn counts_fill_what_exports_lack_and_repeat_nothing_in_silence() {
    let fixture = upgraded();
    let (mut exports, mut cursor) = (Vec::new(), None);
    let mut export = |name: &str| {
        let (path, exported) = fixture.export(name, cursor.as_ref());
        cursor = Some(exported.cursor);
        exports.push(path);
        exports.clone()
    };
    for round in 0..4 {
        fixture.run(|log, recorder| {
            request(recorder, 2, USE, 200);
            fill(log, recorder, 1, 390_000);
        });
        export(&round.to_string());
    }
    fixture.run(|_, recorder| request(recorder, 2, USE, 200));
    let whole = export("whole");
    assert_eq!(totals(&whole), [((1, false), 12_000), ((2, false), 5)].into());
    assert_eq!(losses(&whole), []);

    fixture.run(|log, recorder| {
        request(recorder, 2, USE, 200);
        fill(log, recorder, 1, 1_300_000);
    });
    let broken = export("late");
    assert_eq!(losses(&broken), [Loss::CountsOnly]);
    // Only a fold that an export holds a part of is told twice, and the gap says so.
    let overlaps = Reader::open(&broken).unwrap().gaps().iter().any(|gap| gap.overlaps);
    let [(who, uses)] = did(&broken)[..] else { panic!("{:?}", did(&broken)) };
    assert!(who == identity(2) && (uses == 6 || (overlaps && (7..=8).contains(&uses))), "{uses}");
    // Without an export between them, neither lines nor counts tell of some requests.
    assert!(losses(&[whole[0].clone(), whole[2].clone()]).contains(&Loss::Gap));
}

#[test]
fn a_feed_that_fell_behind_gets_the_gap_and_what_is_left() {
    let fixture = upgraded();
    fixture.serve("k");
    let mut feed = Feed::open(&fixture.state(), None, None).unwrap();
    let mut drain = || {
        let mut records = Vec::<Value>::new();
        let mut keep = |_: &Entry, json: &[u8]| {
            records.push(serde_json::from_slice(json)?);
            Ok(())
        };
        while feed.round(&mut keep).unwrap() {}
        records
    };
    assert_eq!(drain().len(), 5);
    fixture.run(|log, recorder| {
        request(recorder, 2, USE, 200);
        fill(log, recorder, 1, 1_300_000);
    });
    let records = drain();
    assert_eq!(records[0]["event"], "counts_only");
    assert_eq!(records.iter().filter(|it| it["path"] == USE && it["event"].is_null()).count(), 1);
    assert!(drain().is_empty());
}

#[test]
fn a_pruning_that_was_interrupted_counts_nothing_twice() {
    let mut fixture = Fixture { is_upgraded: true, ..Fixture::new() };
    fixture.run(|log, recorder| {
        request(recorder, 2, USE, 200);
        (0..12).for_each(|_| fill(log, recorder, 1, 130_000));
    });
    fixture.settings.budget = 1 << 20;
    let first = fs::read(fixture.segment(Chain::Requests)).unwrap();
    let prune =
        || fixture.run(|log, _| eventually("it is pruned", || log.status().pruned_bytes > 0));
    prune();
    let expected = [((1, true), 12_000), ((2, false), 1)].into();
    assert_eq!(totals(&[fixture.state()]), expected);
    fs::write(fixture.segment(Chain::Requests), first).unwrap();
    prune();
    assert_eq!(totals(&[fixture.state()]), expected);
}

#[test]
fn no_appended_batch_hides_a_count_or_stops_the_counting() {
    let fixture = upgraded();
    let flood = || {
        fixture.run(|log, recorder| {
            request(recorder, 1, USE, 200);
            fill(log, recorder, 1, 1_300_000);
        });
    };
    flood();
    let append = |chain, kind, batches, line: Option<String>| {
        let mut text = Text::default();
        line.iter().for_each(|line| text.push(line.as_bytes()).unwrap());
        let payload = text.into_payload(batches, Default::default()).unwrap();
        Appender::open(&fixture.audit(), chain).unwrap().append(kind, &payload, u64::MAX).unwrap();
    };
    append(Chain::Changes, Kind::Pruned, Folded { first_batch: 0, last_batch: 1 << 60 }, None);
    let harmless = format!(
        r#"{{"time":"2027-01-02T00:00:00.000000Z","identity":"{}","path":"/v1/status","status":200}}"#,
        identity(1)
    );
    for (_, counts) in
        read_batches(&fixture.segment(Chain::Changes)).iter().filter(|it| it.0.holds_counts())
    {
        let opening = crate::format::frames::take(&mut &counts.frames[..]).unwrap();
        let batches = crate::format::frames::parse(opening).unwrap();
        append(Chain::Requests, Kind::Carried, batches, Some(harmless.clone()));
    }
    assert_eq!(did(&[fixture.state()]), [(identity(1), 1)]);
    flood();
    assert_eq!(did(&[fixture.state()]), [(identity(1), 2)]);
}

#[test]
fn a_slow_request_is_told_though_an_export_has_later_ones() {
    let fixture = upgraded();
    let arrived = SystemTime::now();
    fixture.run(|_, recorder| request_at(arrived, recorder, 1, "/", 200));
    let (first, exported) = fixture.export("first", None);
    fixture.run(|log, recorder| {
        request_at(arrived, recorder, 2, USE, 200);
        fill(log, recorder, 1, 1_300_000);
    });
    let (second, _) = fixture.export("second", Some(&exported.cursor));
    assert_eq!(did(&[first, second]), [(identity(2), 1)]);
}

#[test]
fn quiet_lines_are_carried_before_the_store_has_answered() {
    let mut fixture = upgraded();
    fixture.run(|_, recorder| request(recorder, 2, USE, 200));
    fixture.is_upgraded = false;
    fixture.run(|log, recorder| fill(log, recorder, 1, 1_300_000));
    assert_eq!(totals(&[fixture.state()])[&(2, false)], 1);
}

#[test]
fn a_damaged_segment_is_pruned_all_the_same_and_shows_as_a_gap() {
    let fixture = upgraded();
    fixture.run(|log, recorder| fill(log, recorder, 1, 260_000));
    let mut bytes = fs::read(fixture.segment(Chain::Requests)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(fixture.segment(Chain::Requests), bytes).unwrap();
    fixture.run(|log, recorder| fill(log, recorder, 1, 1_170_000));
    assert!(losses(&[fixture.state()]).contains(&Loss::Gap));
}

#[test]
fn rows_are_bounded_for_each_identity_and_hour_and_a_first_use_always_has_one() {
    let mut tally = Tally::default();
    let mut fold = |hour: u32, status: u16, names: std::ops::Range<u32>, extra: &str| {
        for name in names.clone() {
            let line = format!(
                r#"{{"time":"2027-01-02T{hour:02}:00:00.000000Z","identity":"a","path":"/v1/key/decrypt/{name}","status":{status}{extra}}}"#
            );
            tally.add(&Entry::parse(line.as_bytes()).unwrap());
        }
        let (mut named, mut requests) = (0, 0);
        let note = |line: &[u8]| {
            let row = Entry::parse(line)?;
            (named, requests) = (named + row.key().iter().count(), requests + row.requests());
            Ok(())
        };
        tally.drain(&Default::default(), note).unwrap();
        assert_eq!(requests, names.len() as u64);
        named
    };
    assert_eq!([fold(1, 404, 0..500, ""), fold(1, 400, 500..1000, "")], [100, 0]);
    assert_eq!([(); 4].map(|()| fold(1, 200, 0..10_000, "")), [10_000, 10_000, 10_000, 0]);
    assert_eq!(fold(1, 200, 9_999..10_001, ""), 1);
    for extra in [r#","key_version":2"#, r#","opened_versions":[1,3]"#] {
        assert_eq!([(); 2].map(|()| fold(1, 200, 0..5, extra)), [5, 0]);
    }
    assert_eq!([fold(2, 200, 0..5, ""), fold(2, 404, 0..5, "")], [5, 5]);
}
