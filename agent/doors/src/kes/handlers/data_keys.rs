//! The busy routes.

use kesbox_node::gate::{DATA_KEY, Failure, KeyError, Pass, Rewrapped, op};

use crate::kes::call::Call;
use crate::kes::error::{ApiError, Result};
use crate::kes::fields::{self, Binary, BulkError};
use crate::kes::reply::{self, BinaryArray};

pub(super) async fn generate(
    pass: Pass<'_, op::KeyGenerate>,
    call: &mut Call<'_>,
) -> Result<Vec<u8>> {
    let [Binary(context)] = object(&call.read_optional_body().await?, ["context"])?;
    let mut json = Vec::new();
    pass.generate(DATA_KEY, &context, |key, sealed, _| {
        json = reply::binary_json(&data_key(key, sealed))
    })
    .await?;
    Ok(json)
}

pub(super) async fn decrypt(
    pass: Pass<'_, op::KeyDecrypt>,
    call: &mut Call<'_>,
) -> Result<Vec<u8>> {
    let [Binary(ciphertext), Binary(context)] = object(&call.read_body().await?, SEALED)?;
    Ok(reply::binary_json(&[("plaintext", &pass.decrypt(&ciphertext, &context).await?)]))
}

pub(super) async fn encrypt(
    pass: Pass<'_, op::KeyEncrypt>,
    call: &mut Call<'_>,
) -> Result<Vec<u8>> {
    let [Binary(plaintext), Binary(context)] =
        object(&call.read_body().await?, ["plaintext", "context"])?;
    let mut json = Vec::new();
    let take = |sealed: &[u8], _| json = reply::binary_json(&[("ciphertext", sealed)]);
    pass.encrypt_each([(&plaintext[..], &context[..])].into_iter(), take).await?;
    Ok(json)
}

pub(super) async fn hmac(pass: Pass<'_, op::KeyHmac>, call: &mut Call<'_>) -> Result<Vec<u8>> {
    let [Binary(message)] = object(&call.read_body().await?, ["message"])?;
    Ok(reply::binary_json(&[("hmac", &pass.hmac(&message).await?)]))
}

pub(super) async fn rewrap(pass: Pass<'_, op::KeyRewrap>, call: &mut Call<'_>) -> Result {
    let body = call.read_body().await?;
    let is_bulk = body.trim_ascii_start().starts_with(b"[");
    let items = if is_bulk {
        array(&body, SEALED, "too many ciphertexts")?
    } else {
        vec![object(&body, SEALED)?]
    };
    let rewrapped: Option<Vec<_>> =
        pass.rewrap_each(items.iter().map(pair)).await?.into_iter().collect();
    let mut replies = BinaryArray::new();
    for Rewrapped { ciphertext, .. } in rewrapped.ok_or(Failure::Key(KeyError::NotAuthentic))? {
        if !is_bulk {
            return Ok(reply::binary(&[("ciphertext", &ciphertext)]));
        }
        replies.push(&[("ciphertext", &ciphertext)]);
    }
    Ok(replies.finish())
}

pub(super) async fn generate_each(
    pass: Pass<'_, op::KeyBulkGenerate>,
    call: &mut Call<'_>,
) -> Result {
    let items = array(&call.read_body().await?, ["context"], "too many contexts")?;
    call.body.make_room(items.len() * DATA_KEY_JSON).await;
    let (contexts, mut replies) = (items.iter().map(|[context]| &*context.0), BinaryArray::new());
    pass.generate_each(contexts, |key, sealed, _| replies.push(&data_key(key, sealed))).await?;
    Ok(replies.finish())
}

pub(super) async fn decrypt_each(
    pass: Pass<'_, op::KeyBulkDecrypt>,
    call: &mut Call<'_>,
) -> Result {
    let items = array(&call.read_body().await?, SEALED, "too many ciphertexts")?;
    let mut replies = BinaryArray::new();
    let take = |plaintext: &[u8]| replies.push(&[("plaintext", plaintext)]);
    pass.decrypt_each(items.iter().map(pair), take).await?;
    Ok(replies.finish())
}

/// About how long a data key is in a reply.
const DATA_KEY_JSON: usize = 192;
const SEALED: [&str; 2] = ["ciphertext", "context"];

fn pair([ciphertext, context]: &[Binary; 2]) -> (&[u8], &[u8]) {
    (&ciphertext.0, &context.0)
}

fn data_key<'a>(plaintext: &'a [u8], ciphertext: &'a [u8]) -> [(&'static str, &'a [u8]); 2] {
    [("plaintext", plaintext), ("ciphertext", ciphertext)]
}

fn object<const N: usize>(body: &[u8], names: [&str; N]) -> Result<[Binary; N], ApiError> {
    fields::object(body, names).ok_or(ApiError::BAD_BODY)
}

fn array<const N: usize>(
    body: &[u8],
    names: [&str; N],
    too_many: &'static str,
) -> Result<Vec<[Binary; N]>, ApiError> {
    fields::array(body, names).map_err(|error| match error {
        BulkError::Malformed => ApiError::BAD_BODY,
        BulkError::TooMany => ApiError::bad_request(too_many),
    })
}
