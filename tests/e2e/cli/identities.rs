//! `kesbox identity`, as far as it needs no server.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use kesbox_harness::vectors::{self, text};
use kesbox_harness::{Run, kesbox, tool};
use tempfile::TempDir;

use super::{assert_mentions, json_of};

const NEW_FILES: [&str; 5] = ["new", "--key", "a.key", "--cert", "a.crt"];

fn identity(folder: &TempDir, args: &[&str]) -> Command {
    let mut command = kesbox();
    command.current_dir(folder).arg("identity").args(args);
    command
}

#[test]
fn api_keys_have_the_identities_that_kes_gave_them() {
    let folder = TempDir::new().unwrap();
    for vector in vectors::list("api_keys", 5) {
        let (key, expected) = (text(&vector, "api_key"), text(&vector, "identity"));
        for args in [&["of", key][..], &[key], &["of", &key["kes:v1:".len()..]]] {
            assert_eq!(identity(&folder, args).succeeds(), expected);
        }
        let piped = identity(&folder, &["of"]).run_with_input(format!("{key}\r\n").as_bytes());
        assert_eq!(piped.success(), expected);
    }
    for vector in vectors::list("invalid_api_keys", 4) {
        let key = text(&vector, "api_key");
        let error = identity(&folder, &["of", key]).fails();
        assert!(error.contains("not an API key") && !error.contains(&key[8..20]), "{error}");
    }
}

#[test]
fn certificates_have_the_identities_that_kes_gave_them_however_they_are_saved() {
    let folder = TempDir::new().unwrap();
    for vector in vectors::list("certificates", 4) {
        let pem = text(&vector, "pem");
        for saved in
            [pem.to_owned(), format!("\u{feff}Issued today\r\n{}\r\n", pem.replace('\n', "\r\n"))]
        {
            fs::write(folder.path().join("c.crt"), saved).unwrap();
            for args in [&["of", "c.crt"][..], &["c.crt"]] {
                assert_eq!(identity(&folder, args).succeeds(), text(&vector, "identity"));
            }
        }
        fs::write(folder.path().join("c.crt"), &pem[..pem.len() / 2]).unwrap();
        assert_mentions(&identity(&folder, &["of", "c.crt"]).fails(), &["c.crt", "cut short"]);
    }
}

#[test]
fn a_new_api_key_and_its_files_are_one_identity() {
    let folder = TempDir::new().unwrap();
    let flags = [
        "my-app",
        "--ip",
        "10.1.2.3",
        "--ip",
        "::1",
        "--dns",
        "kes.example",
        "--expiry",
        "48h",
        "--json",
    ];
    let made = json_of(identity(&folder, &[&NEW_FILES[..], &flags].concat()));
    for source in [text(&made, "api_key"), "a.key", "a.crt"] {
        assert_eq!(identity(&folder, &["of", source]).succeeds(), made["identity"]);
    }
    assert_eq!(identity(&folder, &["a.key"]).succeeds(), made["api_key"]);
    assert_eq!(
        fs::metadata(folder.path().join("a.key")).unwrap().permissions().mode() & 0o777,
        0o600
    );

    let openssl = |args: &str| tool("openssl").current_dir(&folder).args(args.split(' ')).run();
    assert_eq!(
        openssl("pkey -in a.key -pubout").success(),
        openssl("x509 -in a.crt -noout -pubkey").success()
    );
    let expected =
        ["my-app", "10.1.2.3", "0:0:1", "kes.example", "CA:FALSE", "Client Auth", "Server Auth"];
    assert_mentions(&openssl("x509 -in a.crt -noout -text").success(), &expected);
    let lasts = |hours: u32| {
        openssl(&format!("x509 -in a.crt -noout -checkend {}", hours * 3600)).code == Some(0)
    };
    assert!(lasts(47) && !lasts(49));
    let behind = jiff::Timestamp::now().as_second() - 600;
    openssl(&format!("verify -attime {behind} -partial_chain -trusted a.crt a.crt")).success();
}

#[test]
fn without_files_only_an_api_key_is_made() {
    let folder = TempDir::new().unwrap();
    let key = identity(&folder, &[]).succeeds();
    assert!(key.starts_with("kes:v1:") && key.len() == 51, "{key}");
    assert_ne!(key, identity(&folder, &[]).succeeds());

    let printed = identity(&folder, &["new"]).succeeds();
    let key = printed.split_whitespace().find(|word| word.starts_with("kes:v1:")).unwrap();
    assert_mentions(&printed, &[&identity(&folder, &["of", key]).succeeds()]);
    for flags in [&["--key", "a.key"][..], &["--dns", "a"], &["--encrypt"]] {
        assert_eq!(identity(&folder, &["new"]).args(flags).run().code, Some(2));
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn an_existing_key_is_replaced_only_by_force_and_only_if_all_else_works() {
    let folder = TempDir::new().unwrap();
    let current = || identity(&folder, &["of", "a.key"]).succeeds();
    identity(&folder, &NEW_FILES).succeeds();
    let first = current();
    assert_mentions(&identity(&folder, &NEW_FILES).fails(), &["a.key exists", "--force"]);
    for cert in ["./a.key", "absent/a.crt", "."] {
        identity(&folder, &["new", "-f", "--key", "a.key", "--cert", cert]).fails();
    }
    for [flag, value] in [["--dns", "kes.example:7373"], ["--expiry", "0s"]] {
        let error = identity(&folder, &NEW_FILES).args(["-f", flag, value]).fails();
        assert_mentions(&error, &[flag]);
    }
    assert_eq!(current(), first);
    identity(&folder, &NEW_FILES).arg("--force").succeeds();
    assert_ne!(current(), first);
}

#[test]
fn an_encrypted_key_needs_its_password_and_is_not_printed() {
    let folder = TempDir::new().unwrap();
    let with_password = |password: &str, args: &[&str]| {
        identity(&folder, args).env("MINIO_KMS_KES_KEY_PASSWORD", password).run()
    };
    let printed = with_password("sesame", &[&NEW_FILES[..], &["--encrypt"]].concat()).success();
    assert!(!printed.contains("kes:v1:"), "{printed}");
    assert_mentions(&printed, &[&with_password("sesame", &["of", "a.key"]).success()]);
    assert_mentions(&with_password("barley", &["of", "a.key"]).failure(), &["password"]);
}
