//! Status, Encrypt and Decrypt.
//!
//! A server encrypts from its cache, which may be behind a rotation, but describes and rewraps from
//! the store. So only a description changes the `key_id`, and only a real change can show in it.

use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_keystore::crypto::{OVERHEAD, random};
use kesbox_policy::Operation;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::history::History;
use super::key_id::{KeyId, Version};
use super::messages::*;
use super::servers::Servers;
use crate::client::{Method, parse_reply, read_body, route};
use crate::wire::{KEY_VERSION_HEADER, KeyInfo};

/// Stored Secrets depend on it. It keeps the socket from opening anything else under the key.
const CONTEXT: &[u8] = b"kubernetes kms v2";
/// Kubernetes's limit.
const LARGEST_CIPHERTEXT: usize = 1024;
const LARGEST_PLAINTEXT: usize = LARGEST_CIPHERTEXT - OVERHEAD;
/// How long the store may take to confirm a version that is known already.
const CONFIRMATION: Duration = Duration::from_secs(1);
/// Each attempt after the second takes a further rotation.
const ATTEMPTS: usize = 4;

pub struct Service {
    key: String,
    servers: Servers,
    /// Locked while the store is asked, so that answers are recorded in their order.
    history: Mutex<History>,
}

/// A ciphertext or a plaintext, and the number of the version that gave it.
struct Made {
    bytes: Zeroizing<Vec<u8>>,
    number: u32,
}

impl Service {
    pub fn new(key: String, servers: Servers, history: History) -> Self {
        Self { key, servers, history: history.into() }
    }

    /// A fault is an error and not a `healthz`, which would let the API server go on writing under
    /// a key that may be gone.
    pub async fn status(&self, _: StatusRequest) -> Result<StatusResponse> {
        let round_trip = async {
            let plaintext = random::<32>().to_vec();
            let EncryptResponse { ciphertext, key_id } =
                self.encrypt(EncryptRequest { plaintext }).await?;
            self.decrypt(DecryptRequest { ciphertext, key_id: key_id.clone() }).await?;
            Ok(StatusResponse { version: "v2".into(), healthz: "ok".into(), key_id })
        };
        let outcome = round_trip.await;
        if outcome.is_err() {
            self.servers.reconnect().await;
        }
        outcome
    }

    pub async fn encrypt(&self, request: EncryptRequest) -> Result<EncryptResponse> {
        let plaintext = Zeroizing::new(request.plaintext);
        check_length("plaintext", &plaintext, LARGEST_PLAINTEXT)?;
        let mut made = self.call(Operation::KeyEncrypt, &self.key, "plaintext", &plaintext).await?;
        for _ in 0..ATTEMPTS {
            if let Some(id) = self.id_if_current(made.number).await? {
                let (ciphertext, key_id) = (made.bytes.to_vec(), id.to_string());
                return Ok(EncryptResponse { ciphertext, key_id });
            }
            made = self.call(Operation::KeyRewrap, &self.key, "ciphertext", &made.bytes).await?;
        }
        Err(Code::Unavailable.because("the key keeps changing"))
    }

    /// The ID names the key, so what was stored under an earlier `--key` still opens.
    pub async fn decrypt(&self, request: DecryptRequest) -> Result<DecryptResponse> {
        let DecryptRequest { ciphertext, key_id } = request;
        check_length("ciphertext", &ciphertext, LARGEST_CIPHERTEXT)?;
        let foreign = || Code::InvalidArgument.because("the key_id is not one of kesbox's");
        // Not its number, which a recovery from the continuous copy may have changed.
        let Version { key, .. } = KeyId::parse(&key_id).ok_or_else(foreign)?.version;
        let made = self.call(Operation::KeyDecrypt, &key, "ciphertext", &ciphertext).await?;
        Ok(DecryptResponse { plaintext: made.bytes.to_vec() })
    }

    async fn id_if_current(&self, number: u32) -> Result<Option<KeyId>> {
        let mut history = self.history.lock().await;
        let is_it = |id: &KeyId| id.version.key == self.key && id.version.number == number;
        let described = match history.current().filter(is_it) {
            None => self.describe().await,
            // A server may go on under its lease while its store is away, and so may the cluster.
            known => match timeout(CONFIRMATION, self.describe()).await {
                Err(_) | Ok(Err(Fault { code: Code::Unavailable, .. })) => return Ok(known),
                Ok(described) => described,
            },
        };
        history.record(described?).map_err(|error| Code::Internal.because(format!("{error:#}")))?;
        Ok(history.current().filter(is_it))
    }

    async fn describe(&self) -> Result<Version> {
        let key = self.key.clone();
        let describing = self.servers.ask(move |client| {
            let info: KeyInfo = client.get(&route(Operation::KeyDescribe, &key))?;
            let (number, created) = info.version.zip(info.version_created_at).context(TOO_OLD)?;
            Ok(Version { key: key.clone(), number, created: created.as_microsecond() })
        });
        describing.await
    }

    async fn call(&self, what: Operation, key: &str, field: &str, bytes: &[u8]) -> Result<Made> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(alias = "plaintext")]
            ciphertext: Zeroizing<String>,
        }
        let [bytes, context] = [bytes, CONTEXT].map(|bytes| BASE64_STANDARD.encode(bytes));
        let body = Zeroizing::new(json!({field: bytes, "context": context}).to_string());
        let path = route(what, key);
        let calling = self.servers.ask(move |client| {
            let response = client.send(Method::POST, &path, body.as_bytes().to_vec())?;
            let number = response.headers().get(KEY_VERSION_HEADER);
            let number = number.and_then(|it| it.to_str().ok()?.parse().ok()).context(TOO_OLD)?;
            let reply: Reply = parse_reply(&Zeroizing::new(read_body(response)?))?;
            Ok(Made { bytes: BASE64_STANDARD.decode(&*reply.ciphertext)?.into(), number })
        });
        calling.await
    }
}

const TOO_OLD: &str = "the server does not number its key versions; is it KES, or an older kesbox?";

fn check_length(field: &str, bytes: &[u8], largest: usize) -> Result<()> {
    match (1..=largest).contains(&bytes.len()) {
        true => Ok(()),
        false => Err(Code::InvalidArgument.because(format!("a {field} has 1 to {largest} bytes"))),
    }
}
