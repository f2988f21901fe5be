//! Rules beyond KES's examples: our own routes, mistakes, blocks and limits.

use kesbox_policy::*;

use crate::support::*;

const OURS: [&str; 13] = [
    "/v1/key/rotate/k",
    "/v1/key/rotate-hmac/k",
    "/v1/key/retire/k",
    "/v1/key/deleted/k",
    "/v1/key/restore/k",
    "/v1/key/purge/k",
    "/v1/key/versions/k",
    "/v1/identity/block/k",
    "/v1/bundle/push",
    "/v1/bundle/active",
    "/v1/node/status",
    "/v1/node/metrics",
    "/v1/node/openapi",
];

fn fault(policy: PolicySource) -> PolicyFault {
    Rules::new(None, Policies::from([("app".into(), policy)])).unwrap_err().fault
}

#[test]
fn a_final_star_takes_the_rest_and_other_wildcards_one_segment() {
    for (rule, path, expected) in [
        ("*", "/v1/key/create/k", true),
        ("/v1/key/*", "/v1/key/create/k", true),
        ("/v1/key/cr*", "/v1/key/create/k", true),
        ("/v1/key/*/*", "/v1/key/create/k", true),
        ("/v1/*/k", "/v1/key/create/k", false),
        ("/v1/key/create/k*", "/v1/key/create/k/x", true),
        ("/v1/key/create/a*z", "/v1/key/create/a-to-z", true),
        ("/v1/key/create/a*z", "/v1/key/create/a/z", false),
        ("/v1/key/create/k?", "/v1/key/create/k", false),
        ("/v1/key/create/k[0-9]", "/v1/key/create/k7", true),
        ("/v1/key/create/k[^0-9]", "/v1/key/create/k7", false),
        ("/v1/key/{create,delete}/k", "/v1/key/delete/k", true),
        ("/v1/key/create/K", "/v1/key/create/k", false),
        ("/v1/key/list/", "/v1/key/list", true),
        ("/v1/key/list/*", "/v1/key/list", true),
        ("/v1/key/list/app*", "/v1/key/list/ap", false),
    ] {
        assert_eq!(allows(&rules(&[rule], &[]), path), expected, "allow {rule} on {path}");
        assert_eq!(allows(&rules(&["*"], &[rule]), path), !expected, "deny {rule} on {path}");
    }
}

#[test]
fn no_wildcard_reaches_our_routes() {
    let old = [
        "*",
        "/*",
        "/v1/*",
        "/v1/key/*",
        "/v1/key/*/*",
        "/v1/key/r*",
        "/v1/*/status",
        "/v1/identity/*",
    ];
    for path in OURS {
        assert!(!allows(&rules(&old, &[]), path), "{path}");
        assert!(allows(&rules(&[path], &[]), path), "{path}");
        assert!(!allows(&rules(&[path], &["/v1/*"]), path), "a wildcard still denies {path}");
    }
    let spelled_out =
        Operation::ALL.into_iter().filter(|operation| operation.must_be_spelled_out());
    assert_eq!(Vec::from_iter(spelled_out.map(|operation| path_of(operation, "k"))), OURS);
    assert!(allows(&rules(&["/v1/key/rotate/app-*"], &[]), "/v1/key/rotate/app-1"));
    assert!(!allows(&rules(&["/v1/key/rotate/app-*"], &[]), "/v1/key/rotate/other"));
}

#[test]
fn a_bulk_call_is_judged_as_the_call_it_repeats() {
    for verb in ["generate", "decrypt"] {
        let (single, bulk) = (&*format!("/v1/key/{verb}/k"), &*format!("/v1/key/bulk/{verb}/k"));
        assert!(allows(&rules(&[single], &[]), bulk));
        // Inert in KES, and common in its configurations.
        assert!(!allows(&rules(&[bulk, "/v1/key/bulk/*"], &[]), bulk));
        // The star stands for one segment, and the bulk path has two there.
        assert!(!allows(&rules(&["*"], &["/v1/key/*/k"]), bulk));
        let no_bulk = rules(&["*"], &["/v1/key/bulk/*"]);
        assert_eq!(decision(&no_bulk, APP, bulk), Err("app: deny /v1/key/bulk/*".into()));
        assert!(allows(&no_bulk, single));
    }
}

#[test]
fn a_rewrap_takes_both_decrypt_and_encrypt() {
    let [decrypt, encrypt, rewrap] = ["/v1/key/decrypt/k", "/v1/key/encrypt/k", "/v1/key/rewrap/k"];
    assert!(allows(&rules(&[decrypt, encrypt], &[]), rewrap));
    for rule in [decrypt, encrypt, rewrap] {
        assert!(!allows(&rules(&[rule, rewrap], &[]), rewrap), "allow {rule}");
        assert!(!allows(&rules(&["*"], &[rule]), rewrap), "deny {rule}");
    }
}

#[test]
fn stray_spaces_never_disarm_a_deny_rule() {
    for rule in
        [" /v1/key/delete/*", "/v1/key/delete/* ", "\t/v1/key/delete/*\r", "/v1/key/delete/*\u{a0}"]
    {
        assert!(!allows(&rules(&["*"], &[rule]), "/v1/key/delete/k"), "{rule:?}");
    }
}

#[test]
fn a_malformed_rule_is_refused_with_its_reason() {
    let glob = |reason: &str| RuleFault::Glob(reason.into());
    for (rule, expected) in [
        ("/v1/key/delete/ *", RuleFault::Character(' ')),
        ("/v1/key/delete/a /v1/key/delete/b", RuleFault::Character(' ')),
        ("/v1/key/delete/\u{200b}*", RuleFault::Character('\u{200b}')),
        ("/v1/key/delete/my\u{2011}key", RuleFault::Character('\u{2011}')),
        ("/v1/key/delete/\\*", RuleFault::Character('\\')),
        ("/v1/key/delete/a*,/v1/key/import/a*", RuleFault::Character(',')),
        ("/v1/key/{delete,import}/${APP}", RuleFault::Character('$')),
        ("/v1/key/delete/.*", RuleFault::Character('.')),
        ("v1/key/delete/*", RuleFault::Start),
        ("", RuleFault::Start),
        ("/v1/**/secret", RuleFault::DoubleStar),
        ("/v1/key/delete/[a-", glob("unclosed character class; missing ']'")),
        (&format!("/{}", "a".repeat(MAX_RULE_LENGTH)), RuleFault::TooLong),
    ] {
        let expected = PolicyFault::Rule { rule: rule.into(), fault: expected };
        assert_eq!(fault(source(&[], &[rule], &[])), expected);
    }
    for rule in ["/v1/{key/delete,policy}/*", "/v1/key/delete/[z-a]"] {
        let found = fault(source(&[], &[rule], &[]));
        assert!(matches!(found, PolicyFault::Rule { fault: RuleFault::Glob(_), .. }), "{found}");
    }
}

#[test]
fn an_api_key_given_as_an_identity_is_refused_and_not_repeated() {
    let identities = vec!["kes:v1:AKN3ce3/85M1IQzMmQyklJ/8zCvbY1ZKtjZK90M/CuQk".into()];
    let message = fault(PolicySource { identities, ..Default::default() }).to_string();
    assert!(message.contains("API key") && !message.contains("AKN3"), "{message}");
}

#[test]
fn the_most_deeply_nested_rule_compiles_or_is_refused() {
    for (open, close) in [("{", "}"), ("{*,", "}"), ("{,", "?}")] {
        for depth in [20, 50, 63, 80, 100, 120] {
            let rule = format!("/v1/key/hmac/{}{}", open.repeat(depth), close.repeat(depth));
            if let Ok(rules) = Rules::new(None, app_policy(&[&rule], &[])) {
                assert!(!allows(&rules, "/v1/key/create/k"));
            }
        }
    }
}

#[test]
fn a_misspelt_or_repeated_deny_is_refused() {
    for json in [
        r#"{"denny": ["*"]}"#,
        r#"{"Deny": ["*"]}"#,
        r#"{"deny": ["*"], "deny": []}"#,
        r#"{"deny": "*"}"#,
    ] {
        assert!(serde_json::from_str::<PolicySource>(json).is_err(), "{json}");
    }
}

#[test]
fn letter_case_gets_no_identity_past_a_deny_rule() {
    let lower = format!("/v1/identity/block/{ROOT}");
    let upper = format!("/v1/identity/block/{}", ROOT.to_string().to_uppercase());
    let rules = rules(&["/v1/identity/block/*"], &[&upper]);
    assert!(!allows(&rules, &lower));
    let request = Request::parse(&upper).unwrap();
    assert!(rules.check(&APP, &request).is_ok());
    assert_eq!(request.argument_as_identity(), None);
}

#[test]
fn rules_that_do_nothing_are_pointed_out() {
    let idle = ["/v1/key/bulk/decrypt/*", "/v1/key/create/a.b", "/v1/key/generat/*", "/v1/node/*"];
    let deny = ["/v1/key/delete", "/v1/key/delete/", "/v1/key/delete/k/"];
    let busy = ["/v1/key/*/k", "/v1/key/list/", "/v1/status", "/v1/node/status"];
    let rules = rules(&[idle, busy].concat(), &[&deny[..], &["/v1/key/bulk/*"]].concat());
    let weak =
        deny.map(|rule| PolicyFault::Rule { rule: rule.into(), fault: RuleFault::DeniesNothing });
    assert_eq!(Vec::from_iter(rules.weak_denials().map(|error| error.fault)), weak);
    let expected = idle.map(|rule| Warning::AllowsNothing(rule.into()));
    assert_eq!(rules.policy("app").unwrap().warnings(), expected);
}

#[test]
fn a_block_or_a_missing_bundle_refuses_everything_even_to_root() {
    let open = rules(&["*"], &[]);
    let blocked = open.with_blocked([APP, ROOT]);
    for (operation, identity) in Operation::ALL.into_iter().flat_map(|op| [(op, APP), (op, ROOT)]) {
        let path = path_of(operation, "k");
        assert_eq!(decision(&blocked, identity, &path), Err("blocked".into()));
        assert_eq!(decision(&Rules::refuse_all(), identity, &path), Err("no valid bundle".into()));
    }
    assert!(allows(&blocked.with_blocked([ROOT]), "/v1/status"));
    assert_eq!(
        [open.knows(&APP), open.knows(&STRANGER), blocked.knows(&ROOT)],
        [true, false, false]
    );
}

#[test]
fn identities_and_labels_are_checked() {
    let identities = vec![format!("sha256:{APP}")];
    assert!(matches!(
        fault(PolicySource { identities, ..Default::default() }),
        PolicyFault::Identity(_)
    ));
    let labelled = |identity: Identity, label: &str| PolicySource {
        labels: [(identity.to_string(), label.to_owned())].into(),
        ..source(&[], &[], &[APP])
    };
    assert!(matches!(fault(labelled(ROOT, "x")), PolicyFault::LabelWithoutIdentity(_)));
    for label in ["a\nb", "a\u{1b}[2J", "a\u{202e}b", &"x".repeat(MAX_TEXT_LENGTH + 1)] {
        assert_eq!(fault(labelled(APP, label)), PolicyFault::Label(label.into()));
    }
}

#[test]
fn each_limit_admits_its_count_and_no_more() {
    let numbered = |count: usize, text: fn(usize) -> String| Vec::from_iter((0..count).map(text));
    let allowing = |allow| PolicySource { allow, ..Default::default() };
    let exact = |count| allowing(numbered(count, |n| format!("/{n}")));
    let check = |limit, what, policies: &dyn Fn(usize) -> Vec<PolicySource>| {
        let build =
            |count| Rules::new(None, (0..).map(|n| format!("p{n}")).zip(policies(count)).collect());
        assert!(build(limit).is_ok(), "{what}");
        assert_eq!(build(limit + 1).unwrap_err().fault, PolicyFault::Limit { limit, what });
    };
    check(MAX_POLICIES, "policies", &|count| vec![PolicySource::default(); count]);
    check(MAX_RULES_PER_POLICY, "rules in one policy", &|count| vec![exact(count)]);
    check(MAX_RULES, "rules", &|count| {
        [vec![exact(1000); count / 1000], vec![exact(count % 1000)]].concat()
    });
    check(MAX_IDENTITIES, "identities", &|count| {
        vec![PolicySource {
            identities: numbered(count, |n| format!("{n:064x}")),
            ..Default::default()
        }]
    });
    let wildcards = allowing(numbered(MAX_WILDCARD_SEGMENTS + 1, |n| format!("/?{n}")));
    assert!(matches!(
        fault(wildcards),
        PolicyFault::Rule { fault: RuleFault::TooManyWildcards, .. }
    ));
}
