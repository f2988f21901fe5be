//! Keys from creation to purge, and the store that they live in.

mod backup;
mod cache;
mod crash;
mod documents;
mod fleet;
mod formats;
mod header;
mod journal;
mod life;
mod records;
mod rewrap;
mod scale;
mod sharing;
mod standbys;
mod upgrade;
mod versions;
mod went_back;

use std::fs;

use kesbox_harness::{
    Client, DataKey, Method, Minio, Node, Outcome, Reply, Run, Token, eventually,
};
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::kes_file::{self, KesKey};
use rusqlite::{Connection, OptionalExtension};
use serde_json::{Value, json};

use crate::migrate::Kes;

const CONTEXT: &[u8] = b"context";
const ABSENT: &str = "key does not exist";
const NOT_AUTHENTIC: &str = "decryption failed: ciphertext is not authentic";
const UNREADABLE: &str = "failed to read key";

/// A data key, and the name that must go on opening it.
#[derive(Clone)]
struct Sample {
    name: String,
    key: DataKey,
}

impl Sample {
    #[track_caller]
    fn of_new_key(client: &Client, name: &str) -> Self {
        client.create_key(name);
        Self::of(client, name)
    }

    #[track_caller]
    fn of(client: &Client, name: &str) -> Self {
        Self { name: name.into(), key: client.generate(name, CONTEXT) }
    }

    /// Puts a new key in a KES store, for a migration.
    fn of_kes_key(kes: &Kes, name: &str) -> Self {
        let (master, plaintext) = (MasterKey::generate(Cipher::Aes256), name.as_bytes().to_vec());
        let mut ciphertext = Vec::new();
        master.seal(&plaintext, CONTEXT, &mut ciphertext);
        let hmac = Some(HmacKey::generate());
        kes.put(
            name,
            &kes_file::write(&KesKey { master, hmac, created_at: None, created_by: None }),
        );
        Self { name: name.into(), key: DataKey { plaintext, ciphertext } }
    }

    fn decrypt(&self, client: &Client) -> Reply {
        client.decrypt(&self.name, &self.key.ciphertext, CONTEXT)
    }

    #[track_caller]
    fn opens(&self, client: &Client) {
        let reply = self.decrypt(client);
        assert_eq!(reply.status, 200, "{}: {}", self.name, reply.text);
        assert_eq!(reply.bytes("plaintext"), self.key.plaintext, "{}", self.name);
    }
}

#[track_caller]
fn all_open<'a>(node: &Node, samples: impl IntoIterator<Item = &'a Sample>) {
    let client = node.root_client();
    for sample in samples {
        sample.opens(&client);
    }
}

/// Create, rotate or restore, which need no body.
fn change(client: &Client, operation: &str, name: &str) -> Reply {
    client.send(Method::POST, &format!("/v1/key/{operation}/{name}"), "")
}

fn delete(client: &Client, name: &str) -> Reply {
    client.delete(&format!("/v1/key/delete/{name}"))
}

fn describe(client: &Client, name: &str) -> Reply {
    client.get(&format!("/v1/key/describe/{name}"))
}

fn generate(client: &Client, name: &str) -> Reply {
    client.post(&format!("/v1/key/generate/{name}"), json!({}))
}

/// One field of each of a key's versions, oldest first.
#[track_caller]
fn versions(client: &Client, name: &str, field: &str) -> Vec<String> {
    let reply = client.get(&format!("/v1/key/versions/{name}")).json();
    let mut all = reply["versions"].as_array().unwrap().iter();
    all.by_ref().map(|version| version[field].as_str().unwrap().to_owned()).collect()
}

fn hmac(client: &Client, name: &str) -> Vec<u8> {
    client
        .post(&format!("/v1/key/hmac/{name}"), json!({"message": kesbox_harness::b64("message")}))
        .bytes("hmac")
}

fn status(node: &Node) -> Value {
    node.root_client().get("/v1/node/status").json()
}

fn wait_until_ready(node: &Node) {
    let client = node.root_client();
    eventually("the node is ready", || client.get("/v1/ready").status == 200);
}

/// Starts `first` and two more nodes on its store.
fn three_nodes(first: Node, attach: impl Fn(&mut Node) -> &mut Node) -> [Node; 3] {
    let (second, third) = (first.sibling(), first.sibling());
    let mut nodes = [first, second, third];
    for (node, how) in nodes.iter_mut().zip(["--no-recovery", "--join", "--join"]) {
        attach(node).local(&["init", how]).succeeds();
        wait_until_ready(node.start());
    }
    nodes
}

/// Runs `job(0)` to `job(count - 1)`, each on its own thread, as nearly together as can be.
fn at_once<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, job) = (&std::sync::Barrier::new(count), &job);
    std::thread::scope(|scope| {
        let racer = |index| {
            scope.spawn(move || {
                start.wait();
                job(index)
            })
        };
        let threads: Vec<_> = (0..count).map(racer).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Names a new key in the node's token as `hsm.next`, and creates it.
fn prepare_rewrap(node: &mut Node, label: &str) {
    node.set("hsm.next.key", Token::uri(label));
    node.local(&["hsm", "rewrap", "--prepare"]).succeeds();
}

fn adopt_next(node: &mut Node, label: &str) {
    node.set("hsm.key", Token::uri(label)).set("hsm.next", Value::Null);
}

/// Shows what is missing and accepts it. Returns what was shown.
#[track_caller]
fn accept_loss(node: &Node) -> String {
    let shown = node.local(&["store", "accept"]).run();
    assert_eq!(shown.code, Some(1), "{shown:?}");
    let code = shown.stderr.split_whitespace().next_back().unwrap();
    node.local(&["store", "accept", "--confirm", code]).succeeds();
    shown.stdout
}

fn make_encrypted_bucket(minio: &Minio) {
    minio.make_bucket("data");
    minio.mc(&["encrypt", "set", "sse-s3", "local/data"]).succeeds();
}

/// A restart after which no key is warm, since the store no longer says which were in use.
pub fn restart_cold(node: &mut Node) -> &mut Node {
    Rows::of(node.stop()).0.execute("DELETE FROM entries WHERE path LIKE 'used/%'", []).unwrap();
    node.start()
}

/// The object holds its own name.
fn put_object(minio: &Minio, name: &str) -> Outcome {
    let object = format!("local/data/{name}");
    minio.mc(&["pipe", "--part-size=5MiB", &object]).run_with_input(name.as_bytes())
}

fn get_object(minio: &Minio, name: &str) -> Outcome {
    minio.mc(&["cat", &format!("local/data/{name}")]).run()
}

/// Replaces a file in one step.
fn put_file(node: &Node, from: &str, to: &str) {
    fs::copy(node.path(from), node.path("draft")).unwrap();
    fs::rename(node.path("draft"), node.path(to)).unwrap();
}

/// The node's SQLite store, as someone sees it who can write the file.
struct Rows(Connection);

impl Rows {
    fn of(node: &Node) -> Self {
        Self::in_file(node, "keys.db")
    }

    fn in_file(node: &Node, file: &str) -> Self {
        let db = Connection::open(node.path(file)).unwrap();
        db.busy_timeout(kesbox_harness::PATIENCE).unwrap();
        Self(db)
    }

    fn get(&self, path: &str) -> Option<Vec<u8>> {
        let query = "SELECT value FROM entries WHERE path = ?";
        self.0.query_row(query, [path], |row| row.get(0)).optional().unwrap()
    }

    fn set(&self, path: &str, value: Option<Vec<u8>>) {
        let changed = match value {
            Some(value) => self.0.execute("REPLACE INTO entries VALUES (?, ?)", (path, value)),
            None => self.0.execute("DELETE FROM entries WHERE path = ?", [path]),
        };
        assert_eq!(changed, Ok(1), "{path}");
    }

    /// Edits the JSON of a value, and keeps its format byte and tag.
    fn edit(&self, path: &str, change: impl FnOnce(&mut Value)) {
        let stored = self.get(path).unwrap();
        let (prefix, json) = stored.split_at(33);
        let mut value = serde_json::from_slice(json).unwrap();
        change(&mut value);
        self.set(path, Some([prefix, value.to_string().as_bytes()].concat()));
    }

    fn paths(&self, prefix: &str) -> Vec<String> {
        let mut query = self.0.prepare("SELECT path FROM entries ORDER BY path").unwrap();
        let paths = query.query_map([], |row| row.get::<_, String>(0)).unwrap();
        paths.map(Result::unwrap).filter(|path| path.starts_with(prefix)).collect()
    }
}
