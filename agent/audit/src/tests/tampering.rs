//! What `verify` finds, also when whoever changed the log knew its format.

use super::*;
use crate::format::Head;
use crate::format::batch::Kind;
use crate::format::event::{self, Pruned};
use crate::format::tail::HeadFile;
use crate::write::appender::Appender;

fn served_thrice() -> Fixture {
    let fixture = Fixture::new();
    ["a", "b", "c"].into_iter().for_each(|key| fixture.serve(key));
    fixture
}

/// Edits a chain's batches, then makes every hash and the head file right again.
fn forge(fixture: &Fixture, chain: Chain, edit: impl FnOnce(&mut Batches)) {
    let (folder, segment) = (fixture.audit(), fixture.segment(chain));
    let mut batches = read_batches(&segment);
    HeadFile::create(&folder, chain, batches[0].0.log).unwrap();
    edit(&mut batches);
    let mut previous = Head::default();
    for (header, payload) in &mut batches {
        *header = Header::new(header.log, chain, header.kind, previous, payload);
        previous = header.head;
    }
    write_batches(&segment, &batches);
}

fn replace_text(batches: &mut [(Header, Payload)], from: &str, to: &str) {
    for (_, payload) in batches {
        let text = String::from_utf8(zstd::decode_all(&*payload.frames).unwrap()).unwrap();
        if text.contains(from) {
            payload.frames = zstd::bulk::compress(text.replace(from, to).as_bytes(), 1).unwrap();
        }
    }
}

#[test]
fn a_change_to_any_byte_is_found() {
    let mut fixture = Fixture::new();
    fixture.settings.checkpoint_interval = Duration::from_mins(5);
    fixture.serve("k");
    let (copy, _) = fixture.export("copy", None);
    let segments =
        [Chain::Changes, Chain::Requests, Chain::Checkpoints].map(|c| fixture.segment(c));
    let cases = segments.map(|segment| (segment, fixture.state()));
    for (path, source) in cases.into_iter().chain([(copy.clone(), copy)]) {
        let (original, keys, source) = (fs::read(&path).unwrap(), [public_key(1)], [source]);
        let file = fs::File::options().write(true).open(&path).unwrap();
        let set = |at, byte| std::os::unix::fs::FileExt::write_all_at(&file, &[byte], at).unwrap();
        for (at, byte) in (0..).zip(original) {
            set(at, byte ^ 1 << (at % 8));
            assert!(verify(&source, &keys, &[]).is_err(), "{path:?} at {at}");
            set(at, byte);
        }
        verify(&source, &keys, &[]).unwrap();
    }
}

#[test]
fn a_removed_repeated_or_moved_batch_is_found() {
    let fixture = served_thrice();
    let (copy, _) = fixture.export("copy", None);
    let original = fs::read(&copy).unwrap();
    let count = read_batches(&copy).len();
    let check = |edit: &dyn Fn(&mut Batches)| {
        fs::write(&copy, &original).unwrap();
        let mut batches = read_batches(&copy);
        edit(&mut batches);
        write_batches(&copy, &batches);
        verify(std::slice::from_ref(&copy), &[public_key(1)], &[])
    };
    check(&|_| ()).unwrap();
    for index in 1..count {
        assert!(check(&|batches| drop(batches.remove(index))).is_err(), "{index}");
        assert!(check(&|batches| batches.truncate(index)).is_err(), "{index}");
        let repeat = |batches: &mut Batches| {
            let (header, payload) = &batches[index];
            batches.push((*header, Payload { frames: payload.frames.clone(), span: payload.span }));
        };
        assert_fails(check(&repeat), "out of order");
    }
    assert_fails(check(&|batches| batches.swap(2, 3)), "removed or moved");
}

#[test]
fn a_rewrite_with_correct_hashes_is_found() {
    let fixture = served_thrice();
    let restore = fixture.save();
    type Edit = fn(&mut Batches);
    let edits: [(Chain, Edit, &str); 5] = [
        (Chain::Requests, |b| replace_text(b, "generate/b", "generate/x"), "have been rewritten"),
        (Chain::Changes, |b| b.swap(0, 2), "have been rewritten"),
        (Chain::Changes, |b| drop(b.remove(2)), "the checkpoint of"),
        (Chain::Requests, |b| drop(b.pop()), "the rest has been removed"),
        (Chain::Checkpoints, |b| replace_text(b, "\"batch\":0", "\"batch\":1"), "bad signature"),
    ];
    for (chain, edit, finding) in edits {
        restore();
        forge(&fixture, chain, edit);
        assert_fails(fixture.verify(), finding);
    }
}

#[test]
fn a_log_signed_with_another_key_or_not_at_all_proves_nothing() {
    let fixture = served_thrice();
    forge(&fixture, Chain::Requests, |batches| replace_text(batches, "generate/b", "generate/x"));
    forge(&fixture, Chain::Checkpoints, Vec::clear);
    assert_fails(fixture.verify(), "there is no checkpoint");
    fixture.signer.switch_to(Some(9));
    fixture.serve("d");
    assert_fails(fixture.verify(), "signed by another key");
}

#[test]
fn a_forged_notice_does_not_pass_a_removal_off_as_pruning() {
    let fixture = Fixture::with_smallest_budget();
    fixture.run(|log, recorder| fill(log, recorder, 1, 260_000));
    let (folder, chain) = (fixture.audit(), Chain::Requests);
    let first_kept = folder.segments(chain).unwrap()[1];
    fs::remove_file(fixture.segment(chain)).unwrap();

    let claim = Pruned { chain, first_kept, removed_bytes: 1, budget_bytes: 1 };
    let notice = event::pack(jiff::Timestamp::now(), "pruned", &claim).unwrap();
    Appender::open(&folder, chain).unwrap().append(Kind::Pruned, &notice, u64::MAX).unwrap();
    assert_eq!(fixture.verify().unwrap().chains[1].start, Start::Unproved);
}

#[test]
fn a_long_unsigned_stretch_fails() {
    let fixture = served_thrice();
    fixture.signer.switch_to(None);
    let later = |minutes| SystemTime::now() + Duration::from_mins(minutes);
    fixture.run(|_, recorder| request_at(later(5), recorder, 1, "/", 200));
    assert_eq!(fixture.verify().unwrap().chains[1].unsigned, 3);
    fixture.run(|_, recorder| request_at(later(11), recorder, 1, "/", 200));
    assert_fails(fixture.verify(), "no checkpoint covers the 6 records");
}

#[test]
fn unsigned_headers_cannot_hide_how_long_the_stretch_is() {
    let fixture = served_thrice();
    fixture.signer.switch_to(None);
    let later = |minutes| SystemTime::now() + Duration::from_mins(minutes);
    let signed = read_batches(&fixture.segment(Chain::Requests)).len();
    for minutes in [5, 11] {
        fixture.run(|_, recorder| request_at(later(minutes), recorder, 1, "/", 200));
    }
    forge(&fixture, Chain::Requests, |batches| {
        for (_, payload) in &mut batches[signed..] {
            (payload.span.records, payload.span.earliest) = (0, i64::MIN);
        }
    });
    assert_fails(fixture.verify(), "no checkpoint covers the 6 records");
}

#[test]
fn a_folder_that_falls_short_of_its_exports_fails() {
    let fixture = served_thrice();
    let both = [fixture.export("copy", None).0, fixture.state()];
    verify(&both, &[public_key(1)], &[]).unwrap();
    forge(&fixture, Chain::Requests, |batches| {
        replace_text(batches, "generate/a", "generate/x");
        batches.pop();
    });
    assert_fails(verify(&both, &[public_key(1)], &[]), "cut back or rewritten");
}

#[test]
fn no_file_in_a_folder_passes_for_an_export() {
    let fixture = served_thrice();
    let (copy, _) = fixture.export("copy", None);
    fs::copy(copy, fixture.audit().segment_path(Chain::Changes, 0)).unwrap();
    assert_fails(fixture.verify(), "is no segment");
}

#[test]
fn a_clock_that_jumped_fails_no_sound_log() {
    let fixture = Fixture::new();
    let tomorrow = SystemTime::now() + Duration::from_hours(24);
    fixture.run(|_, recorder| request_at(tomorrow, recorder, 1, "/signed", 200));
    fixture.signer.switch_to(None);
    fixture.run(|_, recorder| request(recorder, 1, "/after", 200));
    assert_eq!(fixture.verify().unwrap().chains[1].unsigned, 3);
    fixture.run(|_, recorder| request_at(tomorrow, recorder, 1, "/unsigned", 200));
    assert_eq!(fixture.verify().unwrap().chains[1].unsigned, 6);
    // Days without a checkpoint are no jump.
    fixture
        .run(|_, recorder| request_at(tomorrow + Duration::from_hours(24), recorder, 1, "/", 200));
    assert_fails(fixture.verify(), "no checkpoint covers");
}

#[test]
fn a_copy_exposes_truncation_even_after_the_log_has_grown_again() {
    let fixture = served_thrice();
    let restore = fixture.save();
    fixture.serve("secret");
    let (copy, exported) = fixture.export("copy", None);
    let against = || verify(&[fixture.state()], &[public_key(1)], std::slice::from_ref(&copy));
    let go_on = || export(&fixture.state(), Some(&exported.cursor), &mut Vec::new());
    assert!(against().unwrap().chains.iter().all(|chain| chain.matches_copy));

    restore();
    fixture.verify().unwrap();
    assert_fails(against(), "the log has been cut back");
    assert_fails(go_on(), "the log has been cut back");

    ["d", "e"].into_iter().for_each(|key| fixture.serve(key));
    assert_fails(against(), "differ from the copy");
    assert_fails(go_on(), "the log has been rewritten");

    fs::remove_dir_all(fixture.audit().path()).unwrap();
    fixture.serve("new");
    assert_fails(against(), "it is of log");
    assert_fails(go_on(), "the cursor is for log");
}
