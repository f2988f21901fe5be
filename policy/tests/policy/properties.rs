//! Seeded properties: the matcher against a plain reference, the review's completeness, and
//! determinism. `PROPTEST_CASES` runs more.

use kesbox_policy::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::support::*;

type Lists = (Vec<String>, Vec<String>);

/// The documented meaning of a rule, by backtracking over the whole path.
fn glob_matches(rule: &[u8], path: &[u8]) -> bool {
    match (rule, path) {
        ([], _) => path.is_empty(),
        ([b'*'], _) => true,
        ([b'*', rest @ ..], _) if glob_matches(rest, path) => true,
        (_, []) => false,
        ([b'*' | b'?' | b'[', ..], [b'/', ..]) => false,
        ([b'*', ..], [_, tail @ ..]) => glob_matches(rule, tail),
        ([b'?', rest @ ..], [_, tail @ ..]) => glob_matches(rest, tail),
        ([b'[', b'^', one, b']', rest @ ..], [byte, tail @ ..]) => {
            one != byte && glob_matches(rest, tail)
        }
        ([b'[', low, b'-', high, b']', rest @ ..], [byte, tail @ ..]) => {
            (low..=high).contains(&byte) && glob_matches(rest, tail)
        }
        ([one, rest @ ..], [byte, tail @ ..]) => one == byte && glob_matches(rest, tail),
    }
}

fn reference_allows((allow, deny): &Lists, path: &str) -> bool {
    let matching = |rules: &[String], start: &str, path: &str| {
        rules
            .iter()
            .any(|rule| rule.starts_with(start) && glob_matches(rule.as_bytes(), path.as_bytes()))
    };
    if matches!(path, "/version" | "/v1/identity/self/describe") {
        return true;
    }
    let judged_as = if let Some(rest) = path.strip_prefix("/v1/key/bulk/") {
        vec![format!("/v1/key/{rest}")]
    } else if let Some(name) = path.strip_prefix("/v1/key/rewrap/") {
        vec![format!("/v1/key/decrypt/{name}"), format!("/v1/key/encrypt/{name}")]
    } else {
        vec![path.to_owned()]
    };
    let ours = [
        "key/rotate",
        "key/retire",
        "key/deleted",
        "key/restore",
        "key/purge",
        "key/versions",
        "identity/block",
        "bundle/",
        "node/",
    ];
    let is_ours = ours.iter().any(|route| path.starts_with(&format!("/v1/{route}")));
    let route = path.split('/').take(4).collect::<Vec<_>>().join("/");
    !matching(deny, "", path)
        && judged_as.iter().all(|path| {
            !matching(deny, "", path) && matching(allow, if is_ours { &route } else { "" }, path)
        })
}

/// A real route with some segments made wild, so that most rules come close to matching.
fn rule() -> impl Strategy<Value = String> {
    let piece = select(&["a", "a", "b", "b", "*", "*", "?", "[a-b]", "[^a]", "/"][..]);
    let operation = prop_oneof![select(&Operation::ALL[..3]), select(&Operation::ALL[..])];
    (operation, vec(piece, 0..4), vec(0..16, 6), 1..16usize).prop_map(
        |(operation, name, edits, kept)| {
            let path = path_of(operation, &name.concat());
            let segments = path.split('/').skip(1).zip(edits).map(|(segment, edit)| match edit {
                0 | 1 => "/*".to_owned(),
                2 => format!("/{}*", segment.get(..1).filter(|first| *first != "[").unwrap_or("")),
                3 if segment.starts_with(char::is_alphabetic) => format!("/?{}", &segment[1..]),
                _ => format!("/{segment}"),
            });
            let mut rule: String = segments.take(kept).collect();
            while rule.contains("**") {
                rule = rule.replace("**", "*");
            }
            rule
        },
    )
}

fn lists() -> impl Strategy<Value = Lists> {
    (vec(rule(), 0..8), vec(rule(), 0..4))
}

fn compile((allow, deny): &Lists) -> Rules {
    fn borrowed(rules: &[String]) -> Vec<&str> {
        rules.iter().map(String::as_str).collect()
    }
    rules(&borrowed(allow), &borrowed(deny))
}

fn paths(names: &'static [&str]) -> impl Iterator<Item = String> {
    Operation::ALL
        .into_iter()
        .flat_map(move |operation| names.iter().map(move |name| path_of(operation, name)))
}

fn config() -> ProptestConfig {
    let cases = ProptestConfig::default().cases * 2;
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(2027),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn decisions_match_the_reference(lists in lists()) {
        let rules = compile(&lists);
        for path in paths(&["", "a", "b", "c", "ab", "ba", "aab", "a/b", "/", "ab/", "a\nb", "*"]) {
            if let Some(all @ ("" | "*")) = path.strip_prefix("/v1/key/list/") && allows(&rules, &path) {
                let mut names = ["a", "b", "c", "ab", "ba", "aab"].map(String::from).to_vec();
                rules.keep_listable(&APP, Operation::KeyList, all, &mut names);
                for name in names {
                    let mut asked = (0..=name.len()).map(|length| &name[..length]).chain([all]);
                    let is_listable = asked.any(|it| reference_allows(&lists, &format!("/v1/key/list/{it}")));
                    prop_assert!(is_listable, "{} shows {}", path, name);
                }
                continue;
            }
            prop_assert_eq!(allows(&rules, &path), reference_allows(&lists, &path), "{}", path);
        }
    }

    #[test]
    fn the_comparison_hides_no_gained_request(old in lists(), new in lists(), kept in 0..3) {
        // A real change keeps most of the old policy.
        let new = match kept {
            0 => (old.0.clone(), new.1),
            1 => (new.0, old.1.clone()),
            _ => new,
        };
        let (before, after) = (compile(&old), compile(&new));
        let gains = access_gained(before.policy("app"), after.policy("app"));
        for path in paths(&["a", "b", "c", "ab", "ba", "aab"]) {
            let request = Request::parse(&path).unwrap();
            let covers = |glob: &String| glob_matches(glob.as_bytes(), request.argument().as_bytes());
            let is_listed = |operation: &Operation| {
                gains.iter().any(|gain| {
                    gain.operations.contains(operation)
                        && gain.names.as_ref().is_none_or(covers)
                        && !gain.except.iter().any(covers)
                })
            };
            let operation = request.operation();
            if allows(&after, &path) && !allows(&before, &path) {
                prop_assert!(is_listed(&operation) || operation.judged_as().iter().any(is_listed), "{}", path);
            }
        }
        prop_assert_eq!(access_gained(after.policy("app"), after.policy("app")), []);
    }

    #[test]
    fn a_bundle_depends_on_meaning_alone(
        (clean, shuffled) in vec(rule(), 1..6).prop_flat_map(|rules| (Just(rules.clone()), Just(rules).prop_shuffle())),
        space in "[ \t\r]{0,2}",
    ) {
        let archive = |deny: Vec<String>, identities: Vec<String>| {
            let policy = PolicySource { deny, identities, ..Default::default() };
            let candidate = Candidate::build(&manifest(1), [("p".into(), policy)].into()).unwrap();
            UnverifiedBundle::from(candidate).to_archive()
        };
        let untidy = shuffled.iter().chain(&clean[..1]).map(|rule| format!("{space}{rule}{space}")).collect();
        let capitals = [STRANGER, APP].map(|identity| identity.to_string().to_uppercase() + &space);
        let expected = archive(clean, vec![APP.to_string(), STRANGER.to_string()]);
        prop_assert_eq!(&archive(untidy, capitals.to_vec()), &expected);
        prop_assert_eq!(&UnverifiedBundle::read(&expected).unwrap().to_archive(), &expected);
    }
}

#[test]
fn the_comparison_is_exact_for_names_and_prefixes() {
    let gained = |before: &Rules, after: &Rules| {
        let gains = access_gained(before.policy("app"), after.policy("app")).into_iter();
        Vec::from_iter(
            gains.map(|gain| format!("{:?} {:?} {:?}", gain.operations, gain.names, gain.except)),
        )
    };
    let wide = rules(&["/v1/key/hmac/app-*"], &[]);
    let redundant = rules(&["/v1/key/hmac/app-*", "/v1/key/hmac/app-1"], &["/v1/key/hmac/other"]);
    assert_eq!([gained(&wide, &redundant), gained(&redundant, &wide)].concat(), [""; 0]);

    let narrow = rules(&["/v1/key/hmac/app-eu-*"], &[]);
    assert_eq!(gained(&narrow, &wide), [r#"[KeyHmac] Some("app-*") ["app-eu-*"]"#]);

    let single = |deny| rules(&["/v1/key/decrypt/k"], deny);
    let lifted = gained(&single(&["/v1/key/bulk/*", "/v1/key/rewrap/*"]), &single(&[]));
    assert_eq!(lifted, [r#"[KeyBulkDecrypt] Some("k") []"#]);

    let guarded = rules(&["/v1/key/hmac/app-*"], &["/v1/key/*/app-secret*"]);
    assert_eq!(gained(&guarded, &wide), [r#"[KeyHmac] Some("app-secret*") []"#]);
    assert_eq!(gained(&rules(&[], &[]), &guarded), [r#"[KeyHmac] Some("app-*") ["app-secret*"]"#]);
}
