//! Reading, listing, creating, rotating and deleting keys.

use std::collections::BTreeMap;

use axum::response::Response;
use http::StatusCode;
use kesbox_node::gate::{Cipher, Described, Pass, op};
use serde_json::json;

use super::fields::Fields;
use super::reply::{self, Error, Result};

const AES: &str = "aes256-gcm96";
const CHACHA: &str = "chacha20-poly1305";
/// What Vault takes both at a key's creation and later. Here the signed manifest schedules
/// rotation, and no key leaves.
const SETTINGS: [&str; 3] = ["exportable", "allow_plaintext_backup", "auto_rotate_period"];
const MANAGED: [&str; 2] = ["managed_key_name", "managed_key_id"];

pub async fn create(pass: Pass<'_, op::KeyCreate>, mut fields: Fields<'_>) -> Result {
    fields.refuse(&[&SETTINGS[..], &MANAGED, &["convergent_encryption", "key_size"]].concat())?;
    // Every key here binds the context as a derived key does, though it does not demand one.
    fields.switch("derived")?;
    let (name, cipher) = (pass.name(), cipher(&mut fields)?);
    Ok(match pass.create_unless_there(cipher).await? {
        Some(key) => description(name, &key, &fields),
        None => reply::no_content(),
    })
}

pub async fn read(pass: Pass<'_, op::KeyDescribe>, fields: Fields<'_>) -> Result {
    Ok(description(pass.name(), &pass.describe().await?, &fields))
}

/// Clients call this before a delete. It agrees to what holds already, and refuses any change.
pub async fn configure(pass: Pass<'_, op::KeyDescribe>, mut fields: Fields<'_>) -> Result {
    fields.refuse(&SETTINGS)?;
    let (name, described) = (pass.name(), pass.describe().await?);
    if fields.switch("deletion_allowed")?.is_some_and(|allowed| allowed == described.is_protected) {
        return Err(
            "deletion_allowed cannot be changed here; the signed manifest protects keys".into()
        );
    }
    for (field, holds) in [
        ("min_decryption_version", oldest(&described)),
        ("min_encryption_version", described.key.current.number),
    ] {
        if ![0, holds.into()].contains(&fields.number(field)?) {
            return Err("versions cannot be limited here; use `kesbox key retire`".into());
        }
    }
    Ok(description(name, &described, &fields))
}

pub async fn rotate(pass: Pass<'_, op::KeyRotate>, mut fields: Fields<'_>) -> Result {
    fields.refuse(&MANAGED)?;
    Ok(description(pass.name(), &pass.rotate().await?, &fields))
}

pub async fn list(pass: Pass<'_, op::KeyList>) -> Result {
    match pass.list().await? {
        names if names.is_empty() => Err(Error::Door(StatusCode::NOT_FOUND, "".into())),
        names => Ok(reply::data(&BTreeMap::from([("keys", names)]), None)),
    }
}

pub fn cipher(fields: &mut Fields) -> Result<Cipher> {
    match fields.text("type")?.as_deref() {
        None | Some("" | AES) => Ok(Cipher::Aes256),
        Some(CHACHA) => Ok(Cipher::ChaCha20),
        Some(_) => {
            Err("unknown key type: only aes256-gcm96 and chacha20-poly1305 are supported here"
                .into())
        }
    }
}

fn description(name: &str, described: &Described, fields: &Fields) -> Response {
    let Described { key, is_protected, .. } = described;
    let dates =
        key.live.iter().map(|(number, at)| (number.to_string(), at.map_or(0, |at| at.as_second())));
    let data = json!({
        "name": name,
        "type": if key.cipher == Cipher::ChaCha20 { CHACHA } else { AES },
        "keys": BTreeMap::from_iter(dates),
        "latest_version": key.current.number,
        "min_decryption_version": oldest(described),
        "min_encryption_version": 0,
        "min_available_version": 0,
        "auto_rotate_period": 0,
        "derived": key.current.vault.is_some_and(|heritage| heritage.derived),
        "exportable": false,
        "deletion_allowed": !is_protected,
        "allow_plaintext_backup": false,
        "imported_key": false,
        "supports_encryption": true,
        "supports_decryption": true,
        "supports_derivation": true,
        "supports_signing": false,
    });
    reply::data(&data, fields.warning())
}

fn oldest(described: &Described) -> u32 {
    described.key.live.first().map_or(0, |(number, _)| *number)
}
