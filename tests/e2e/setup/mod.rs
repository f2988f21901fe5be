//! `kesbox setup`, as docs/setup.md describes it.

mod site;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use kesbox::setup::templates;
use kesbox_harness::{Pki, Token, assert_mentions, manual_block};
use kesbox_policy::PolicySource;
use serde_json::Value;

use self::site::{Site, page};

/// The page's fourth command, for this site.
fn create(site: &Site) -> String {
    site.localised(&page()[0][3].1)
}

/// A template's rules for one application.
pub fn rules_of(template: &str, application: &str) -> Vec<String> {
    let (_, text) = templates::all().find(|(name, _)| *name == template).unwrap();
    let text = text.replace(templates::OWN_KEYS, &format!("{application}-"));
    serde_saphyr::from_str::<PolicySource>(&text).unwrap().allow
}

/// Real MinIO is tested under the rules of its page.
#[test]
fn minios_template_has_the_rules_of_its_page() {
    let page: Value = serde_saphyr::from_str(&manual_block("minio.md", "allow:")).unwrap();
    assert_eq!(page["policy"]["minio"]["allow"], Value::from(rules_of("minio", "minio")));
}

#[test]
fn the_page_leads_to_a_node_that_serves_an_application_and_can_be_recovered() {
    let (site, [set_up, add]) = (Site::new(), page());
    assert!(set_up.len() <= 10);
    let (start, before_start) = set_up.split_last().unwrap();
    assert_eq!(start.1, "systemctl enable --now kesbox");
    let printed = Vec::from_iter(before_start.iter().map(|step| site.follow(step)));
    let ending = ["Published", "reads back whole", "version 1 verifies", "would recover all"];
    assert_mentions(printed.last().unwrap(), &ending);
    assert!(!printed.last().unwrap().contains("not marked as a CA"));
    assert!(site.op("grep -rl AGE-SECRET-KEY .").failure().is_empty());
    assert_mentions(&site.read("sources/manifest.yaml"), &["root: disabled"]);
    let _server = site.start();

    assert_eq!(add.len(), 4);
    site.follow(&add[0]);
    site.until_served("admin", "key info minio-default");
    assert_mentions(&site.as_client("minio", "key dek minio-default").failure(), &["prohibited"]);
    add[1..3].iter().for_each(|step| drop(site.follow(step)));
    assert_mentions(&site.op("kesbox setup add early --as app").failure(), &["is not published"]);
    site.follow(&add[3]);
    site.until_served("minio", "key dek minio-default");
    let key = site.as_client("minio", "key dek minio-default").success();
    let key: Value = serde_json::from_str(&key).unwrap();
    let decrypt = format!("key decrypt minio-default {}", key["ciphertext"].as_str().unwrap());
    let opened = site.as_client("minio", &decrypt).success();
    assert_mentions(&opened, &[key["plaintext"].as_str().unwrap()]);

    // A client that is named by its CA needs no signer for a new key.
    let pki = Pki::create();
    fs::copy(pki.ca_file(), site.file("ca.crt")).unwrap();
    site.op("kesbox setup add shop --as app --issuer ca.crt --san shop.example").success();
    let reviewed = site.op("kesbox bundle review bundle.tar.gz").success();
    assert_mentions(&reviewed, &["Trusts a CA", "shop.example"]);
    add[1..].iter().for_each(|step| drop(site.follow(step)));
    for _renewal in 0..2 {
        let name = rcgen::SanType::DnsName("shop.example".try_into().unwrap());
        let issued = pki.issue(Pki::ed25519_key(), |it| it.subject_alt_names = vec![name]);
        fs::copy(issued.cert_file, site.file("handover/shop.crt")).unwrap();
        fs::copy(issued.key_file, site.file("handover/shop.key")).unwrap();
        site.until_served("shop", "key dek shop-default");
    }

    for allowed in ["key create other", "key rotate other", "key rm other", "key restore other"] {
        site.as_client("admin", allowed).success();
    }
    assert_mentions(&site.as_client("admin", "key rm minio-default").failure(), &["protect"]);
    assert_eq!(site.as_client("minio", "key ls").success().trim(), "minio-default");
    for role in ["admin", "on-call", "auditor"] {
        for allowed in ["status", "key versions other", "policy show minio", "identity ls"] {
            site.as_client(role, allowed).success();
        }
        assert_mentions(&site.as_client(role, &decrypt).failure(), &["prohibited"]);
    }
    for (who, refused) in [
        ("minio", "key dek other"),
        ("on-call", "key rm other"),
        ("auditor", "key rotate other"),
        ("auditor", "identity block handover/minio.crt"),
    ] {
        assert_mentions(&site.as_client(who, refused).failure(), &["prohibited"]);
    }
    site.as_client("on-call", "identity block minio").success();
    site.as_client("minio", &decrypt).failure();

    // The custodian who took no part in the rehearsal has a share that works, too.
    let shares = "--share shares/*-[23].age \
        --identity ../custodian2/.ssh/id_ed25519 ../custodian3/custodian3.key";
    site.op(&format!("kesbox recover export --backup ../safe/kesbox {shares} --out ../kes"))
        .success();
    assert!(site.home("kes").join("keys/minio-default").exists());

    // What was removed stays removed, and nothing is published behind the operator's back.
    site.op("rm clients/auditor.crt handover/auditor.* sources/policies/auditor.yaml").success();
    let before = site.snapshot();
    assert_mentions(&site.op("kesbox setup").success(), &["version 3 verifies"]);
    assert_eq!(site.snapshot(), before);
}

#[test]
fn it_asks_for_its_answers_and_goes_on_after_each_failure() {
    let (site, [steps, _]) = (Site::with_keys(), page());
    let answers = format!(
        "primary.json secondary.json\ncustodian1.pub custodian2.pub custodian3.pub\n\n\
         pkcs11:token=mistyped\n{}\n../safe/kesbox\n\
         kesbox.example 192.0.2.1\n\n\n",
        Token::MODULE
    );
    let failed = site.run("operator", "kesbox setup --pin-file \"$PIN\"", &answers).failure();
    assert_mentions(&failed, &["mistyped", "run `kesbox setup` again"]);
    assert_mentions(&site.op(&create(&site)).failure(), &["other answers"]);
    let other_pin = site.op("umask 077; echo 1 > ../pin; kesbox setup --pin-file ../pin").failure();
    assert_mentions(&other_pin, &["secrets/pin", "overwrites nothing"]);

    // As if it had been killed between a role's key and its certificate.
    let admin = site.read("handover/admin.key");
    site.op("rm config.yaml {handover,clients}/admin.crt sources/policies/admin.yaml").success();
    site.op("kesbox setup").failure();
    assert_eq!(site.read("handover/admin.key"), admin);

    site.op("sed -i s/mistyped/kesbox/ config.yaml; rmdir ../safe").success();
    assert_mentions(&site.op("kesbox setup").failure(), &["continuous copy"]);
    site.op("mkdir ../safe; kesbox setup").success();
    assert_eq!(site.file("shares").read_dir().unwrap().count(), 3);
    let before = site.snapshot();
    let again = site.op("rm once.pub; kesbox setup").success();
    assert_mentions(&again, &["bundle sign", "recover release"]);
    assert_eq!(site.op("stat -c %a config.yaml").success().trim(), "600");
    assert_eq!(site.snapshot(), before);

    [4, 6, 7].into_iter().for_each(|step| drop(site.follow(&steps[step])));
    assert_mentions(&site.op(&steps[8].1).failure(), &["both signatures"]);
    site.follow(&steps[5]);
    // No port is bound that the test has not reserved.
    site.op("sed -i s/127.0.0.1:7373/127.0.0.1:0/ config.yaml").success();
    assert_mentions(
        &site.op("kesbox setup --share custodian1.age").failure(),
        &["2 different shares"],
    );
    site.follow(&steps[8]);

    site.op("rm -r state").success();
    site.op("kesbox setup").failure();
    assert!(!site.file("state/keys.db").exists(), "a new store would hide the loss");
}

#[test]
fn wrong_answers_and_other_peoples_files_stop_it_before_it_writes() {
    let site = Site::with_keys();
    let before = site.snapshot();
    for (right, wrong, reason) in [
        ("primary.json secondary.json", "primary.json", "no secondary signer"),
        ("custodian3.pub", "custodian1.pub", "custodian"),
        ("custodian3.pub", "../custodian3/custodian3.key", "custodian 3"),
        ("--threshold 2", "--threshold 1", "2 or more"),
        ("--threshold 2", "--threshold 4", "threshold"),
        ("../safe/kesbox", "../unmounted/kesbox", "the copy cannot go to"),
        ("../safe/kesbox", "../primary", "the copy cannot go to"),
        ("kesbox.example", "kesbox.example:7373", "leave out any port"),
        ("--host kesbox.example", "", "--host"),
        ("pkcs11:token=kesbox", "kesbox", "the token"),
    ] {
        assert_mentions(&site.op(&create(&site).replace(right, wrong)).failure(), &[reason]);
        assert_eq!(site.snapshot(), before, "{wrong}");
    }
    for name in ["config.yaml", "trust.json", "bundle.tar.gz"] {
        fs::write(site.file(name), "mine").unwrap();
        assert_mentions(&site.op(&create(&site)).failure(), &[name, "overwrites nothing"]);
        assert_eq!(site.read(name), "mine");
        fs::remove_file(site.file(name)).unwrap();
        assert_eq!(site.snapshot(), before, "{name}");
    }
}

#[test]
fn each_template_reaches_only_its_own_keys_and_adding_keeps_what_people_wrote() {
    let site = Site::with_keys();
    site.op(&create(&site)).success();
    site.op(&create(&site)).success();
    site.op("sed -i 's/^version: 1/& # raise me/' sources/manifest.yaml
         printf 'keys:\\n# ours\\n- {match: old, protect: true}\\n' >> sources/manifest.yaml
         chmod 600 config.yaml")
        .success();
    let templates = [
        ("app", "generate encrypt decrypt hmac describe"),
        ("minio", "create generate decrypt hmac describe"),
        ("kubernetes", "encrypt decrypt describe"),
        ("vault", "encrypt decrypt"),
        ("sops", "encrypt decrypt"),
        ("opentofu", "generate decrypt"),
        ("seaweedfs", "encrypt decrypt describe"),
        ("ceph", "generate decrypt"),
    ];
    let (mut allowed, mut denied) = (String::new(), String::new());
    for (name, needs) in templates {
        site.op(&format!("kesbox setup add {name} --as {name}")).success();
        for verb in "create generate encrypt decrypt hmac describe delete rotate import".split(' ')
        {
            let case = |key| format!("- {{identity: {name}, path: /v1/key/{verb}/{name}{key}}}\n");
            denied += &case("_eu-default");
            *(if needs.contains(verb) { &mut allowed } else { &mut denied }) += &case("-default");
        }
    }
    site.op("kesbox identity new --key ../deputy.key --cert ../deputy.crt").success();
    let deputy = "kesbox setup add deputy --as on-call --cert ../deputy.pem";
    site.op(&format!("cat ../deputy.{{key,crt}} > ../deputy.pem; {deputy} --ticket 'SEC #7'"))
        .success();
    assert!(!site.read("clients/deputy.crt").contains("PRIVATE"));
    allowed += "- {identity: deputy, path: /v1/bundle/push}\n";
    fs::write(site.file("all.yaml"), format!("must_allow:\n{allowed}must_deny:\n{denied}"))
        .unwrap();
    site.op("kesbox bundle review bundle.tar.gz --cases all.yaml").success();
    let kept = ["version: 10 # raise me", "# ours", "match: old", "match: ceph-default", "SEC #7"];
    assert_mentions(&site.read("sources/manifest.yaml"), &kept);
    assert_eq!(site.file("config.yaml").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    site.op("touch sources/templates/empty.yaml; cat clients/{admin,auditor}.crt > ../two.crt")
        .success();
    let before = site.snapshot();
    site.op(&format!("{deputy}; kesbox setup add minio --as minio")).success();
    for (arguments, reason) in [
        ("minio-eu --as minio", "no hyphen"),
        ("../x --as app", "must be 1 to 80"),
        ("x --as nginx", "seaweedfs"),
        ("x --as empty", "allows nothing"),
        ("x --as app --issuer ../deputy.crt --san x.example", "not marked as a CA"),
        ("x --as app --issuer ../two.crt --san x.example", "holds 2 certificates"),
        ("minio --as admin", "already"),
        ("deputy --as on-call", "already"),
        ("x --as admin --cert ../deputy.crt", "can have only one"),
        ("x --as app --cert ../deputy.key", "deputy.key"),
    ] {
        assert_mentions(&site.op(&format!("kesbox setup add {arguments}")).failure(), &[reason]);
    }
    assert_eq!(site.snapshot(), before);
}
