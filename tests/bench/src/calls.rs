//! The requests of each kind of work, and how their replies are checked.
//!
//! Every request is first sent by an ordinary client, and what it encrypts is decrypted again.
//! Under load, each reply is then compared with that sample.

use anyhow::{Result, ensure};
use kesbox_harness::{Client, Method, b64};
use memchr::memmem::Finder;
use serde_json::{Value, json};

use crate::scenario::{BULK_ITEMS, LARGE_MESSAGE, Work};

/// What MinIO sends with an upload.
const CONTEXT: &str = r#"{"photos":"photos/2026/holiday/IMG_0042.jpg"}"#;

pub struct Call {
    pub path: String,
    pub body: Vec<u8>,
    expected: Expected,
}

enum Expected {
    Exactly(Vec<u8>),
    /// For replies with random parts: the sample's length, and a text as often as it has it.
    Like {
        length: usize,
        text: Box<Finder<'static>>,
        times: usize,
    },
}

#[derive(Clone)]
pub enum Api {
    Kes,
    Transit { token: String },
    Floor,
}

impl Call {
    pub fn check(&self, reply: &[u8]) -> Result<()> {
        let right = match &self.expected {
            Expected::Exactly(sample) => reply == sample,
            Expected::Like { length, text, times } => {
                reply.len() == *length && text.find_iter(reply).count() == *times
            }
        };
        ensure!(
            right,
            "wrong reply to {}: {}",
            self.path,
            reply[..reply.len().min(300)].escape_ascii()
        );
        Ok(())
    }
}

impl Api {
    /// `None` if the server has no route for this work.
    pub fn call(&self, client: &Client, work: Work, key: &str) -> Result<Option<Call>> {
        let sampler = Sampler { api: self, client, key };
        let call = match self {
            Self::Kes => sampler.kes(work),
            Self::Transit { .. } => sampler.transit(work),
            Self::Floor => Ok(Call {
                path: format!("/v1/key/generate/{key}"),
                body: json!({"context": b64(CONTEXT)}).to_string().into(),
                expected: Expected::Exactly(crate::floor::BODY.into()),
            }),
        };
        match call {
            Err(error) if error.is::<NoRoute>() => Ok(None),
            call => call.map(Some),
        }
    }

    /// The headers of MinIO's requests, and Vault's token.
    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = vec![
            ("content-type", "application/json".into()),
            ("accept-encoding", "gzip".into()),
            ("user-agent", "Go-http-client/2.0".into()),
        ];
        if let Self::Transit { token } = self {
            headers.push(("x-vault-token", token.clone()));
        }
        headers
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the server has no such route")]
struct NoRoute;

struct Sampler<'a> {
    api: &'a Api,
    client: &'a Client,
    key: &'a str,
}

struct Sample {
    call: Call,
    reply: Value,
}

impl Sampler<'_> {
    fn kes(&self, work: Work) -> Result<Call> {
        let context = b64(CONTEXT);
        let to_open = |made: &Value| json!({"ciphertext": made["ciphertext"], "context": context});
        let (made, opened) = match work {
            Work::Hmac => return Ok(self.send("hmac", json!({"message": context}))?.call),
            Work::Generate | Work::Decrypt => {
                let made = self.send("generate", json!({"context": context}))?;
                let opened = self.send("decrypt", to_open(&made.reply))?;
                same_plaintexts([&made.reply], [&opened.reply])?;
                (made, opened)
            }
            Work::BulkGenerate | Work::BulkDecrypt => {
                let made = self
                    .send("bulk/generate", vec![json!({"context": context}); BULK_ITEMS].into())?;
                let opened =
                    self.send("bulk/decrypt", items(&made.reply).map(to_open).collect())?;
                same_plaintexts(items(&made.reply), items(&opened.reply))?;
                (made, opened)
            }
            Work::EncryptLarge | Work::DecryptLarge => {
                let message = json!({"plaintext": large_message(), "context": context});
                let made = self.send("encrypt", message.clone())?;
                let opened = self.send("decrypt", to_open(&made.reply))?;
                same_plaintexts([&message], [&opened.reply])?;
                (made, opened)
            }
        };
        Ok(if decrypts(work) { opened.call } else { made.like("\"ciphertext\"") })
    }

    /// Vault gets the cheaper job: a plain key and no context.
    fn transit(&self, work: Work) -> Result<Call> {
        let to_open = |made: &Sample| json!({"ciphertext": made.reply["data"]["ciphertext"]});
        let message = match work {
            Work::BulkGenerate => return Err(NoRoute.into()),
            Work::Hmac => {
                let signed = self.send("hmac", json!({"input": b64(CONTEXT)}))?;
                let hmac = text_start(&signed.reply["data"]["hmac"]);
                return Ok(signed.like(&hmac));
            }
            Work::EncryptLarge | Work::DecryptLarge => Some(json!({"plaintext": large_message()})),
            Work::Generate | Work::Decrypt | Work::BulkDecrypt => None,
        };
        let made = match &message {
            Some(message) => self.send("encrypt", message.clone())?,
            None => self.send("datakey/plaintext", json!({}))?,
        };
        let original = message.unwrap_or_else(|| made.reply["data"].clone());
        let mut opened = self.send("decrypt", to_open(&made))?;
        same_plaintexts([&original], [&opened.reply["data"]])?;
        if work == Work::BulkDecrypt {
            opened =
                self.send("decrypt", json!({"batch_input": vec![to_open(&made); BULK_ITEMS]}))?;
            same_plaintexts(
                [&original; BULK_ITEMS],
                items(&opened.reply["data"]["batch_results"]),
            )?;
        }
        Ok(match decrypts(work) {
            true => opened.like(&text_start(&original["plaintext"])),
            false => made.like("\"ciphertext\""),
        })
    }

    fn send(&self, operation: &str, body: Value) -> Result<Sample> {
        let family = if matches!(self.api, Api::Kes) { "key" } else { "transit" };
        let (path, body) = (format!("/v1/{family}/{operation}/{}", self.key), body.to_string());
        let mut request = self.client.request(Method::POST, &path).body(body.clone());
        for (name, value) in self.api.headers() {
            request = request.header(name, value);
        }
        let response = request.send()?;
        let (status, text) = (response.status(), response.text()?);
        ensure!(status != 404 || !operation.starts_with("bulk/"), NoRoute);
        ensure!(status == 200, "{path}: {status}: {:.300}", text.escape_debug().to_string());
        let reply = serde_json::from_str(&text)?;
        Ok(Sample {
            call: Call { path, body: body.into(), expected: Expected::Exactly(text.into()) },
            reply,
        })
    }
}

impl Sample {
    fn like(self, text: &str) -> Call {
        let Expected::Exactly(sample) = &self.call.expected else { return self.call };
        let text = Box::new(Finder::new(text).into_owned());
        let (length, times) = (sample.len(), text.find_iter(sample).count());
        Call { expected: Expected::Like { length, text, times }, ..self.call }
    }
}

fn decrypts(work: Work) -> bool {
    matches!(work, Work::Decrypt | Work::BulkDecrypt | Work::DecryptLarge)
}

fn same_plaintexts<'a>(
    sent: impl IntoIterator<Item = &'a Value>,
    received: impl IntoIterator<Item = &'a Value>,
) -> Result<()> {
    let plaintext = |item: &'a Value| item["plaintext"].as_str();
    let sent: Vec<_> = sent.into_iter().map(plaintext).collect();
    let same = received.into_iter().map(plaintext).eq(sent.iter().copied());
    ensure!(same && matches!(sent[..], [Some(_), ..]), "decrypting gave another plaintext");
    Ok(())
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text_start(value: &Value) -> String {
    value.as_str().unwrap_or_default().chars().take(64).collect()
}

fn large_message() -> String {
    let mut message = vec![0; LARGE_MESSAGE];
    rand::fill(&mut message[..]);
    b64(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_unlike_the_sample_fails_the_check() {
        let sample = || {
            let expected = Expected::Exactly(br#"{"ciphertext":"AAAA"}"#.into());
            Sample {
                call: Call { path: "/".into(), body: Vec::new(), expected },
                reply: Value::Null,
            }
        };
        let (exact, like) = (sample().call, sample().like("ciphertext"));
        for (reply, verdicts) in [
            (r#"{"ciphertext":"AAAA"}"#, [true, true]),
            (r#"{"ciphertext":"BBBB"}"#, [false, true]),
            (r#"{"ciphertext":"BBB"}"#, [false, false]),
            (r#"{"message":"refused"}"#, [false, false]),
        ] {
            assert_eq!([&exact, &like].map(|call| call.check(reply.as_bytes()).is_ok()), verdicts);
        }
    }
}
