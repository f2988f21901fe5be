//! Deny rules that forbid less than they appear to, and listings under deny rules.

use kesbox_policy::*;

use crate::support::*;

/// Whether the rule is refused, by the compiler or as too weak.
fn is_refused(rule: &str) -> bool {
    !Rules::new(None, app_policy(&[], &[rule])).is_ok_and(|rules| rules.check_denials().is_ok())
}

/// What a hand does to a word: a letter lost, doubled, swapped with the next or in capitals, or a
/// stray character anywhere.
fn mistyped(word: &str) -> Vec<String> {
    let mut slips = Vec::new();
    for at in 0..word.len() {
        let (head, letter, tail) = (&word[..at], &word[at..=at], &word[at + 1..]);
        slips.push([head, tail].concat());
        slips.push([head, letter, letter, tail].concat());
        slips.push([head, &letter.to_uppercase(), tail].concat());
        slips.extend(
            tail.split_at_checked(1).map(|(next, rest)| [head, next, letter, rest].concat()),
        );
        slips.extend(".;|:$%-_ ".chars().map(|stray| format!("{head}{stray}{letter}{tail}")));
    }
    slips.retain(|slip| slip != word);
    slips
}

/// The text alone, and in each position among sound alternatives.
fn among(text: &str, sound: &str) -> [String; 5] {
    [
        text.to_owned(),
        format!("{{{text},{sound}}}"),
        format!("{{{sound},{text}}}"),
        format!("{{{sound},{text},{sound}}}"),
        format!("{{{sound},{{{sound},{text}}}}}"),
    ]
}

#[test]
fn every_slip_in_every_word_of_every_route_is_refused() {
    let never_denied = [Operation::Version, Operation::IdentitySelf, Operation::KeyListDeleted];
    let mut tried = 0;
    for operation in
        Operation::ALL.into_iter().filter(|operation| !never_denied.contains(operation))
    {
        let sound = path_of(operation, "*");
        let words = Vec::from_iter(sound.split('/'));
        for (index, word) in words.iter().enumerate().filter(|(_, word)| word.len() > 1) {
            let with =
                |text: &str| [&words[..index], &[text], &words[index + 1..]].concat().join("/");
            assert!(!among(word, word).iter().any(|text| is_refused(&with(text))), "{sound}");
            for (slip, form) in mistyped(word).iter().zip((0..5).cycle()) {
                let rule = with(&among(slip, word)[form]);
                // Rules on identities are taken in lower case, and so are mended.
                let is_mended =
                    rule.starts_with("/v1/identity/") && slip.eq_ignore_ascii_case(word);
                assert_eq!(is_refused(&rule), !is_mended, "{rule}");
                tried += 1;
            }
        }
    }
    assert!(tried > 4000, "{tried}");
}

#[test]
fn a_name_that_nothing_can_have_is_refused_wherever_it_stands() {
    let (long, hash) = ("a".repeat(81), APP.to_string());
    let names = [
        "",
        "app-",
        "-app*",
        "*-",
        "_",
        "a.b",
        "*.*",
        "a|b",
        "a;b",
        "$APP",
        "<name>",
        "{name}",
        "{}",
        "{1..9}",
        "a+",
        "^a*",
        "a%20",
        &long,
        "[a,b]",
        "[prod]-*",
        "[^dev]*",
        "app-[UAT]",
        "[a|b]*",
        "k[1-10]",
        "k[10-20]",
        "[.]",
        "k[0-9-_]",
        "[-]",
        "[^a-zA-Z0-9_-]*",
        "[[:digit:]]*",
    ];
    let identities =
        ["minio", &hash[..12], &hash[1..], &format!("{hash}0"), &format!("g{}", &hash[1..]), "z*"];
    for (route, sound, slips) in [
        ("/v1/key/delete/", "k", &names[..]),
        ("/v1/key/*/", "k*", &names),
        ("/v1/key/list/", "k*", &names),
        ("/v1/policy/read/", "k", &names),
        ("/v1/identity/block/", "ab*", &identities),
    ] {
        assert!(!among(sound, sound).iter().any(|name| is_refused(&format!("{route}{name}"))));
        for name in slips.iter().flat_map(|slip| among(slip, sound)) {
            assert!(is_refused(&format!("{route}{name}")), "{route}{name}");
        }
    }
}

#[test]
fn a_rule_of_the_wrong_shape_is_refused() {
    for rule in [
        "/v1/key",
        "/v1/key/delete",
        "/v1/key/list",
        "/v1/key/deleted/*",
        "/v1/key/{import,deleted}/*",
        "/v1/key/delete/k/",
        "/v1/key/delete/*/*",
        "/v1//key/delete/*",
        "/key/delete/*",
        "/v1/delete/*",
        "/v1/key/secret*",
        "/v1/*/secret*",
        "*/delete/*",
        "*secret*",
        "/v1/status/*",
        "/v1/{status,key*}",
        "/v1/{status,key}/*",
        "/v1/key/[delete,import]/*",
        "/version",
        "/v1/identity/self/*",
        &format!("/v1/key/delete/{}", "{a,b}".repeat(45)),
    ] {
        assert!(is_refused(rule), "{rule}");
    }
    let error = rules(&[], &["/v1/key/{delete,improt}/*"]).check_denials().unwrap_err();
    assert!(error.to_string().contains("\"/v1/key/improt/*\""), "{error}");
}

#[test]
fn sound_rules_pass() {
    for rule in [
        "*",
        "/*",
        "/v1/*",
        "/v1/key/*",
        "/v1/key/de*",
        "/v1/key/bulk/*",
        "/v1/*/status",
        "/v1/*/list/*",
        "/v1/{status,metrics}",
        "/v1/{key,policy,identity}/{list,describe}/*",
        "/v1/key/{en,de}crypt/app{,-old}",
        "/v1/key/{delete,{en,de}crypt,purge}/*",
        "/v1/key/*/*-prod",
        "/v1/key/*/app-*",
        "/v1/key/delete/{a*,b*}*",
        "/v1/key/delete/k[0-9][!a-f]?[a-zA-Z0-9_-]",
        "/v1/key/delete/[-_]?",
        "/v1/key/delete/[Pp]rod-[abcd][135]",
        &format!("/v1/key/delete/{}*", "a".repeat(80)),
        &format!("/v1/identity/block/{}", APP.to_string().to_uppercase()),
        "/v1/identity/describe/*ab",
    ] {
        assert!(!is_refused(rule), "{rule}");
    }
}

#[test]
fn a_listing_leaves_out_exactly_the_names_whose_own_listing_is_denied() {
    let deny = [
        "/v1/key/list/secret*",
        "/v1/key/*/one",
        "/v1/*/list/*-x",
        "/v1/key/list/{a,b}?",
        "/v1/key/delete/*",
    ];
    let rules = rules(&["*"], &deny);
    let all = ["a", "a1", "b12", "k-x", "on", "one", "ones", "secre", "secret", "secrets"];
    let listed = |identity, listing| {
        let mut names = all.map(String::from).to_vec();
        rules.keep_listable(&identity, listing, "", &mut names);
        names
    };
    assert_eq!(listed(APP, Operation::KeyList), ["a", "b12", "on", "ones", "secre"]);
    assert_eq!(listed(APP, Operation::PolicyList).len(), all.len() - 1);
    assert_eq!(listed(ROOT, Operation::KeyList), all);
}

#[test]
fn a_listing_of_all_keys_shows_a_team_its_own() {
    let listed = |allow: &[&str], deny: &[&str], identity, argument| {
        let rules = rules(allow, deny);
        let mut names = ["a-1", "a-old", "b-1", "b-prod", "c"].map(String::from).to_vec();
        rules.keep_listable(&identity, Operation::KeyList, argument, &mut names);
        (rules.would_allow(&identity, Operation::KeyList, argument).is_ok(), names.join(" "))
    };
    let (own, none) = (["/v1/key/list/a-*", "/v1/key/generate/*"], (false, String::new()));
    for all in ["", "*"] {
        assert_eq!(listed(&own, &[], APP, all), (true, "a-1 a-old".into()));
        assert_eq!(listed(&own, &["/v1/key/*/*-old"], APP, all), (true, "a-1".into()));
        assert_eq!(listed(&["/v1/key/*/*-prod"], &[], APP, all), (true, "b-prod".into()));
        assert_eq!(listed(&["/v1/key/list/b-"], &[], APP, all), (true, "b-1 b-prod".into()));
        assert_eq!(listed(&own, &["/v1/key/list/*"], APP, all), none);
        assert_eq!(listed(&own[1..], &[], APP, all), none);
        assert_eq!(listed(&own, &[], Identity::of_public_key(b"removed"), all), none);
    }
    assert!(!listed(&own, &[], APP, "b").0 && !listed(&own, &[], APP, "a").0);
}
