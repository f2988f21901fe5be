//! Exports that go on from a cursor.

use super::*;

fn verified(exports: &[&PathBuf]) -> Result<Verified> {
    verify(&exports.iter().copied().cloned().collect::<Vec<_>>(), &[public_key(1)], &[])
}

#[test]
fn exports_verify_alone_together_and_concatenated() {
    let fixture = Fixture::new();
    let mut cursor = None;
    let [a, b, empty, c] = ["a", "b", "empty", "c"].map(|name| {
        if name != "empty" {
            fixture.serve(name);
        }
        let (path, exported) = fixture.export(name, cursor.as_ref());
        assert_eq!(exported.records == 0, name == "empty");
        cursor = Some(exported.cursor);
        path
    });
    let all = [&a, &b, &empty, &c];
    let joined = fixture.folder.path().join("joined");
    fs::write(&joined, all.map(|path| fs::read(path).unwrap()).concat()).unwrap();

    assert_eq!(records_in(&all.map(PathBuf::clone)), fixture.records());
    assert_eq!(records_in(std::slice::from_ref(&joined)), fixture.records());
    for whole in [verified(&all), verified(&[&joined])] {
        let requests = &whole.unwrap().chains[1];
        assert_eq!(
            (requests.records, requests.unsigned, &requests.start),
            (9, 0, &Start::Beginning)
        );
    }
    let requests = &verified(&[&b]).unwrap().chains[1];
    assert_eq!((requests.records, requests.unsigned, &requests.start), (3, 0, &Start::Cursor));
    assert_fails(verified(&[&a, &c]), "an export is missing");
    assert!(verified(&[&b, &a]).is_err());
    verify(&[fixture.state()], &[public_key(1)], &[b]).unwrap();
}

#[test]
fn an_export_repeated_after_a_lost_cursor_doubles_nothing() {
    let fixture = Fixture::new();
    fixture.serve("a");
    let (a, first) = fixture.export("a", None);
    fixture.serve("b");
    let (b, _) = fixture.export("b", Some(&first.cursor));
    let restore = fixture.save();
    fixture.serve("c");
    let (again, _) = fixture.export("again", Some(&first.cursor));
    assert_eq!(verified(&[&a, &b, &again]).unwrap().chains[0].records, 6);
    assert_eq!(paths_in(&[a.clone(), b, again.clone()]), fixture.paths());

    restore();
    ["x", "y"].into_iter().for_each(|key| fixture.serve(key));
    let (forked, _) = fixture.export("forked", Some(&first.cursor));
    assert_fails(verified(&[&a, &again, &forked]), "two exports disagree");
}

#[test]
fn an_export_that_comes_too_late_says_what_was_pruned() {
    let fixture = Fixture::with_smallest_budget();
    fixture.serve("a");
    let (a, first) = fixture.export("a", None);
    fixture.run(|log, recorder| fill(log, recorder, 1, 1_500_000));
    let (b, second) = fixture.export("b", Some(&first.cursor));
    assert_eq!(second.gaps, [Chain::Requests]);
    assert_eq!(verified(&[&b]).unwrap().chains[1].start, Start::Pruned);
    assert_fails(verified(&[&a, &b]), "pruned before this export");
    let against = verify(&[fixture.state()], &[public_key(1)], &[a]).unwrap();
    assert_eq!([against.chains[0].matches_copy, against.chains[1].matches_copy], [true, false]);
}

#[test]
fn a_live_log_verifies_and_exports_while_it_is_pruned() {
    let fixture = Fixture::with_smallest_budget();
    fixture.serve("k");
    let (mut exports, mut cursor) = (Vec::new(), None);
    fixture.run(|log, recorder| {
        for round in 0..12 {
            std::thread::scope(|scope| {
                let writer = scope.spawn(|| fill(log, recorder, 1, 130_000));
                while !writer.is_finished() {
                    fixture.verify().unwrap();
                }
            });
            let (path, exported) = fixture.export(&round.to_string(), cursor.as_ref());
            cursor = Some(exported.cursor);
            exports.push(path);
        }
        assert!(log.status().pruned_bytes > 0);
    });
    exports.push(fixture.export("last", cursor.as_ref()).0);
    assert_eq!(verify(&exports, &[public_key(1)], &[]).unwrap().chains[1].start, Start::Beginning);
    assert_eq!(paths_in(&exports).len(), 12_001);
}
