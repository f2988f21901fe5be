//! Asking the KES that is still running.

use std::fmt;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_jobs::migrate::Kes;
use kesbox_policy::Operation;
use serde::Deserialize;
use serde_json::json;
use zeroize::Zeroizing;

use crate::client::{Client, Refused, route};
use crate::wire::Names;

pub struct RunningKes {
    pub address: String,
    pub client: Client,
}

#[derive(Deserialize)]
struct DataKey {
    plaintext: Zeroizing<String>,
    #[serde(default)]
    ciphertext: String,
}

impl Kes for RunningKes {
    fn version(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Reply {
            version: String,
        }
        self.client.get(Operation::Version.path()).map(|reply: Reply| reply.version)
    }

    fn list(&self, prefix: &str) -> Result<(Vec<String>, Option<String>)> {
        let Names { names, continue_at } = self.client.get(&route(Operation::KeyList, prefix))?;
        Ok((names, continue_at.filter(|next| !next.is_empty())))
    }

    fn generate(&self, name: &str) -> Result<(Zeroizing<Vec<u8>>, Vec<u8>)> {
        let key: DataKey = self.client.post(&route(Operation::KeyGenerate, name), &json!({}))?;
        Ok((decode(&key.plaintext)?.into(), decode(&key.ciphertext)?))
    }

    fn decrypt(&self, name: &str, ciphertext: &[u8]) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let request = json!({"ciphertext": BASE64_STANDARD.encode(ciphertext)});
        match self.client.post::<DataKey>(&route(Operation::KeyDecrypt, name), &request) {
            Err(error) if error.downcast_ref().is_some_and(|it: &Refused| it.status == 400) => {
                Ok(None)
            }
            opened => Ok(Some(decode(&opened?.plaintext)?.into())),
        }
    }
}

impl fmt::Display for RunningKes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

fn decode(text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(text).ok().context("KES's reply is not base64")
}
