use std::fs;

use jiff::Timestamp;
use kesbox_harness::Fleet;
use kesbox_policy::Manifest;
use tempfile::TempDir;

use super::*;

fn sheet() -> String {
    let operator = "ab".repeat(32);
    format!(
        "fleet: prod\nversion: 2\noperators: [{operator}]\nfirewall:\n  clients: []\n  operators: []\n"
    )
}

fn folder(trust: &str, extra: &[(&str, &str)]) -> Result<Folder> {
    let (root, sheet) = (TempDir::new().unwrap(), sheet());
    for (path, text) in [(SHEET, &*sheet), (TRUST, trust), (CONFIG, "shared\n")].iter().chain(extra)
    {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    Folder::read(root.path())
}

fn trust() -> String {
    fs::read_to_string(Fleet::create().trust_file()).unwrap()
}

fn pack(folder: &Folder, keys: &[&SealingKey]) -> Result<Candidate> {
    let manifest = Manifest::new("prod", 2, Timestamp::UNIX_EPOCH, "ann", "T-1", None);
    let recipients: Vec<_> = keys.iter().map(|key| key.recipient().parse().unwrap()).collect();
    folder.to_bundle(&Manifest { kind: KIND.into(), ..manifest }, &recipients)
}

fn text<'a>(settings: &'a Settings, path: &str) -> &'a str {
    str::from_utf8(&settings.content.files[path].0).unwrap()
}

#[test]
fn each_appliance_takes_its_own_files_over_the_shared_ones() {
    let files = [("nodes/a/config.yaml", "a's"), ("nodes/ab/network/x.network", "ab's")];
    let (bundle, key) =
        (pack(&folder(&trust(), &files).unwrap(), &[]).unwrap(), SealingKey::generate());
    let [a, b] = ["a", "b"].map(|name| Settings::of_bundle(&bundle, name, &key, None).unwrap());
    assert_eq!((text(&a, CONFIG), text(&b, CONFIG)), ("a's", "shared\n"));
    assert_eq!(Vec::from_iter(a.content.files.keys()), [SHEET, CONFIG, TRUST]);
}

#[test]
fn a_lone_signer_and_a_lack_of_custodians_are_risks() {
    let risks = |trust: &str, files: &[(&str, &str)]| {
        risks_in(&pack(&folder(trust, files).unwrap(), &[]).unwrap()).unwrap().join("\n")
    };
    let lone = risks(&trust(), &[]);
    for part in ["no custodians", "one primary signer", "one secondary signer"] {
        assert!(lone.contains(part), "{lone}");
    }

    let [mut both, spares] = [(); 2].map(|()| Trust::parse(&trust()).unwrap().file().clone());
    for mut spare in spares.trusted_signers {
        spare.name.insert_str(0, "spare-");
        both.trusted_signers.push(spare);
    }
    let [a, b] = [(); 2].map(|()| kesbox_keystore::recovery::Custodian::generate().1);
    let sheet = format!("{}recovery: {{threshold: 2, custodians: [{a}, {b}]}}\n", sheet());
    assert_eq!(risks(&Trust::new(both.clone()).unwrap().to_json(), &[(SHEET, &sheet)]), "");
    both.min_key_versions.insert(format!("spare-{}", Fleet::PRIMARY), 2);
    let withdrawn = risks(&Trust::new(both).unwrap().to_json(), &[(SHEET, &sheet)]);
    assert!(
        withdrawn.contains("one primary") && !withdrawn.contains("one secondary"),
        "{withdrawn}"
    );
}

#[test]
fn secrets_travel_sealed_and_stay_when_left_out() {
    let (trust, key, other) = (trust(), SealingKey::generate(), SealingKey::generate());
    let with_pin = folder(&trust, &[("hsm/secrets/pin", "pin-5309"), ("old.crt", "")]).unwrap();
    assert!(pack(&with_pin, &[]).unwrap_err().to_string().contains("--seal-to"));
    let bundle = pack(&with_pin, &[&key]).unwrap();
    assert!(bundle.files().all(|(_, file)| memchr::memmem::find(file, b"pin-5309").is_none()));
    let refusal = Settings::of_bundle(&bundle, "a", &other, None).err().unwrap();
    assert!(refusal.to_string().contains("not sealed to this appliance"));

    let first = Settings::of_bundle(&bundle, "a", &key, None).unwrap();
    let without = pack(&folder(&trust, &[]).unwrap(), &[]).unwrap();
    let second = Settings::of_bundle(&without, "a", &key, Some(&first)).unwrap();
    assert_eq!(text(&second, "hsm/secrets/pin"), "pin-5309");
    assert!(!second.content.files.contains_key("old.crt"));
}

#[test]
fn an_hsm_that_leaves_the_configuration_takes_its_secrets_with_it() {
    let (trust, key) = (trust(), SealingKey::generate());
    let take = |config: &str, secrets: &[&str], current| {
        let secrets = secrets.iter().map(|path| (*path, "5309"));
        let files = Vec::from_iter(secrets.chain([("nodes/a/config.yaml", config)]));
        let bundle = pack(&folder(&trust, &files).unwrap(), &[&key]).unwrap();
        Settings::of_bundle(&bundle, "a", &key, current).unwrap()
    };
    let [one, more] =
        ["one", "one-more"].map(|it| format!("{{socket: /run/kesbox-hsm-{it}.sock}}"));
    let staying = ["hsm/one-more/secrets/pin", "hsm/secrets/pin", "hsm/vendor/secrets/key"];
    let all = [&staying[..], &["hsm/one/secrets/pin"]].concat();
    let first = take(&format!("hsm: {{standby: [{one}, {more}]}}"), &all, None);
    let second = take(&format!("hsm: {more} # and once {one}"), &[], Some(&first));
    assert_eq!(Vec::from_iter(second.content.files.keys().filter(|it| is_secret(it))), staying);
}

#[test]
fn files_as_editors_leave_them_give_the_same_digest() {
    let trust = trust();
    let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let (sheet, config) = (saved(&sheet()), saved("shared\n"));
    let files = [(SHEET, &*sheet), (CONFIG, &config), ("config.yaml~", ""), (".git/HEAD", "")];
    let [clean, messy] = [folder(&trust, &[]), folder(&saved(&trust), &files)];
    assert_eq!(
        pack(&clean.unwrap(), &[]).unwrap().digest(),
        pack(&messy.unwrap(), &[]).unwrap().digest()
    );
}

#[test]
fn mistakes_are_named_before_anyone_signs() {
    let (trust, sheet) = (trust(), sheet());
    for (path, content, complaint) in [
        ("server.key", "-----BEGIN PRIVATE KEY-----", "server.key holds a private key"),
        ("nodes/secrets/server.key", "-----BEGIN PRIVATE KEY-----", "holds a private key"),
        ("nodes/a/trust.json", &trust, "a fleet has only one trust.json"),
        ("network/eth0.conf", "", "only systemd-networkd's"),
        ("secrets/environment", "# S3\nexport KEY=x", "line 2: write SECRET_NAME=value"),
        ("hsm/secrets/worker.env", "A=b", "signers must be able to read"),
        (TRUST, "{}", TRUST),
        (SHEET, &sheet.replace("clients", "client"), "line 5"),
        (SHEET, &sheet.replace(&"ab".repeat(32), ""), "`operators` is empty"),
        (SHEET, &format!("{sheet}confirm_within: 1s"), "from 10s to 1h"),
        (SHEET, &format!("{sheet}recovery: {{custodians: [], threshold: 1}}"), "0 custodians"),
    ] {
        let error = format!("{:#}", folder(&trust, &[(path, content)]).err().expect(complaint));
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn the_appliance_refuses_what_a_hand_packed_bundle_could_hide_from_signers() {
    let (trust, key) = (trust(), SealingKey::generate());
    let honest = pack(&folder(&trust, &[]).unwrap(), &[]).unwrap();
    let with = |(path, content): (String, Vec<u8>)| {
        let files = honest.files().filter(|(path, _)| *path != "manifest.json");
        let files = files.map(|(path, file)| (path.to_owned(), file.to_vec()));
        let files = files.chain([(path, content)]).collect();
        let bundle = Candidate::of_files(honest.manifest(), files).unwrap();
        Settings::of_bundle(&bundle, "a", &key, None).map(drop).map_err(|e| format!("{e:#}"))
    };
    let variables = |text: &str| {
        let recipient = key.recipient().parse().unwrap();
        secrets::seal(
            "secrets/environment",
            text.as_bytes(),
            &Trust::parse(&trust).unwrap(),
            &[recipient],
        )
        .unwrap()
    };
    with(variables("# S3\nSECRET_KEY=x\n")).unwrap();
    for (file, complaint) in [
        (variables("LD_PRELOAD=/etc/kesbox/secrets/x.so"), "SECRET_NAME"),
        (variables("SECRET_A=1\rLD_PRELOAD=x.so"), "SECRET_NAME"),
        (("nodes/a/trust.json".into(), trust.clone().into()), "only one trust.json"),
        (("hsm/worker.env".into(), b"# \xff\nA=b".into()), "not UTF-8"),
        (("network/a.network".into(), b"# \xff".into()), "not UTF-8"),
    ] {
        assert!(with(file).unwrap_err().contains(complaint), "{complaint}");
    }
}

/// Settings under `trust`, into which their author has put a file that someone else sealed.
fn carrying(trust: &str, path: &str, sealed: &[u8]) -> Candidate {
    let plain = pack(&folder(trust, &[]).unwrap(), &[]).unwrap();
    let files = plain.files().filter(|(path, _)| *path != "manifest.json").chain([(path, sealed)]);
    let files = files.map(|(path, file)| (path.to_owned(), file.to_vec()));
    Candidate::of_files(plain.manifest(), files.collect()).unwrap()
}

#[test]
fn a_sealed_secret_opens_only_for_its_signers_and_at_its_path() {
    const PIN: &str = "hsm/secrets/pin.age";
    let (real, own, key) = (trust(), trust(), SealingKey::generate());
    let to: SealingRecipient = key.recipient().parse().unwrap();
    let signers = Trust::parse(&real).unwrap();
    let (_, sealed) =
        seal("hsm/secrets/pin", b"5309", &signers, std::slice::from_ref(&to)).unwrap();
    let take = |trust: &str, path, file: &[u8], current| {
        Settings::of_bundle(&carrying(trust, path, file), "a", &key, current)
    };
    let refusal = |taken: Result<Settings>| taken.err().unwrap().to_string();
    let enrolled = take(&real, PIN, &sealed, None).unwrap();
    assert_eq!(text(&enrolled, "hsm/secrets/pin"), "5309");

    // Under the operator's own signers, at enrolment or after it, or with one of theirs added.
    assert!(refusal(take(&own, PIN, &sealed, None)).contains("other signers"));
    let taken_over = take(&own, "note", b"", None).unwrap();
    assert!(refusal(take(&own, PIN, &sealed, Some(&taken_over))).contains("other signers"));
    let (mut wider, mut added) =
        (signers.file().clone(), Trust::parse(&own).unwrap().file().clone());
    let mut signer = added.trusted_signers.remove(0);
    signer.name.insert_str(0, "other-");
    wider.trusted_signers.push(signer);
    let wider = serde_json::to_string(&wider).unwrap();
    assert!(refusal(take(&wider, PIN, &sealed, None)).contains("other signers"));
    // The real signers may add one themselves.
    take(&wider, PIN, &sealed, Some(&enrolled)).unwrap();

    assert!(refusal(take(&real, "secrets/x.age", &sealed, None)).contains("was sealed as"));
    let mut retagged = sealed.clone();
    retagged[memchr::memmem::find(&sealed, b"kesbox-secret").unwrap()] = b'x';
    assert!(key.decrypt(&sealed).is_ok() && key.decrypt(&retagged).is_err());

    // A plain age file serves only where the first release stored the settings in force.
    let unbound = to.encrypt(b"5309").unwrap();
    for current in [None, Some(&enrolled)] {
        assert!(refusal(take(&real, PIN, &unbound, current)).contains("does not name its signers"));
    }
    let Content { name, digest, files, .. } = &enrolled.content;
    let stored = serde_json::json!({"name": name, "digest": digest, "files": files});
    let upgraded: Settings = serde_json::from_value(stored).unwrap();
    take(&real, PIN, &unbound, Some(&upgraded)).unwrap();
    assert!(refusal(take(&real, "secrets/x.age", &sealed, Some(&upgraded))).contains("sealed as"));
}

#[test]
fn only_credentials_may_be_hidden_from_signers() {
    let (trust, key) = (trust(), SealingKey::generate());
    let refusal = |path, content: &[u8]| {
        let taken = Settings::of_bundle(&carrying(&trust, path, content), "a", &key, None);
        taken.err().map(|error| format!("{error:#}"))
    };
    let credentials = "tls: {key: secrets/k, password: '${SECRET_P}', ca: /etc/kesbox/ca.crt}\n\
        admin: {identity: 1234556789012345678901234567890123456789012345678901234567890123}\n\
        keystore: {etcd: {prefix: secrets, tls: {key: secrets/e}}}\n\
        bundles: {s3: {access_key: '${SECRET_A}', secret_key: '${SECRET_S}'}}";
    assert_eq!(refusal(CONFIG, credentials.as_bytes()), None);

    for (config, setting) in [
        ("admin: {identity: '${SECRET_ADMIN}'}", "admin.identity"),
        (r#"admin: {identity: " \x24{ SECRET_ADMIN } "}"#, "admin.identity"),
        ("admin: {identity: !!binary JHtTRUNSRVRfQX0=}", "admin.identity"),
        ("tls: {password: &p '${SECRET_P}'}\nadmin: {identity: *p}", "admin.identity"),
        ("admin: {<<: {identity: '${SECRET_A}'}}", "admin.identity"),
        ("tls: {auth: '${SECRET_AUTH}'}", "tls.auth"),
        ("hsm: {next: {key: '${SECRET_KEY}'}}", "hsm.next.key"),
        ("keystore: {etcd: {endpoints: ['${SECRET_ETCD}']}}", "keystore.etcd.endpoints"),
        ("bundles: {trust: secrets/trust.json}", "bundles.trust"),
        ("bundles: {trust: /etc/kesbox/./secrets/trust.json}", "bundles.trust"),
        ("bundles: {trust: /var/lib/kesbox/agent/trust.json}", "bundles.trust"),
        ("tls: {ca: secrets}", "tls.ca"),
        ("tls: {ca: ../../../../proc/self/environ}", "tls.ca"),
    ] {
        for path in [CONFIG, "nodes/a/config.yaml"] {
            let at_the_appliance = refusal(path, config.as_bytes()).expect(config);
            let at_the_desk = format!("{:#}", folder(&trust, &[(path, config)]).err().unwrap());
            assert!(at_the_appliance.contains(setting), "{at_the_appliance}");
            assert!(at_the_desk.contains(setting), "{at_the_desk}");
        }
    }
    assert!(refusal("trust.json.age", trust.as_bytes()).unwrap().contains("may end in .age"));
    assert!(refusal("ca.crt", b"\xff\n-----BEGIN").unwrap().contains("not UTF-8"));
}
