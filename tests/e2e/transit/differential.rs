//! The same seeded requests, sound and malformed, sent to real Vault and to kesbox.
//!
//! It avoids what docs/transit.md lists as different, and `door` tests that.

use kesbox_harness::Vault;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const REQUESTS: usize = 1500;

type Sender<'a> = &'a dyn Fn(Method, &str, Value) -> (u16, Value);

/// One server, and the ciphertexts that it has made. Both make theirs at the same requests.
struct Side<'a> {
    send: Sender<'a>,
    ciphertexts: Vec<String>,
}

#[test]
#[ignore = "needs conda-forge"]
fn vault_and_kesbox_answer_alike() {
    let (vault, node) = (Vault::running(), Node::running());
    vault.mount("transit", "transit");
    let client = node.root_client();
    let to_vault = |method, path: &str, body| {
        vault.send(&vault.root_token, method, &format!("transit/{path}"), body)
    };
    let to_kesbox = |method, path: &str, body: Value| {
        let reply = client.send(method, &format!("/v1/transit/{path}"), body.to_string());
        (reply.status, serde_json::from_str(&reply.text).unwrap_or_default())
    };
    let sends: [Sender; 2] = [&to_vault, &to_kesbox];
    let mut sides = sends.map(|send| Side { send, ciphertexts: Vec::new() });
    for side in &mut sides {
        side.ask(Method::PUT, "keys/aes", json!({}));
        side.ask(Method::PUT, "keys/chacha", json!({"type": "chacha20-poly1305"}));
        side.ask(Method::PUT, "encrypt/aes", json!({"plaintext": ""}));
    }

    let (mut random, mut successes) = (StdRng::seed_from_u64(1), 0);
    let mut differences = Vec::new();
    for _ in 0..REQUESTS {
        let seed = random.random();
        let [(request, of_vault), (_, of_kesbox)] = sides.each_mut().map(|side| {
            let (method, path, body) = request(&mut StdRng::seed_from_u64(seed), &side.ciphertexts);
            (format!("{method} {path} {body}"), side.ask(method, &path, body))
        });
        successes += usize::from(of_vault.0 == 200);
        if of_vault != of_kesbox {
            differences.push(format!("{request}\n  Vault  {of_vault:?}\n  kesbox {of_kesbox:?}"));
            let common = sides[0].ciphertexts.len().min(sides[1].ciphertexts.len());
            sides.iter_mut().for_each(|side| side.ciphertexts.truncate(common));
        }
    }
    assert!(differences.is_empty(), "{} differ:\n{}", differences.len(), differences.join("\n"));
    assert!((REQUESTS / 3..REQUESTS * 2 / 3).contains(&successes), "{successes}");
}

impl Side<'_> {
    /// The status, and what must be the same of the reply.
    fn ask(&mut self, method: Method, path: &str, body: Value) -> (u16, String) {
        let (status, reply) = (self.send)(method, path, body);
        let is_random = path.starts_with("datakey");
        let essence = match (&reply["errors"], &reply["data"]) {
            (Value::Array(errors), _) => json!(errors.first().map(kind_of_error)),
            (_, data) if data["name"].is_string() => {
                let versions = Vec::from_iter(data["keys"].as_object().unwrap().keys());
                json!([
                    data["name"],
                    data["type"],
                    data["latest_version"],
                    data["exportable"],
                    versions
                ])
            }
            (_, data) => match data["batch_results"].as_array() {
                Some(items) => items.iter().map(|item| self.essence(item, is_random)).collect(),
                None => self.essence(data, is_random),
            },
        };
        (status, essence.to_string())
    }

    fn essence(&mut self, item: &Value, is_random: bool) -> Value {
        if item["error"].is_string() {
            return json!([kind_of_error(&item["error"]), item["reference"]]);
        }
        self.ciphertexts
            .extend(item["ciphertext"].as_str().filter(|_| !is_random).map(String::from));
        let label = |field: &str| Some(item[field].as_str()?.rsplit_once(':')?.0);
        let plaintext = match item["plaintext"].as_str() {
            Some(text) if is_random => json!(text.len()),
            text => json!(text),
        };
        let hmac_length =
            item["hmac"].as_str().and_then(|hmac| Some(hmac.rsplit_once(':')?.1.len()));
        json!([
            label("ciphertext"),
            item["key_version"],
            plaintext,
            hmac_length,
            item["reference"],
            item["keys"]
        ])
    }
}

/// The words by which clients tell errors apart.
fn kind_of_error(error: &Value) -> &'static str {
    let kinds = ["not found", "unsupported path", "unsupported operation", "permission denied"];
    kinds.into_iter().find(|words| error.as_str().unwrap().contains(words)).unwrap_or("bad input")
}

fn request(random: &mut StdRng, ciphertexts: &[String]) -> (Method, String, Value) {
    let key = *["aes", "aes", "aes", "aes", "chacha", "missing"].choose(random).unwrap();
    // Vault would create it.
    let existing = if key == "missing" { "aes" } else { key };
    let write = [Method::PUT, Method::POST].choose(random).unwrap().clone();
    let pick = |random: &mut StdRng, values: &[Value]| values.choose(random).unwrap().clone();
    let bytes = |random: &mut StdRng| match random.random_range(0..12) {
        0 => pick(random, &[json!("aGk"), json!("not base64!"), json!([1]), json!({})]),
        1 => pick(random, &[json!(""), json!("aGk=\n"), json!(1234)]),
        _ => json!(b64(vec![random.random(); random.random_range(1..70)])),
    };
    let sealed = |random: &mut StdRng| {
        let sound = &ciphertexts[random.random_range(0..1000) % ciphertexts.len()];
        let (_, encoded) = sound.rsplit_once(':').unwrap();
        let broken = [
            encoded.to_owned(),
            format!("vault:v999:{encoded}"),
            format!("vault:vx:{encoded}"),
            format!("vault:v1{encoded}"),
            format!("{sound}!"),
            format!("vault:v1:{}", b64([7; 60])),
            "vault:v1:".into(),
            String::new(),
        ];
        json!({"ciphertext": if random.random_ratio(1, 5) && key != "missing" { broken.choose(random).unwrap() } else { sound }})
    };
    let plain = |random: &mut StdRng| match random.random_range(0..12) {
        0 => json!({}),
        1 => json!({"plaintext": bytes(random), "associated_data": "aGk="}),
        2 => json!({"plaintext": bytes(random), "context": "", "key_version": "0", "unknown": 1}),
        _ => json!({"plaintext": bytes(random)}),
    };
    let batch = |random: &mut StdRng, item: &dyn Fn(&mut StdRng) -> Value| {
        let items = (0..random.random_range(0..4)).map(|index| {
            let mut item = item(random);
            item["reference"] = json!(format!("r{index}"));
            item
        });
        let mut body = json!({"batch_input": Value::from_iter(items), "plaintext": null});
        body["partial_failure_response_code"] =
            pick(random, &[Value::Null, json!(207), json!("200")]);
        body
    };
    let text = |_: &mut StdRng| json!({"plaintext": "aGk="});
    match random.random_range(0..40) {
        0..8 => (write, format!("encrypt/{existing}"), plain(random)),
        8..10 => (write, format!("encrypt/{existing}"), batch(random, &text)),
        10..18 => (write, format!("decrypt/{key}"), sealed(random)),
        18..22 => (write, format!("decrypt/{key}"), batch(random, &sealed)),
        22..25 => (write, format!("rewrap/{key}"), sealed(random)),
        25..27 => (write, format!("rewrap/{key}"), batch(random, &sealed)),
        27..31 => {
            let form = ["plaintext", "wrapped"].choose(random).unwrap();
            let bits = pick(
                random,
                &[Value::Null, json!(128), json!("512"), json!(256), json!(100), json!("x")],
            );
            let body = if bits.is_null() { Value::Null } else { json!({"bits": bits}) };
            (write, format!("datakey/{form}/{key}"), body)
        }
        31 => (
            write,
            format!("hmac/{existing}"),
            batch(random, &|random| json!({"input": b64([random.random()])})),
        ),
        32..34 => (write, format!("hmac/{existing}"), json!({"input": bytes(random)})),
        34 => (write, format!("keys/{key}/rotate"), Value::Null),
        35 => (write, format!("keys/{existing}"), json!({})),
        36 | 37 => (Method::GET, format!("keys/{key}"), Value::Null),
        38 => (Method::GET, "keys?list=true".into(), Value::Null),
        _ => {
            let paths = ["encrypt/aes", "encrypt", "nothing/aes", "keys", "keys/aes/nothing"];
            (Method::GET, paths.choose(random).unwrap().to_string(), Value::Null)
        }
    }
}
