//! The busy routes. With a warm key they touch neither the store nor the HSM.

use kesbox_keystore::crypto::{Ciphertext, OVERHEAD, random};
use kesbox_keystore::{Key, KeyError, Keystore};
use kesbox_policy::Operation;
use zeroize::Zeroizing;

use super::Call;
use crate::routes::route;
use crate::server::error::{ApiError, Result};
use crate::server::fields::{self, Binary, BulkError};
use crate::server::reply::{self, BinaryArray};

const DATA_KEY: usize = 32;

pub(super) async fn handle(call: &mut Call<'_>) -> Result {
    let (name, operation) = (call.key_name()?, call.permit.operation());
    let keys = &call.node().keystore;
    let body = match operation {
        Operation::KeyGenerate => call.read_optional_body().await?,
        _ => call.read_body().await?,
    };
    let reply = match operation {
        Operation::KeyGenerate => {
            let [Binary(context)] = object(&body, ["context"])?;
            ensure_decryptable(DATA_KEY, &context)?;
            keys.with_key(name, |key| generate(key, &context, &mut Vec::new(), reply::binary)).await
        }
        Operation::KeyDecrypt => {
            let [Binary(ciphertext), Binary(context)] = object(&body, ["ciphertext", "context"])?;
            let mut plaintext = Vec::new();
            let outcome = keys.decrypt(name, &ciphertext, &context, &mut plaintext).await;
            outcome.map(|()| reply::binary(&[("plaintext", &plaintext)]))
        }
        Operation::KeyEncrypt => {
            let [Binary(plaintext), Binary(context)] = object(&body, ["plaintext", "context"])?;
            ensure_decryptable(plaintext.len(), &context)?;
            keys.with_key(name, |key| encrypt(key, &plaintext, &context)).await
        }
        Operation::KeyHmac => {
            let [Binary(message)] = object(&body, ["message"])?;
            let hmac = keys.with_key(name, |key| key.hmac(&message)).await.flatten();
            hmac.map(|hmac| reply::binary(&[("hmac", &hmac)]))
        }
        Operation::KeyRewrap => {
            let [Binary(ciphertext), Binary(context)] = object(&body, ["ciphertext", "context"])?;
            Box::pin(rewrap(keys, name, &ciphertext, &context)).await
        }
        Operation::KeyBulkGenerate => {
            let items = array(&body, ["context"], "too many contexts")?;
            items.iter().try_for_each(|[Binary(context)]| ensure_decryptable(DATA_KEY, context))?;
            keys.with_key(name, |key| generate_each(key, &items)).await
        }
        Operation::KeyBulkDecrypt => {
            let items = array(&body, ["ciphertext", "context"], "too many ciphertexts")?;
            Box::pin(decrypt_each(keys, name, &items)).await
        }
        _ => return Err(ApiError::PROHIBITED),
    };
    reply.map_err(ApiError::reading_key)
}

type KeyResult = Result<axum::response::Response, KeyError>;

fn generate<T>(
    key: &Key,
    context: &[u8],
    ciphertext: &mut Vec<u8>,
    write: impl FnOnce(&[(&'static str, &[u8])]) -> T,
) -> T {
    let plaintext = random::<DATA_KEY>();
    ciphertext.clear();
    key.seal(&plaintext, context, ciphertext);
    write(&[("plaintext", &plaintext), ("ciphertext", ciphertext)])
}

fn encrypt(key: &Key, plaintext: &[u8], context: &[u8]) -> axum::response::Response {
    let mut ciphertext = Vec::new();
    key.seal(plaintext, context, &mut ciphertext);
    reply::binary(&[("ciphertext", &ciphertext)])
}

async fn rewrap(keys: &Keystore, name: &str, ciphertext: &[u8], context: &[u8]) -> KeyResult {
    let mut plaintext = Zeroizing::new(Vec::new());
    keys.decrypt(name, ciphertext, context, &mut plaintext).await?;
    keys.with_key(name, |key| encrypt(key, &plaintext, context)).await
}

fn generate_each(key: &Key, items: &[[Binary; 1]]) -> axum::response::Response {
    let (mut replies, mut ciphertext) = (BinaryArray::new(), Vec::new());
    for [Binary(context)] in items {
        generate(key, context, &mut ciphertext, |fields| replies.push(fields));
    }
    replies.finish()
}

async fn decrypt_each(keys: &Keystore, name: &str, items: &[[Binary; 2]]) -> KeyResult {
    let key = keys.key(name).await?;
    let (mut replies, mut plaintext) = (BinaryArray::new(), Vec::new());
    for [Binary(ciphertext), Binary(context)] in items {
        plaintext.clear();
        // Only the keystore may refuse, after it has looked for a newer version.
        let parsed = Ciphertext::parse(ciphertext);
        if !parsed.is_ok_and(|parsed| key.open(&parsed, context, &mut plaintext)) {
            keys.decrypt(name, ciphertext, context, &mut plaintext).await?;
        }
        replies.push(&[("plaintext", &plaintext)]);
    }
    Ok(replies.finish())
}

/// A ciphertext is longer than its plaintext, and must still fit in a request to decrypt it.
fn ensure_decryptable(plaintext_len: usize, context: &[u8]) -> Result<()> {
    const PUNCTUATION: usize = 64;
    let encoded = ((plaintext_len + OVERHEAD).div_ceil(3) + context.len().div_ceil(3)) * 4;
    if encoded + PUNCTUATION > route(Operation::KeyDecrypt).max_body {
        return Err(ApiError::bad_request("the ciphertext would be too long to decrypt"));
    }
    Ok(())
}

fn object<const N: usize>(body: &[u8], names: [&str; N]) -> Result<[Binary; N]> {
    fields::object(body, names).ok_or(ApiError::BAD_BODY)
}

fn array<const N: usize>(
    body: &[u8],
    names: [&str; N],
    too_many: &'static str,
) -> Result<Vec<[Binary; N]>> {
    fields::array(body, names).map_err(|error| match error {
        BulkError::Malformed => ApiError::BAD_BODY,
        BulkError::TooMany => ApiError::bad_request(too_many),
    })
}
