//! Signing with Vault Transit, and what the shipped policies let each identity do.

use kesbox_harness::{Fleet, Method, Run, kesbox};
use kesbox_policy::Role;
use serde_json::json;

use super::office::{Office, input};
use super::*;

const SIGN_PRIMARY: &str = "transit/sign/policy-bundle-primary";
const SIGN_SECONDARY: &str = "transit/sign/policy-bundle-secondary";
const DENIED: &str = "403 Forbidden";

#[test]
#[ignore = "needs conda-forge"]
fn only_a_member_with_an_open_approval_gets_the_secondary_signature() {
    let office = Office::open();
    let Office { vault, fleet, ann, bob, .. } = &office;
    let bundle = unsigned(fleet, 1);
    refuses(&mut office.approval(&fleet.secondary, &bundle), "no primary signature");
    refuses(&mut fleet.sign(&fleet.primary, &bundle), DENIED);
    office.approve(ann, &fleet.primary, &bundle);
    fleet.sign(&fleet.primary, &bundle).succeeds();
    let is_denied = |token: &str| {
        refuses(&mut fleet.sign(&office.using(&fleet.secondary, token), &bundle), DENIED);
    };

    // A member of the role, without an approval, and while a colleague has one.
    let carol = office.hire("carol");
    office.set_members("secondary", &[bob, &carol]);
    is_denied(&bob.token);
    office.approve(bob, &fleet.secondary, &bundle);
    is_denied(&carol.token);

    // The author: as she is, with an approval, and even in both groups.
    is_denied(&ann.token);
    office.approve(ann, &fleet.secondary, &bundle);
    is_denied(&ann.token);
    office.set_members("secondary", &[bob, &carol, ann]);
    is_denied(&ann.token);
    office.approve(ann, &fleet.primary, &bundle);
    refuses(&mut fleet.sign(&fleet.primary, &bundle), DENIED);

    // Services that were given the role's policy and the open approval, and others who are not
    // in the group.
    let policies = ["kesbox-secondary", "kesbox-approval-bob"];
    vault.post("sys/auth/approle", json!({"type": "approle"}));
    vault.post("auth/approle/role/ci", json!({"token_policies": policies, "role_id": "ci"}));
    let secret = &vault.post("auth/approle/role/ci/secret-id", json!({}))["data"]["secret_id"];
    for login in [
        vault.post("auth/token/create", json!({"policies": policies})),
        vault.post("auth/approle/login", json!({"role_id": "ci", "secret_id": secret})),
    ] {
        assert!(login["auth"]["policies"].to_string().contains("kesbox-secondary"));
        is_denied(login["auth"]["client_token"].as_str().unwrap());
    }
    for outsider in [&office.hire("dan"), &office.key_admin] {
        office.approve(outsider, &fleet.secondary, &bundle);
        is_denied(&outsider.token);
    }
    assert!(read(&bundle.file).signature(Role::Secondary).is_none());

    fleet.sign(&fleet.secondary, &bundle).succeeds();
    verify(fleet, &bundle.file).succeeds();
    is_denied(&carol.token);
    vault.cli(&["policy", "delete", "kesbox-approval-bob"]).succeeds();
    is_denied(&bob.token);
}

#[test]
#[ignore = "needs conda-forge"]
fn an_approval_covers_one_digest_and_one_key() {
    let office = Office::open();
    let (approved, other) = (office.release(1), unsigned(&office.fleet, 2));
    let (approved, other) = (input(&approved), input(&other));
    for (holder, own, others) in
        [(&office.ann, SIGN_PRIMARY, SIGN_SECONDARY), (&office.bob, SIGN_SECONDARY, SIGN_PRIMARY)]
    {
        let status = |path: &str, body| office.status(&holder.token, path, body);
        assert_eq!(status(own, json!({"input": approved})), 200);
        assert_eq!(status(others, json!({"input": approved})), 403);
        assert_eq!(status(&format!("{own}/sha2-256"), json!({"input": other})), 403);
        assert_eq!(status(own, json!({"input": "no approval is open"})), 400);
        for body in [
            json!({}),
            json!({"input": other}),
            json!({"input": [approved, other]}),
            json!({"input": approved, "batch_input": [{"input": other}]}),
        ] {
            assert_eq!(status(own, body.clone()), 403, "{body}");
        }
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn keys_stay_in_vault_and_unsuitable_ones_are_refused() {
    let office = Office::open();
    let Office { vault, fleet, ann, key_admin, .. } = &office;
    let key = "transit/keys/policy-bundle-primary";
    for login in [ann, key_admin] {
        for setting in ["exportable", "allow_plaintext_backup", "deletion_allowed"] {
            assert_eq!(
                office.status(&login.token, &format!("{key}/config"), json!({setting: true})),
                403
            );
        }
    }
    let export = "transit/export/signing-key/policy-bundle-primary";
    assert_eq!(vault.send(&vault.root_token, Method::GET, export, json!({})).0, 400);
    refuses(&mut fleet.rotate(&fleet.primary), DENIED);

    let init = |name: &str, token: &str| {
        let mut command = kesbox();
        command.args(["signer", "init", "--vault", "transit", "--name", name]);
        command.arg(fleet.path(name)).envs(vault.environment(token));
        command
    };
    vault.post("transit/keys/open-primary", json!({"type": "ed25519", "exportable": true}));
    refuses(&mut init("open-primary", &vault.root_token), "may exist outside Vault");
    vault.post("transit/keys/aes-primary", json!({}));
    refuses(&mut init("aes-primary", &vault.root_token), "must be a plain ed25519 key");

    // A member of the role makes the same signer file for herself.
    init(Fleet::PRIMARY, &ann.token).succeeds();
    assert_eq!(
        fs::read(fleet.path(Fleet::PRIMARY)).unwrap(),
        fs::read(fleet.primary.file()).unwrap()
    );
}

#[test]
#[ignore = "needs conda-forge"]
fn the_resigner_is_short_lived_and_limited_to_doubly_signed_digests() {
    let office = Office::open();
    let Office { vault, fleet, ann, .. } = &office;
    let published = [office.release(1), office.release(2)];
    refuses(fleet.resign(&fleet.primary).arg("--vault-policy"), "no stored bundle needs");

    // Someone with access to the store plants a bundle that lacks the secondary's signature.
    let planted = unsigned(fleet, 3);
    office.approve(ann, &fleet.primary, &planted);
    fleet.sign(&fleet.primary, &planted).succeeds();
    fs::copy(&planted.file, fleet.stored(&planted)).unwrap();

    fleet.rotate(&office.using(&fleet.primary, &office.key_admin.token)).succeeds();
    let token = office.resigner_token(&fleet.primary);
    let facts = &vault.post("auth/token/lookup", json!({"token": token}))["data"];
    assert_eq!(facts["policies"], json!(["kesbox-resigner"]));
    assert_eq!((&facts["renewable"], &facts["entity_id"]), (&json!(false), &json!("")));
    assert!((1..=3600).contains(&facts["ttl"].as_u64().unwrap()), "{facts}");

    let (allowed, other) = (input(&published[0]), input(&planted));
    assert_eq!(
        office.status(&token, SIGN_PRIMARY, json!({"input": allowed, "key_version": "2"})),
        200
    );
    for (path, body) in [
        (SIGN_PRIMARY, json!({"input": other, "key_version": "2"})),
        (SIGN_PRIMARY, json!({"input": allowed, "key_version": "1"})),
        (SIGN_PRIMARY, json!({"key_version": "2"})),
        (
            SIGN_PRIMARY,
            json!({"input": allowed, "key_version": "2", "batch_input": [{"input": other}]}),
        ),
        (SIGN_SECONDARY, json!({"input": allowed, "key_version": "1"})),
        ("transit/keys/policy-bundle-primary/rotate", json!({})),
        ("auth/token/create", json!({})),
        ("auth/token/renew-self", json!({})),
    ] {
        assert_eq!(office.status(&token, path, body.clone()), 403, "{path} {body}");
    }
    let resigner = office.using(&fleet.primary, &token);
    refuses(&mut fleet.sign(&resigner, &unsigned(fleet, 4)), DENIED);

    refuses(&mut fleet.resign(&resigner), "1 stored bundle(s) did not verify");
    for bundle in &published {
        assert_eq!(signed_by(&fleet.stored(bundle), Role::Primary), "policy-bundle-primary v2");
    }
    assert_eq!(fs::read(fleet.stored(&planted)).unwrap(), fs::read(&planted.file).unwrap());
}

#[test]
#[ignore = "needs conda-forge"]
fn an_interrupted_resigner_resumes_and_retired_versions_are_gone_from_vault() {
    let office = Office::open();
    let Office { vault, fleet, .. } = &office;
    let admin = office.using(&fleet.secondary, &office.key_admin.token);
    let mut bundles = [office.release(1), office.release(2), office.release(3)];
    bundles.sort_by_key(|bundle| bundle.digest.clone());
    fleet.rotate(&admin).succeeds();

    // The first token does not cover the second bundle, so the run stops there.
    fs::remove_file(fleet.stored(&bundles[1])).unwrap();
    let resigner = office.using(&fleet.secondary, &office.resigner_token(&fleet.secondary));
    fs::copy(&bundles[1].file, fleet.stored(&bundles[1])).unwrap();
    refuses(&mut fleet.resign(&resigner), &format!("stopped at {}", bundles[1].digest));
    refuses(&mut fleet.retire(&admin), "still needed by 2 stored bundle(s)");

    let resigner = office.using(&fleet.secondary, &office.resigner_token(&fleet.secondary));
    prints(&mut fleet.resign(&resigner), "Re-signed 2 of 3");
    refuses(&mut fleet.retire(&resigner), "untrusted now, but not yet disabled");
    fleet.retire(&admin).succeeds();

    let key = "transit/keys/policy-bundle-secondary";
    let signs = |version| {
        let request = json!({"input": input(&bundles[0]), "key_version": version});
        office.status(&vault.root_token, SIGN_SECONDARY, request) == 200
    };
    let lower = json!({"min_decryption_version": 1, "min_encryption_version": 1});
    assert_eq!(office.status(&vault.root_token, &format!("{key}/config"), lower), 400);
    assert_eq!([signs(1), signs(2)], [false, true]);

    let mut retire_all =
        admin.equip(fleet.command(&["signer", "retire", "--all", "--compromised"]));
    prints(&mut retire_all, "No secondary signer is trusted");
    assert!(!signs(2));
}
