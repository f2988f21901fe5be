//! The examples of KES's documentation on policies and identities.

use kesbox_policy::*;

use crate::support::*;

fn my_policy() -> Rules {
    let allow = [
        "/v1/metrics",
        "/v1/key/create/my-key",
        "/v1/key/generate/my-key*",
        "/v1/key/decrypt/my-key*",
    ];
    rules(&allow, &["/v1/key/*/my-key-internal*"])
}

#[test]
fn deny_rules_come_first() {
    for path in [
        "/v1/key/create/my-key-internal",
        "/v1/key/generate/my-key-internal",
        "/v1/key/generate/my-key-internal2",
        "/v1/key/decrypt/my-key-internal",
    ] {
        let expected = Err("app: deny /v1/key/*/my-key-internal*".to_owned());
        assert_eq!(decision(&my_policy(), APP, path), expected, "{path}");
    }
}

#[test]
fn one_matching_allow_rule_is_enough() {
    for (path, rule) in [
        ("/v1/metrics", "/v1/metrics"),
        ("/v1/key/create/my-key", "/v1/key/create/my-key"),
        ("/v1/key/generate/my-key", "/v1/key/generate/my-key*"),
        ("/v1/key/generate/my-key2", "/v1/key/generate/my-key*"),
        ("/v1/key/decrypt/my-key2", "/v1/key/decrypt/my-key*"),
    ] {
        assert_eq!(decision(&my_policy(), APP, path), Ok(format!("app: allow {rule}")));
    }
}

#[test]
fn what_no_rule_allows_is_refused() {
    for path in ["/v1/key/create/my-key2", "/v1/key/generate/key-to-generate1", "/v1/status"] {
        assert_eq!(decision(&my_policy(), APP, path), Err("app: no rule allows it".into()));
    }
    assert_eq!(decision(&my_policy(), STRANGER, "/v1/metrics"), Err("no policy".into()));
}

#[test]
fn a_policy_has_many_identities_and_an_identity_one_policy() {
    let mut policies =
        Policies::from([("one".into(), source(&["/v1/status"], &[], &[APP, STRANGER]))]);
    let shared = Rules::new(None, policies.clone()).unwrap();
    assert!([APP, STRANGER].iter().all(|&id| decision(&shared, id, "/v1/status").is_ok()));

    let capitals = vec![APP.to_string().to_uppercase()];
    policies.insert("two".into(), PolicySource { identities: capitals, ..Default::default() });
    let fault = PolicyFault::IdentityInTwoPolicies { identity: APP, other: "one".into() };
    assert_eq!(
        Rules::new(None, policies).unwrap_err(),
        PolicyError { policy: "two".into(), fault }
    );
}

#[test]
fn two_servers_may_give_one_identity_different_policies() {
    let server = |name: &str, rule| {
        Rules::new(None, Policies::from([(name.into(), source(&[rule], &[], &[APP]))])).unwrap()
    };
    let servers = [server("Policy1", "/v1/status"), server("Policy2", "/v1/metrics")];
    assert_eq!(servers.each_ref().map(|rules| allows(rules, "/v1/status")), [true, false]);
    assert_eq!(servers.each_ref().map(|rules| allows(rules, "/v1/metrics")), [false, true]);
}

#[test]
fn any_word_may_stand_as_an_identity_and_matches_nobody() {
    let identities = ["_", "disabled", "foobar123"].map(String::from).to_vec();
    let policy = PolicySource { identities, ..source(&["*"], &[], &[]) };
    let rules = Rules::new("_".parse().ok(), Policies::from([("p".into(), policy)])).unwrap();
    assert!(rules.identities().is_empty());
    assert_eq!(rules.policy("p").unwrap().warnings().len(), 3);
}

#[test]
fn root_may_do_everything_and_cannot_have_a_policy() {
    for operation in Operation::ALL {
        assert_eq!(
            decision(&my_policy(), ROOT, &path_of(operation, "my-key-internal")),
            Ok("root".into())
        );
    }
    let error = Rules::new(Some(APP), app_policy(&[], &[])).unwrap_err();
    assert_eq!(error.fault, PolicyFault::RootHasPolicy(APP));
}

#[test]
fn a_root_that_is_no_hash_disables_root() {
    for word in ["_", "disabled"] {
        let rules = Rules::new(word.parse().ok(), Policies::new()).unwrap();
        assert_eq!(decision(&rules, ROOT, "/v1/status"), Err("no policy".into()));
    }
}
