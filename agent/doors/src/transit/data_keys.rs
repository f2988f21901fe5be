//! Encrypt, decrypt, datakey, rewrap and hmac.

use http::StatusCode;
use kesbox_node::gate::{DATA_KEY, Exchange, Pass, aside, op};

use super::batch::Request;
use super::fields::Fields;
use super::items::Item;
use super::keys::cipher;
use super::reply::{NOT_AUTHENTIC, Reply, Result};

pub async fn encrypt(pass: Pass<'_, op::KeyEncrypt>, mut fields: Fields<'_>) -> Result {
    // Vault would create a missing key of this type.
    cipher(&mut fields)?;
    let request = Request::read(fields, Item::to_encrypt)?;
    let mut answers = request.answers();
    let take = |sealed: &[u8], version| {
        answers.push(|item, reply| {
            item.check_sealed_by(version)?;
            reply.ciphertext(version, sealed);
            Ok(())
        });
    };
    pass.encrypt_each(request.pairs(), take).await?;
    answers.finish()
}

pub async fn decrypt(
    exchange: &Exchange<'_>,
    pass: Pass<'_, op::KeyDecrypt>,
    fields: Fields<'_>,
) -> Result {
    let request = Request::read(fields, Item::to_open)?;
    let mut answers = request.answers();
    let mut take = |opened: Option<(&[u8], u32)>| {
        answers.push(|item, reply| {
            let (plaintext, version) = opened.ok_or(NOT_AUTHENTIC)?;
            item.check_opened_by(version)?;
            reply.plaintext(plaintext);
            Ok(())
        });
    };
    match &request.items[..] {
        [item] if !request.is_batch() => {
            let plaintext = pass.decrypt(&item.bytes, &item.context).await?;
            take(exchange.opened_label().map(|version| (&plaintext[..], version)));
        }
        _ => aside(|| pass.decrypt_any(request.pairs(), take)).await?,
    }
    answers.finish()
}

pub async fn rewrap(pass: Pass<'_, op::KeyRewrap>, mut fields: Fields<'_>) -> Result {
    fields.refuse(&["encrypt_padding_scheme", "decrypt_padding_scheme"])?;
    let request = Request::read(fields, Item::to_open)?.always_ok();
    let mut answers = request.answers();
    for rewrapped in pass.rewrap_each(request.pairs()).await? {
        answers.push(|item, reply| {
            let rewrapped = rewrapped.ok_or(NOT_AUTHENTIC)?;
            item.check_opened_by(rewrapped.from).and(item.check_sealed_by(rewrapped.to))?;
            reply.ciphertext(rewrapped.to, &rewrapped.ciphertext);
            Ok(())
        });
    }
    answers.finish()
}

pub async fn hmac(
    pass: Pass<'_, op::KeyHmac>,
    mut fields: Fields<'_>,
    in_path: Option<&str>,
) -> Result {
    let in_body = fields.text("algorithm")?;
    if !matches!(in_path.or(in_body.as_deref()), None | Some("" | "sha2-256")) {
        return Err("unsupported algorithm: only sha2-256 is supported here".into());
    }
    let wanted = fields.number("key_version")?;
    let request = Request::read(fields, Item::to_sign)?.always_ok();
    let mut answers = request.answers();
    let take = |hmac: [u8; 32], label| {
        answers.push(|_, reply| {
            reply.labelled("hmac", label, &hmac);
            Ok(())
        })
    };
    pass.hmac_each(wanted, request.pairs().map(|(input, _)| input), take).await?;
    answers.finish()
}

pub async fn generate(
    pass: Pass<'_, op::KeyGenerate>,
    mut fields: Fields<'_>,
    shows_plaintext: bool,
) -> Result {
    let length = match fields.number("bits")? {
        0 => DATA_KEY,
        bits @ (128 | 256 | 512) => bits as usize / 8,
        _ => return Err("invalid bit length".into()),
    };
    let item = Item::to_generate(&mut fields)?;
    let (mut reply, mut used) = (Reply::begin(320), 0);
    let take = |plaintext: &[u8], sealed: &[u8], version| {
        reply.raw("{").ciphertext(version, sealed);
        if shows_plaintext {
            reply.raw(",").plaintext(plaintext);
        }
        reply.raw("}");
        used = version;
    };
    pass.generate(length, &item.context, take).await?;
    item.check_sealed_by(used)?;
    Ok(reply.finish(StatusCode::OK, fields.warning()))
}
