//! A quiet node's batches, packed.

use std::ops::Range;

use super::*;
use crate::format::batch::{Kind, Span};
use crate::read::entry::Entry;
use crate::tidy::thread::Tidier;
use crate::write::chains::{Chains, claim};
use crate::write::line::Formatter;

/// Writes each request as a batch of its own, as the flusher does at four a second, but at once.
fn trickle(fixture: &Fixture, numbers: Range<u64>) -> Tidier {
    let (state, bundle) = (fixture.state(), kesbox_policy::Digest::of(b"bundle"));
    let (claim, changes) = (claim(&state).unwrap(), ChangeLog::open(&state).unwrap());
    let chains = Chains::open(&state, &changes, fixture.settings.budget, claim).unwrap();
    let requests = chains.bounded(Chain::Requests);
    requests.upgrade();
    for number in numbers {
        let random =
            u64::from_le_bytes(identity(number as u32).as_bytes()[..8].try_into().unwrap());
        let micros = 1_800_000_000_000_000 + number * 250_000 + random % 200_000;
        let operation = ["generate", "decrypt"][(random >> 20) as usize % 2];
        let record = RequestRecord {
            time: SystemTime::UNIX_EPOCH + Duration::from_micros(micros),
            client: &Client::new(Some(identity((random >> 24) as u32 % 5)), [192, 0, 2, 1].into()),
            known: true,
            door: None,
            method: "POST",
            path: &format!("/v1/key/{operation}/bucket-{}", (random >> 32) % 200),
            status: 200,
            duration: Duration::from_micros((random >> 48) % 900),
            key_version: Some(1),
            opened_versions: &[],
            rule: "app: allow /v1/key/*/bucket-*",
            bundle: Some(&bundle),
        };
        let mut line = Vec::new();
        Formatter::default().write(&mut line, &record, micros as i64);
        let frames = zstd::bulk::compress(&line, 1).unwrap();
        requests.append(&Payload { frames, span: Span::one(micros as i64) }).unwrap();
    }
    requests.close_segment();
    let note = format::event::pack(jiff::Timestamp::now(), "stopped", &serde_json::json!({}));
    requests.append(&note.unwrap()).unwrap();
    Tidier::new(chains.into())
}

fn pack(tidier: Tidier) {
    tidier.run(Duration::ZERO, |_| false);
    assert_eq!(tidier.fault(), None);
}

#[test]
fn a_lone_record_costs_under_50_bytes_and_all_that_named_its_batch_stays_good() {
    let fixture = Fixture::new();
    drop(trickle(&fixture, 0..100));
    fixture.run(|_, _| ());
    let (early, exported) = fixture.export("early", None);
    let mut feed = Feed::open(&fixture.state(), Some(&exported.cursor), None).unwrap();
    let tidier = trickle(&fixture, 100..200);
    let before = fixture.records();
    pack(tidier);
    assert_eq!(fixture.records(), before);
    (1..5).for_each(|n| pack(trickle(&fixture, n * 200..n * 200 + 200)));

    let size = fixture.audit().size(Chain::Requests);
    assert!(size < 1000 * 50, "{size}");
    assert_eq!(fixture.audit().segments(Chain::Requests).unwrap().len(), 2);
    let text = zstd::decode_all(fs::File::open(fixture.segment(Chain::Requests)).unwrap()).unwrap();
    assert_eq!(memchr::memmem::find_iter(&text, "bucket-*").count(), 1000);

    fixture.run(|_, _| ());
    let (late, _) = fixture.export("late", Some(&exported.cursor));
    let (again, _) = fixture.export("again", None);
    let keys = [public_key(1)];
    let against = verify(&[fixture.state()], &keys, std::slice::from_ref(&early)).unwrap();
    assert!(against.chains[1].matches_copy);
    for paths in
        [vec![early.clone(), late], vec![early.clone(), again], vec![early, fixture.state()]]
    {
        assert_eq!(verify(&paths, &keys, &[]).unwrap().chains[1].unsigned, 0);
        assert_eq!(records_in(&paths), fixture.records());
    }
    let mut followed = 0;
    let mut count = |entry: &Entry, _: &[u8]| {
        followed += entry.requests();
        Ok(())
    };
    while feed.round(&mut count).unwrap() {}
    assert_eq!(followed, 900);
}

#[test]
fn a_pack_that_was_rewritten_with_correct_hashes_is_found() {
    let fixture = Fixture::new();
    pack(trickle(&fixture, 0..20));
    fixture.run(|_, _| ());
    let (segment, restore) = (fixture.segment(Chain::Requests), fixture.save());
    fn edit_text(payload: &mut Payload, edit: fn(String) -> String) {
        let index = format::frames::take(&mut &payload.frames[..]).unwrap().len();
        let text = String::from_utf8(zstd::decode_all(&*payload.frames).unwrap()).unwrap();
        payload.frames.splice(index.., zstd::bulk::compress(edit(text).as_bytes(), 1).unwrap());
    }
    let edits: [fn(&mut Payload); 3] = [
        |payload| edit_text(payload, |text| text.replacen("200", "403", 1)),
        |payload| edit_text(payload, |text| text.repeat(2)),
        |payload| payload.span.latest = 0,
    ];
    for edit in edits {
        restore();
        let mut batches = read_batches(&segment);
        let (header, payload) = &mut batches[0];
        edit(payload);
        *header = Header::new(header.log, header.chain, Kind::Pack, header.previous, payload);
        write_batches(&segment, &batches);
        assert_fails(fixture.verify(), "a pack does not hold the batches that it names");
    }
}

#[test]
fn a_merge_that_was_interrupted_at_any_point_loses_and_doubles_nothing() {
    let fixture = Fixture::new();
    pack(trickle(&fixture, 0..20));
    drop(trickle(&fixture, 20..40));
    fixture.run(|_, _| ());
    let (records, restore) = (fixture.records(), fixture.save());
    let (folder, first) = (fixture.audit(), fixture.segment(Chain::Requests));
    let second = folder.segment_path(Chain::Requests, folder.segments(Chain::Requests).unwrap()[1]);
    let [kept, moved] = [&first, &second].map(|path| fs::read(path).unwrap());
    for length in [1, 200, moved.len()] {
        restore();
        fs::write(&first, [&kept, &moved[..length]].concat()).unwrap();
        fixture.verify().unwrap();
        assert_eq!(fixture.records(), records);
        pack(trickle(&fixture, 0..0));
        assert!(!second.exists());
        assert_eq!(fixture.paths().len(), 40);
        fixture.verify().unwrap();
    }
}
