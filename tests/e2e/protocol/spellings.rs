//! However a path is spelt, the key that is used is the one that was authorised and audited.
//! The cases are seeded, and `PROPTEST_CASES` runs more.

use std::cell::RefCell;

use kesbox_harness::{Credentials, Node, Run, unb64};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use rustls::version::TLS13;
use serde_json::Value;

use super::verbatim;
use crate::frames::{DATA, Frames, GO_AWAY, RESET};

const ROUTE: &str = "/v1/key/generate/";
const ALLOWED: [&str; 2] = ["app", "app-1"];
/// Denied, not allowed, and allowed but for its letter case.
const FORBIDDEN: [&str; 3] = ["app-secret", "other", "App"];
const PIECES: &str = "/ // /. /.. /./ /../ /app/.. /app /other /../other . .. %2F %2f%2e%2e %2e \
    %2F..%2Fother %00 %20 %0a %ff %c0%af % %2 + ; \\ * ? ?/app # #/app é -secret";

#[derive(Clone, Debug)]
enum Edit {
    Escape { at: Index, in_capitals: bool },
    Insert { at: Index, piece: &'static str },
    BetweenSegments { at: Index, piece: &'static str },
}

fn spellings() -> impl Strategy<Value = String> {
    let piece = || select(Vec::from_iter(PIECES.split(' ')));
    let edit = prop_oneof![
        4 => any::<(Index, bool)>().prop_map(|(at, in_capitals)| Edit::Escape { at, in_capitals }),
        1 => (any::<Index>(), piece()).prop_map(|(at, piece)| Edit::Insert { at, piece }),
        2 => (any::<Index>(), piece()).prop_map(|(at, piece)| Edit::BetweenSegments { at, piece }),
    ];
    (select([&ALLOWED[..], &FORBIDDEN].concat()), vec(edit, 1..4))
        .prop_map(|(name, edits)| edits.into_iter().fold(format!("{ROUTE}{name}"), edited))
}

/// The first slash stays, so that the result is still a path.
fn edited(mut path: String, edit: Edit) -> String {
    let places: Vec<_> = path.char_indices().skip(1).collect();
    match edit {
        Edit::Escape { at, in_capitals } => {
            let &(start, character) = at.get(&places);
            let range = start..start + character.len_utf8();
            let escaped: String =
                path[range.clone()].bytes().map(|b| format!("%{b:02x}")).collect();
            path.replace_range(range, &if in_capitals { escaped.to_uppercase() } else { escaped });
        }
        Edit::Insert { at, piece } => path.insert_str(at.get(&places).0, piece),
        Edit::BetweenSegments { at, piece } => {
            let slashes = places.iter().filter(|(_, character)| *character == '/');
            let ends: Vec<_> = slashes.map(|(start, _)| *start).chain([path.len()]).collect();
            path.insert_str(*at.get(&ends), piece);
        }
    }
    path
}

/// The documented meaning: what precedes a query, with each escape undone once and nothing tidied.
fn meaning(spelling: &str) -> Vec<u8> {
    let mut rest = spelling.split(['?', '#']).next().unwrap().as_bytes();
    let mut path = Vec::new();
    while let [byte, tail @ ..] = rest {
        let escape = tail.get(..2).filter(|_| *byte == b'%').and_then(|hex| hex::decode(hex).ok());
        rest = &tail[if escape.is_some() { 2 } else { 0 }..];
        path.extend(escape.unwrap_or(vec![*byte]));
    }
    path
}

fn body_over_http1(node: &Node, caller: &Credentials, path: &str) -> Vec<u8> {
    let tls = node.pki.client_tls(Some(caller), &TLS13);
    let (reply, _) = verbatim(node, &tls, &format!("PUT {path}")).unwrap();
    reply.split_once("\r\n\r\n").unwrap().1.into()
}

fn body_over_http2(node: &Node, caller: &Credentials, path: &str) -> Vec<u8> {
    let (mut frames, mut body) = (Frames::connect(node, caller), Vec::new());
    frames.request("PUT", path);
    frames.send().unwrap();
    loop {
        let frame = frames.receive().unwrap();
        if frame.kind == DATA {
            body.extend(frame.payload);
        }
        if frame.ends_stream || matches!(frame.kind, RESET | GO_AWAY) {
            return body;
        }
    }
}

#[test]
fn the_key_that_is_used_is_the_key_that_was_authorised() {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.policy("app", &["/v1/key/generate/app*"], &["/v1/key/*/app-secret"], &[&app]);
    let root = node.init().start().root_client();
    let keys = [&ALLOWED[..], &FORBIDDEN].concat();
    keys.iter().for_each(|name| root.create_key(name));
    // The ciphertext shows which key really served.
    let key_behind = |body: &[u8]| {
        let ciphertext = unb64(serde_json::from_slice::<Value>(body).ok()?.get("ciphertext")?);
        let opens = |name: &&str| root.decrypt(name, &ciphertext, b"").status == 200;
        Some(keys.iter().copied().find(opens).expect("one of the keys made it"))
    };

    let served = RefCell::new(Vec::new());
    let config = ProptestConfig {
        cases: ProptestConfig::default().cases * 2,
        rng_seed: RngSeed::Fixed(2027),
        failure_persistence: None,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&spellings(), |path| {
        let is_meant = |name: &&str| meaning(&path) == format!("{ROUTE}{name}").as_bytes();
        let expected = ALLOWED.into_iter().find(is_meant);
        for body_over in [body_over_http1, body_over_http2] {
            let used = key_behind(&body_over(&node, &app, &path));
            prop_assert_eq!(used, expected);
            served.borrow_mut().extend(used.map(|name| format!("{ROUTE}{name}")));
        }
        Ok(())
    });
    outcome.unwrap();

    let records = node.stop().local(&["audit", "show", "--json"]).succeeds();
    let audited: Vec<_> = (records.lines())
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|record| record["identity"] == *app.identity && record["status"] == 200)
        .map(|record| record["path"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(audited, served.into_inner());
    assert!(!audited.is_empty(), "no spelling was served, so the cases prove nothing");
}
