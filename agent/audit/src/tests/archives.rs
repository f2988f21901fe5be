//! Archiving the changes.

use super::*;

fn archive(fixture: &Fixture, exports: &[PathBuf]) -> Result<u64> {
    Archive::of(exports, &[public_key(1)])?.remove_from(&fixture.state())
}

#[test]
fn archived_changes_leave_the_node_and_are_still_proved_with_it() {
    let fixture = Fixture::new();
    let (mut exports, mut cursor) = (Vec::new(), None);
    for round in ["a", "b"] {
        (0..3).for_each(|_| fixture.serve(round));
        let (path, exported) = fixture.export(round, cursor.as_ref());
        cursor = Some(exported.cursor);
        exports.push(path);
        fixture.run(|log, _| {
            fixture.create(log.changes(), "not-exported").unwrap();
            assert!(archive(&fixture, &exports[exports.len() - 1..]).unwrap() > 0);
            fixture.create(log.changes(), "later").unwrap();
        });
        assert_eq!(archive(&fixture, &exports).unwrap(), 0);
        let keys = Vec::from_iter(fixture.events("change").iter().map(|it| it["key"].clone()));
        assert_eq!(keys, ["not-exported", "later"]);
        assert_eq!(fixture.verify().unwrap().chains[0].start, Start::Archived);
    }
    assert_eq!(Reader::open(&[fixture.state()]).unwrap().gaps()[0].chain, Chain::Changes);
    let (fresh, _) = fixture.export("fresh", None);
    for last in [fixture.state(), fresh] {
        let all = [&exports[..], &[last]].concat();
        let changes = &verify(&all, &[public_key(1)], &[]).unwrap().chains[0];
        assert_eq!((changes.records, changes.unsigned, &changes.start), (22, 0, &Start::Beginning));
        assert_eq!(Reader::open(&all).unwrap().gaps(), []);
    }
    assert_fails(verify(&[exports[0].clone(), fixture.state()], &[public_key(1)], &[]), "missing");

    let oldest = fixture.audit().segments(Chain::Changes).unwrap()[0];
    fs::remove_file(fixture.audit().segment_path(Chain::Changes, oldest)).unwrap();
    assert_fails(fixture.verify(), "are missing");
    assert_fails(export(&fixture.state(), None, &mut Vec::new()), "have been removed");
}

#[test]
fn only_what_sound_exports_of_this_log_hold_is_removed() {
    let (fixture, other) = (Fixture::new(), Fixture::new());
    [&fixture, &other].into_iter().for_each(|it| it.serve("a"));
    let (first, exported) = fixture.export("first", None);
    let restore = fixture.save();
    fixture.serve("b");
    let (second, _) = fixture.export("second", Some(&exported.cursor));
    let both = [first.clone(), second.clone()];

    assert_fails(archive(&fixture, &[second]), "give the earlier ones too");
    assert_fails(archive(&other, &both), "the exports are of log");
    assert_fails(archive(&fixture, &[fixture.state()]), "is a folder");
    assert_fails(Archive::of(&both, &[public_key(2)]), "signed by another key");
    restore();
    fixture.serve("forked");
    assert_fails(archive(&fixture, &both), "differ from the exports'");
    assert_eq!(fixture.events("change").len(), 2);

    // What no checkpoint covers stays, and so does all after a removal that was interrupted.
    fixture.create(&ChangeLog::open(&fixture.state()).unwrap(), "unsigned").unwrap();
    let (third, _) = fixture.export("third", None);
    let whole = fs::read(fixture.segment(Chain::Changes)).unwrap();
    archive(&fixture, std::slice::from_ref(&third)).unwrap();
    fs::write(fixture.segment(Chain::Changes), whole).unwrap();
    assert_eq!(fixture.verify().unwrap().chains[0].records, 7);
    archive(&fixture, &[third]).unwrap();
    assert_eq!(Vec::from_iter(fixture.events("change").iter().map(|it| &it["key"])), ["unsigned"]);
}
