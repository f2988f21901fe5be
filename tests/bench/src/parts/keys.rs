//! The life of a large store: migrated from KES, served, backed up, rewrapped and recovered.

use std::fs;

use anyhow::{Context, Result, ensure};
use kesbox_harness::{Fleet, Node, Run, Token};
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::kes_file::{self, KesKey};

use super::Bench;
use crate::site::{govern, key_names};
use crate::usage::{self, Usage};

const MESSAGE: &[u8] = b"sealed before the migration";
const PROBES: usize = 100;

/// What a node with all the keys can show: their names, and that some of them decrypt.
struct Contents {
    names: Vec<String>,
    ciphertexts: Vec<(String, Vec<u8>)>,
}

pub(super) fn run(bench: &Bench) -> Result<()> {
    let fleet = bench.site.fleet(1);
    bench.page.heading(&usage::TABLE);
    let mut empty = with_custodian(bench, &fleet);
    bench.report("start to ready", 0_u64, bench.median(|| Usage::of_start(empty.stop()))?);
    drop(empty);
    for size in [bench.sizes.keys / 10, bench.sizes.keys] {
        life_of_a_store(bench, &fleet, size)?;
    }
    bench.page.paragraph(
        "The store is SQLite and has a recovery key; the commands may use every core. CPU \
         includes the HSM worker's, and for ls the server's. Peak is the largest process.",
    );
    Ok(())
}

fn life_of_a_store(bench: &Bench, fleet: &Fleet, size: u32) -> Result<()> {
    let once = |work, command| {
        Usage::of_command(&command).map(|(usage, _)| bench.report(work, size, usage))
    };
    let mut node = with_custodian(bench, fleet);
    node.stop();
    let contents = Contents::write_for_kes(&node, size)?;
    once("migrate", node.command(&["migrate", "--from", "kes.yml", "--to", "config.yml"]))?;
    bench.report("first start after it", size, Usage::of_start(&mut node)?);
    bench.report("start to ready", size, bench.median(|| Usage::of_start(node.stop()))?);
    bench.report("ls", size, bench.median(|| contents.list(&node))?);
    contents.check(&node)?;
    node.stop();

    once("store check", node.local(&["store", "check"]))?;
    once("backup", node.local(&["backup", "keys.backup"]))?;

    node.set("hsm.next.key", Token::uri("wrap-2"));
    node.local(&["hsm", "rewrap", "--prepare"]).succeeds();
    once("hsm rewrap", node.local(&["hsm", "rewrap"]))?;
    node.set("hsm.next", ()).set("hsm.key", Token::uri("wrap-2"));
    contents.check(node.start())?;
    node.stop();

    let mut heir = bench.site.node();
    let share = fs::read_dir(node.path("shares"))?.next().context("init wrote no share")??;
    let mut recover = govern(&mut heir, fleet).local(&["recover"]);
    recover.arg("--backup").arg(node.path("keys.backup"));
    recover.arg("--share").arg(share.path()).arg("--identity").arg(node.path("custodian.key"));
    let (usage, printed) = Usage::of_command(&recover)?;
    bench.report("recover", size, usage);
    fleet.resume(&printed, u64::from(size) + 1, &heir.root.identity, bench.site.policies(1));
    contents.check(heir.start())
}

/// A serving node with no keys.
fn with_custodian(bench: &Bench, fleet: &Fleet) -> Node {
    let mut node = bench.site.node();
    let public_key = node.command(&["recover", "new-key", "custodian.key"]).succeeds();
    let mut init = govern(&mut node, fleet).local(&["init", "--shares", "shares"]);
    init.args(["--custodian", public_key.trim(), "--threshold", "1"]).succeeds();
    node.start();
    node
}

impl Contents {
    /// Writes KES's `fs` store and `kes.yml` into the node's folder.
    fn write_for_kes(node: &Node, size: u32) -> Result<Self> {
        fs::write(node.path("kes.yml"), "keystore: {fs: {path: kes}}\n")?;
        fs::create_dir(node.path("kes"))?;
        let (mut names, mut ciphertexts) = (key_names(size), Vec::new());
        names.sort();
        for (index, name) in names.iter().enumerate() {
            let key = KesKey {
                master: MasterKey::generate(Cipher::Aes256),
                hmac: Some(HmacKey::generate()),
                created_at: None,
                created_by: Some(node.root.identity.clone()),
            };
            fs::write(node.path("kes").join(name), kes_file::write(&key))?;
            if index % names.len().div_ceil(PROBES) == 0 {
                let mut ciphertext = Vec::new();
                key.master.seal(MESSAGE, b"", &mut ciphertext);
                ciphertexts.push((name.clone(), ciphertext));
            }
        }
        Ok(Self { names, ciphertexts })
    }

    fn list(&self, node: &Node) -> Result<Usage> {
        let ls = || Usage::of_command(&node.cli(&["ls"]));
        let (server, (client, printed)) = Usage::of_node(node, ls)?;
        ensure!(printed.lines().eq(&self.names), "ls did not print exactly the keys' names");
        Ok(client.with_server(server))
    }

    fn check(&self, node: &Node) -> Result<()> {
        self.list(node)?;
        let client = node.root_client();
        for (name, ciphertext) in &self.ciphertexts {
            let plaintext = client.decrypt(name, ciphertext, b"").bytes("plaintext");
            ensure!(plaintext == MESSAGE, "key {name} gave another plaintext");
        }
        Ok(())
    }
}
