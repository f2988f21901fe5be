use kesbox_harness::vectors::{self, bytes, text};
use kesbox_keystore::crypto::NotAuthentic;
use kesbox_keystore::kes_file::{self, KesKey, ParseError};

use crate::{bit_flips, open};

fn file(name: &str) -> String {
    std::fs::read_to_string(vectors::keystore().join(name)).unwrap()
}

fn key(name: &str) -> KesKey {
    kes_file::parse(file(name).as_bytes()).unwrap()
}

#[test]
fn stored_keys_are_read_as_kes_describes_them() {
    for vector in vectors::list("keys", 12) {
        let (key, described) = (key(text(&vector, "name")), &vector["describe"]);
        if !vector["key_bytes"].is_null() {
            assert_eq!(key.master.expose()[..], bytes(&vector, "key_bytes"));
        }
        assert_eq!(key.master.cipher().name(), described["algorithm"]);
        assert_eq!(key.created_by.as_deref(), described["created_by"].as_str());
        let date = key.created_at.map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string());
        assert_eq!(date, described["created_at"]);
        assert_eq!(key.hmac.is_some(), vector["file_format"] == "protobuf");
    }
}

#[test]
fn stored_keys_are_written_back_unchanged() {
    for vector in vectors::list("keys", 12) {
        let name = text(&vector, "name");
        let written = kes_file::write(&key(name));
        assert_eq!(kes_file::parse(written.as_bytes()), Ok(key(name)));
        if vector["file_format"] == "protobuf" {
            assert_eq!(*written, file(name));
        }
    }
    let undated = KesKey { created_at: None, created_by: None, ..key("created") };
    assert_eq!(kes_file::parse(kes_file::write(&undated).as_bytes()), Ok(undated));
}

#[test]
fn stored_keys_survive_editors() {
    for name in ["created", "legacy-aes"] {
        let saved = format!("\u{feff}{}\r\n", file(name));
        assert_eq!(kes_file::parse(saved.as_bytes()), Ok(key(name)));
    }
    let mut wrapped = file("created");
    wrapped.insert_str(76, "\r\n");
    assert_eq!(kes_file::parse(wrapped.as_bytes()), Ok(key("created")));
}

#[test]
fn entries_that_are_not_keys_say_why_without_quoting() {
    let refusal = |entry: &str| kes_file::parse(entry.as_bytes()).unwrap_err();
    assert_eq!(refusal(" \n"), ParseError::Empty);
    assert_eq!(refusal(&"A".repeat(5000)), ParseError::TooLong);
    assert_eq!(refusal("notes to self"), ParseError::UnknownForm);
    assert_eq!(refusal(r#"{"bytes":"AAAA"}"#), ParseError::KeyLength("master key"));
    assert_eq!(refusal(r#"{"ciphertext":"AAAA"}"#), ParseError::Json { line: 1, column: 21 });
    let unknown = file("legacy-aes").replace("AES256-GCM_SHA256", "DES");
    assert_eq!(refusal(&unknown), ParseError::Algorithm("master key"));
    assert!(!refusal(r#"{"bytes":"","created_at":"hunter2"}"#).to_string().contains("hunter2"));
}

#[test]
fn a_cut_entry_never_gives_other_material() {
    for name in ["created-chacha", "legacy-xchacha"] {
        let (whole, original) = (file(name), key(name));
        for cut in (0..whole.len()).filter_map(|end| kes_file::parse(&whole.as_bytes()[..end]).ok())
        {
            assert_eq!((&cut.master, &cut.hmac), (&original.master, &original.hmac));
        }
    }
}

#[test]
fn every_ciphertext_opens() {
    for vector in vectors::list("ciphertexts", 109) {
        let key = key(text(&vector, "key")).master;
        let opened = open(&key, &bytes(&vector, "ciphertext"), &bytes(&vector, "context"));
        assert_eq!(opened, Ok(bytes(&vector, "plaintext")), "{vector}");
    }
}

#[test]
fn every_bad_ciphertext_is_refused() {
    for vector in vectors::list("must_fail", 29) {
        let key = key(text(&vector, "key")).master;
        let opened = open(&key, &bytes(&vector, "ciphertext"), &bytes(&vector, "context"));
        assert_eq!(opened, Err(NotAuthentic), "{vector}");
        assert_eq!(NotAuthentic.to_string(), vector["error"]);
    }
}

/// The legacy forms have parts that nothing authenticates, such as the key ID.
#[test]
fn a_damaged_legacy_ciphertext_never_gives_another_plaintext() {
    let mut vectors = vectors::list("ciphertexts", 109);
    vectors.retain(|vector| vector["format"] != "current" && vector["plaintext"] != "");
    vectors.dedup_by_key(|vector| (vector["format"].clone(), vector["cipher"].clone()));
    assert!(vectors.len() >= 4);
    for vector in vectors {
        let key = key(text(&vector, "key")).master;
        let [whole, context, plaintext] =
            ["ciphertext", "context", "plaintext"].map(|field| bytes(&vector, field));
        for flipped in bit_flips(&whole) {
            assert!(open(&key, &flipped, &context).ok().is_none_or(|opened| opened == plaintext));
        }
        assert!((0..whole.len()).all(|end| open(&key, &whole[..end], &context).is_err()));
    }
}

#[test]
fn every_hmac_matches() {
    for vector in vectors::list("hmacs", 27) {
        let Some(key) = key(text(&vector, "key")).hmac else {
            assert_eq!(vector["status"], 409);
            continue;
        };
        let (message, expected) = (bytes(&vector, "message"), bytes(&vector, "hmac"));
        assert_eq!(key.sign(&message)[..], expected);
        assert!(key.verify(&message, &expected) && !key.verify(&message, &expected[..31]));
    }
}
