//! Everyday commands, from the program's start to its end.

use std::process::Command;

use anyhow::{Result, ensure};
use kesbox_harness::b64;
use serde_json::{Value, json};

use super::Bench;
use crate::site::{KEY, key_names};
use crate::usage::{self, Usage};

const MESSAGE: &str = "a short secret";
const RUNS_A_ROUND: usize = 5;

pub(super) fn run(bench: &Bench) -> Result<()> {
    let Bench { site, page, .. } = bench;
    let (fleet, keys) = (site.fleet(1), key_names(1));
    let (node, vault, key) = (site.serving(&fleet, &keys)?, site.vault(), &keys[0]);
    let time = |work, command: Command, is_right: &dyn Fn(&Value) -> bool| {
        let usage = Usage::median_of(RUNS_A_ROUND * usize::from(bench.rounds), || {
            let (usage, printed) = Usage::of_command(&command)?;
            ensure!(is_right(&serde_json::from_str(&printed)?), "{work} printed {printed}");
            Ok(usage)
        });
        usage.map(|usage| bench.report(work, 1_u64, usage))
    };

    let client = node.root_client();
    let kesbox_opens = |made: &Value| {
        let body = json!({"ciphertext": made["ciphertext"]});
        client.post(&format!("/v1/key/decrypt/{key}"), body).json()["plaintext"].take()
    };
    let vault_opens = |made: &Value| {
        let body = json!({"ciphertext": made["data"]["ciphertext"]});
        vault.post(&format!("transit/decrypt/{KEY}"), body)["data"]["plaintext"].take()
    };
    let vault_write = |operation, argument: &[&str]| {
        let path = format!("transit/{operation}/{KEY}");
        vault.cli(&[&["write", "-force", "-format=json", &path], argument].concat())
    };
    let message = b64(MESSAGE);

    page.heading(&usage::TABLE);
    time("kesbox key dek", node.cli(&["key", "dek", "--json", key]), &|made| {
        kesbox_opens(made) == made["plaintext"]
    })?;
    time("vault write datakey", vault_write("datakey/plaintext", &[]), &|made| {
        vault_opens(made) == made["data"]["plaintext"]
    })?;
    time("kesbox key encrypt", node.cli(&["key", "encrypt", "--json", key, MESSAGE]), &|made| {
        kesbox_opens(made) == message
    })?;
    let plaintext = format!("plaintext={message}");
    time("vault write encrypt", vault_write("encrypt", &[&plaintext]), &|made| {
        vault_opens(made) == message
    })?;
    time("kesbox ls", node.cli(&["ls", "--json"]), &|names| *names == json!(keys))?;
    time("vault list", vault.cli(&["list", "-format=json", "transit/keys"]), &|names| {
        *names == json!([KEY])
    })?;
    page.paragraph("Both connect with a client certificate. CPU and memory are the command's.");
    Ok(())
}
