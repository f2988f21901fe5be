//! `kesbox migrate`. No KES binary is at hand, so its stores are the files that real releases wrote.

mod aws;
mod config;
mod cut_over;
mod folder;
mod minio;
mod vault;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kesbox_harness::vectors::{self, bytes, text};
use kesbox_harness::{Client, Node, Outcome, Run, kesbox};
use serde_json::{Value, json};
use tempfile::TempDir;

/// KES's working directory, with its configuration file and an `fs` store called `keys`.
pub struct Kes(TempDir);

impl Kes {
    pub fn with_config(yaml: &str) -> Self {
        let kes = Self(TempDir::new().unwrap());
        fs::create_dir(kes.path("keys")).unwrap();
        fs::write(kes.path("kes.yml"), yaml).unwrap();
        kes
    }

    pub fn empty() -> Self {
        Self::with_config("tls: {password: '${NOT_SET}'}\nkeystore:\n  fs:\n    path: ./keys\n")
    }

    pub fn with_vectors() -> Self {
        let kes = Self::empty();
        files_in(&vectors::keystore()).iter().for_each(|(name, entry)| kes.put(name, entry));
        kes
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn put(&self, name: &str, entry: &str) {
        fs::write(self.path("keys").join(name), entry).unwrap();
    }

    /// `kesbox migrate --from kes.yml ARGS`, with no token in reach.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = kesbox();
        command.args(["migrate", "--from", "kes.yml"]).args(args).current_dir(&self.0);
        command
    }

    pub fn migrate_to(&self, node: &Node) -> Command {
        let mut command = node.command(&["migrate", "--json", "--from", "kes.yml", "--to"]);
        command.arg(node.config_file()).current_dir(&self.0);
        command
    }
}

pub fn files_in(folder: &Path) -> BTreeMap<String, String> {
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap())
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).map(read).collect()
}

fn vector_entry(name: &str) -> String {
    fs::read_to_string(vectors::keystore().join(name)).unwrap()
}

/// The JSON report of a run that must end with this exit status.
#[track_caller]
fn report(command: &mut Command, code: i32) -> Value {
    let outcome: Outcome = command.run();
    assert_eq!(outcome.code, Some(code), "{outcome:#?}");
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:#?}"))
}

/// Every key, ciphertext, failure and HMAC of the vectors, through the API.
pub fn assert_serves_the_vectors(client: &Client) {
    for vector in vectors::list("keys", 12) {
        let reply = client.get(&format!("/v1/key/describe/{}", text(&vector, "name"))).ok().json();
        for field in ["name", "algorithm", "created_at", "created_by"] {
            assert_eq!(reply[field], vector["describe"][field], "{vector}");
        }
    }
    let decrypt = |vector: &Value| {
        client.decrypt(text(vector, "key"), &bytes(vector, "ciphertext"), &bytes(vector, "context"))
    };
    for vector in vectors::list("ciphertexts", 109) {
        assert_eq!(decrypt(&vector).ok().json()["plaintext"], vector["plaintext"], "{vector}");
    }
    for vector in vectors::list("must_fail", 29) {
        decrypt(&vector).is_error(400, text(&vector, "error"));
    }
    for vector in vectors::list("hmacs", 27) {
        let path = format!("/v1/key/hmac/{}", text(&vector, "key"));
        let reply = client.post(&path, json!({"message": vector["message"]}));
        match vector["status"].as_u64() {
            Some(200) => assert_eq!(reply.ok().json()["hmac"], vector["hmac"]),
            _ => reply.is_error(409, text(&vector, "error")),
        }
    }
}
