//! KES's Vault store: one K/V secret a key, perhaps encrypted by the transit engine.

use std::collections::HashMap;
use std::path::Path;
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::json;
use zeroize::Zeroizing;

use super::{Entry, Source};
use crate::files::{self, MIB};
use crate::migrate::kes_config::VaultStore;
use crate::vault::{self, Vault, VaultRefusal, VaultSettings};

/// Requests in flight: enough to hide a network's latency, few enough for a Vault that KES uses.
const READERS: usize = 8;

pub struct VaultKv {
    vault: Vault,
    settings: VaultStore,
    is_v2: bool,
}

type Fields = HashMap<String, Zeroizing<String>>;

impl VaultKv {
    pub fn connect(settings: VaultStore) -> Result<Self> {
        let is_v2 = match settings.version.get() {
            None | Some("v1") => false,
            Some("v2") => true,
            Some(other) => bail!("keystore.vault.version is {other:?}; it must be v1 or v2"),
        };
        let has_login = settings.approle.id.get().or(settings.kubernetes.role.get()).is_some();
        let token = (!has_login).then(|| std::env::var("VAULT_TOKEN")).transpose().context(
            "keystore.vault has no approle or kubernetes login; add one, or set VAULT_TOKEN",
        )?;
        // As in KES, the variables fill in what the file leaves out.
        let usual =
            VaultSettings::from_env_for(settings.endpoint.get().unwrap_or_default().into())?;
        let own_certificate = settings.tls.cert.path().zip(settings.tls.key.path());
        let vault = Vault::new(&VaultSettings {
            token: token.map(Zeroizing::new),
            namespace: settings.namespace.get().map(String::from).or(usual.namespace),
            ca: settings.tls.ca.path().or(usual.ca),
            client_certificate: own_certificate.or(usual.client_certificate),
            ..usual
        })?;
        let mut store = Self { vault, settings, is_v2 };
        store.log_in()?;
        Ok(store)
    }

    fn log_in(&mut self) -> Result<()> {
        let VaultStore { approle, kubernetes, .. } = &self.settings;
        let (login, default_engine, body) = if let Some(id) = approle.id.get() {
            (approle, "approle", json!({"role_id": id, "secret_id": approle.secret.get()}))
        } else if let Some(role) = kubernetes.role.get() {
            // KES takes the token itself, or the path of a file that holds it.
            let jwt = match kubernetes.jwt.get().unwrap_or_default() {
                path if path.contains('/') => files::read_text(Path::new(path), MIB)?,
                token => token.to_owned(),
            };
            (kubernetes, "kubernetes", json!({"role": role, "jwt": jwt.trim()}))
        } else {
            return Ok(());
        };
        let engine = login.engine.get().unwrap_or(default_engine);
        self.vault.login(engine, login.namespace.get(), &body).context("cannot log in to Vault")
    }

    /// K/V v2 puts `data` or `metadata` between the engine and the prefix.
    fn path(&self, v2_part: &str, name: &str) -> String {
        let engine = self.settings.engine.get().unwrap_or("kv");
        let prefix = self.settings.prefix.get().unwrap_or_default();
        let parts = [engine, if self.is_v2 { v2_part } else { "" }, prefix, name];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("/")
    }

    fn read_together(&self, names: &[String]) -> Vec<Entry> {
        let read_until_outage = |names: &[String]| {
            let mut entries = Vec::new();
            for name in names {
                entries.push(self.entry(name));
                if entries.last().is_some_and(is_outage) {
                    break;
                }
            }
            entries
        };
        thread::scope(|scope| {
            let parts = names.chunks(names.len().div_ceil(READERS).max(1));
            let readers = Vec::from_iter(parts.map(|part| scope.spawn(|| read_until_outage(part))));
            readers
                .into_iter()
                .flat_map(|reader| reader.join().expect("a reader panicked"))
                .collect()
        })
    }

    fn entry(&self, name: &str) -> Entry {
        #[derive(Deserialize)]
        struct Versioned {
            data: Fields,
        }

        ensure!(!name.ends_with('/'), "it is a folder");
        let path = self.path("data", name);
        // KES writes each secret once, and reads the first version whatever was put on top.
        let fields: Option<Fields> = match self.is_v2 {
            true => self.vault.read(&path, "version=1")?.map(|secret: Versioned| secret.data),
            false => self.vault.read(&path, "")?,
        };
        let mut fields =
            fields.context("Vault lists it but has no data; it may have been deleted")?;
        let value = fields.remove(name).context("the secret has no field of the key's name")?;
        if value.starts_with("vault:v") {
            self.decrypt(&value)
        } else {
            Ok(value.as_bytes().to_vec().into())
        }
    }

    fn decrypt(&self, ciphertext: &str) -> Entry {
        #[derive(Deserialize)]
        struct Decrypted {
            plaintext: Zeroizing<String>,
        }

        let transit = &self.settings.transit;
        let engine = transit.engine.get().unwrap_or("transit");
        let key = transit.key.get().context("it is encrypted; set keystore.vault.transit.key")?;
        let Decrypted { plaintext } = self
            .vault
            .call(&format!("{engine}/decrypt/{key}"), &json!({"ciphertext": ciphertext}))?;
        let plaintext = BASE64_STANDARD.decode(&*plaintext).ok();
        Ok(plaintext.context("the transit engine's reply is not base64")?.into())
    }
}

impl Source for VaultKv {
    fn names(&self) -> Result<Vec<String>> {
        let path = self.path("metadata", "");
        self.vault.list(&path).map_err(|error| {
            let status = error.downcast_ref().map(|refusal: &VaultRefusal| refusal.status);
            error.context(match status {
                // KES itself can work without that right.
                Some(StatusCode::FORBIDDEN) => format!(
                    "cannot list {self}; add this to the policy of KES's role: \
                     path \"{path}/*\" {{ capabilities = [\"list\"] }}"
                ),
                _ => format!("cannot list {self}"),
            })
        })
    }

    fn read(&mut self, names: &[String]) -> Result<Vec<Entry>> {
        let mut entries = self.read_together(names);
        // A long run outlives a short-lived token. Vault says so with a 403, or with a 500 to a
        // request that was under way when the token ended.
        let is_refused =
            |status| matches!(status, StatusCode::FORBIDDEN | StatusCode::INTERNAL_SERVER_ERROR);
        if entries.iter().filter_map(status).any(is_refused) {
            self.log_in()?;
            entries = self.read_together(names);
        }
        let keep = |entry: Entry| if is_outage(&entry) { entry.map(Ok) } else { Ok(entry) };
        entries.into_iter().map(keep).collect()
    }
}

impl fmt::Display for VaultKv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoint = self.settings.endpoint.get().unwrap_or_default();
        let version = if self.is_v2 { "v2" } else { "v1" };
        write!(f, "{} (K/V {version}) in the Vault at {endpoint}", self.path("", ""))
    }
}

fn status(entry: &Entry) -> Option<StatusCode> {
    Some(entry.as_ref().err()?.downcast_ref::<VaultRefusal>()?.status)
}

fn is_outage(entry: &Entry) -> bool {
    entry.as_ref().is_err_and(vault::is_outage)
}
