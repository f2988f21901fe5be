//! A small blocking client for HashiCorp Vault's HTTP API.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::blocking::Client;
use reqwest::header::HeaderValue;
use reqwest::{Certificate, Identity, Method, StatusCode, Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use zeroize::Zeroizing;

use crate::files::{self, MIB};
use crate::tls::pem;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Room for a listing of a million long names.
const REPLY_LIMIT: u64 = 128 * MIB;

/// Where a Vault is and how to talk to it.
#[derive(Clone, Default)]
pub struct VaultSettings {
    /// `https://host:port` or `http://host:port`.
    pub address: String,
    pub token: Option<Zeroizing<String>>,
    pub namespace: Option<String>,
    /// PEM certificates to trust instead of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM certificate and its private key.
    pub client_certificate: Option<(PathBuf, PathBuf)>,
}

impl VaultSettings {
    /// Reads the variables that Vault's own command line uses, and the token that `vault login`
    /// leaves in `~/.vault-token`.
    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let saved_token = path("HOME").map(|home| home.join(".vault-token"));
        let token = match (variable("VAULT_TOKEN"), saved_token) {
            (Some(token), _) => Some(token),
            (None, Some(file)) if file.exists() => Some(files::read_text(&file, MIB)?),
            (None, _) => None,
        };
        let client_certificate = match (path("VAULT_CLIENT_CERT"), path("VAULT_CLIENT_KEY")) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => anyhow::bail!("set both VAULT_CLIENT_CERT and VAULT_CLIENT_KEY, or neither"),
        };
        Ok(Self {
            address: variable("VAULT_ADDR").context("set VAULT_ADDR to the address of Vault")?,
            token: token.map(Zeroizing::new),
            namespace: variable("VAULT_NAMESPACE"),
            ca: path("VAULT_CACERT"),
            client_certificate,
        })
    }
}

/// Vault answered, and said no. Find it with `anyhow::Error::downcast_ref`.
#[derive(Debug, thiserror::Error)]
#[error("Vault answered {status} to {method} {path}: {reason}")]
pub struct VaultRefusal {
    pub status: StatusCode,
    method: Method,
    path: String,
    reason: String,
}

/// A connection to one Vault. Paths are given without `/v1/`, and are not percent-encoded.
#[derive(Clone)]
pub struct Vault {
    http: Client,
    address: Url,
    token: Option<HeaderValue>,
    namespace: Option<String>,
}

impl Vault {
    /// Checks the settings; sends nothing.
    pub fn new(settings: &VaultSettings) -> Result<Self> {
        let address = Url::parse(settings.address.trim())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .with_context(|| {
                format!("{:?} is not a Vault address like https://vault:8200", settings.address)
            })?;
        // A standby node redirects once to the active one, but never down to plain HTTP.
        let mut http = Client::builder()
            .timeout(TIMEOUT)
            .redirect(redirect::Policy::limited(1))
            .https_only(address.scheme() == "https");
        if let Some(ca) = &settings.ca {
            let roots = pem::read_authorities(ca)?.into_iter().map(|ca| Certificate::from_der(&ca));
            http = http.tls_certs_only(roots.collect::<Result<Vec<_>, _>>()?);
        }
        if let Some((certificate, key)) = &settings.client_certificate {
            let key_pem = Zeroizing::new(files::read_text(key, MIB)?);
            let pair = Zeroizing::new([&*files::read_text(certificate, MIB)?, &key_pem].join("\n"));
            http = http.identity(Identity::from_pem(pair.as_bytes()).with_context(|| {
                format!("{} and {} are not a PEM key pair", certificate.display(), key.display())
            })?);
        }
        Ok(Self {
            http: http.build().context("cannot set up TLS for Vault")?,
            address,
            token: settings.token.as_deref().map(|token| token_header(token)).transpose()?,
            namespace: settings.namespace.clone(),
        })
    }

    /// Logs in at `auth/MOUNT/login`, in `namespace` if that differs from the client's, and uses
    /// the token from now on. AppRole takes `role_id` and `secret_id`; Kubernetes, `role` and `jwt`.
    pub fn login(&mut self, mount: &str, namespace: Option<&str>, body: &Value) -> Result<()> {
        #[derive(Deserialize)]
        struct Reply {
            auth: Auth,
        }
        #[derive(Deserialize)]
        struct Auth {
            client_token: Zeroizing<String>,
        }
        let namespace = namespace.map(str::to_owned).or_else(|| self.namespace.clone());
        let anonymous = Self { token: None, namespace, ..self.clone() };
        let path = format!("auth/{mount}/login");
        let reply: Reply = parse(&path, &anonymous.send(Method::POST, &path, "", Some(body))?)?;
        self.token = Some(token_header(&reply.auth.client_token)?);
        Ok(())
    }

    /// The `data` at `path`, or `None` if Vault has nothing there. `query` is empty, or like
    /// `version=1`.
    pub fn read<T: DeserializeOwned>(&self, path: &str, query: &str) -> Result<Option<T>> {
        match self.send(Method::GET, path, query, None) {
            Ok(body) => parse(path, &body).map(|reply: Data<T>| Some(reply.data)),
            // An unknown mount is also a 404, but comes with a reason.
            Err(error) if error.downcast_ref().is_some_and(VaultRefusal::is_absence) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The names under `path`. Those of folders end in `/`.
    pub fn list(&self, path: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listing {
            keys: Vec<String>,
        }
        Ok(self.read(path, "list=true")?.map_or_else(Vec::new, |listing: Listing| listing.keys))
    }

    /// Posts `body` and returns the reply's `data`.
    pub fn call<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        let reply = self.send(Method::POST, path, "", Some(body))?;
        parse(path, &reply).map(|reply: Data<T>| reply.data)
    }

    /// Posts `body` where only success matters.
    pub fn write(&self, path: &str, body: &Value) -> Result<()> {
        self.send(Method::POST, path, "", Some(body)).map(drop)
    }

    fn send(
        &self,
        method: Method,
        path: &str,
        query: &str,
        body: Option<&Value>,
    ) -> Result<Zeroizing<Vec<u8>>> {
        let mut request = self.http.request(method.clone(), self.url(path, query)?);
        if let Some(token) = &self.token {
            request = request.header("X-Vault-Token", token);
        }
        if let Some(namespace) = &self.namespace {
            request = request.header("X-Vault-Namespace", namespace);
        }
        if let Some(body) = body {
            request = request.json(body);
        }
        let unreachable = || format!("cannot reach Vault at {}", self.address);
        let response = request.send().with_context(unreachable)?;
        let status = response.status();
        // Sized up front, so that growing leaves no copy of a secret behind.
        let expected = response.content_length().unwrap_or(0).min(REPLY_LIMIT);
        let mut reply = Zeroizing::new(Vec::with_capacity(expected as usize + 1));
        response.take(REPLY_LIMIT + 1).read_to_end(&mut reply).with_context(unreachable)?;
        ensure!(
            reply.len() as u64 <= REPLY_LIMIT,
            "Vault's reply for {path} is over the limit of {REPLY_LIMIT} bytes"
        );
        if !status.is_success() {
            let reason = refusal_reason(&reply);
            return Err(VaultRefusal { status, method, path: path.to_owned(), reason }.into());
        }
        Ok(reply)
    }

    fn url(&self, path: &str, query: &str) -> Result<Url> {
        let segments = path.split('/').filter(|segment| !segment.is_empty());
        ensure!(
            segments.clone().all(|segment| !matches!(segment, "." | "..")),
            "the Vault path {path:?} holds a . or .. segment"
        );
        let mut url = self.address.clone();
        let mut url_path = url.path_segments_mut().expect("an HTTP address has a path");
        url_path.pop_if_empty().push("v1").extend(segments);
        drop(url_path);
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        Ok(url)
    }
}

impl VaultRefusal {
    fn is_absence(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && self.reason == NO_REASON
    }
}

const NO_REASON: &str = "no reason given";

#[derive(Deserialize)]
struct Data<T> {
    data: T,
}

/// serde's own message would quote the reply, which may hold a secret.
fn parse<T: DeserializeOwned>(path: &str, reply: &[u8]) -> Result<T> {
    serde_json::from_slice(reply).map_err(|_| {
        anyhow!("Vault's reply for {path} has an unexpected form; check the engine and the path")
    })
}

/// Vault's list of errors on one line, safe to print.
fn refusal_reason(reply: &[u8]) -> String {
    #[derive(Deserialize)]
    struct Errors {
        #[serde(default)]
        errors: Vec<String>,
    }
    match serde_json::from_slice(reply) {
        Err(_) => "the reply is not one of Vault's".to_owned(),
        Ok(Errors { errors }) if errors.is_empty() => NO_REASON.to_owned(),
        Ok(Errors { errors }) => {
            let text = errors.join("; ");
            let words = text.split(|c: char| c.is_whitespace() || c.is_control());
            words.filter(|word| !word.is_empty()).take(100).collect::<Vec<_>>().join(" ")
        }
    }
}

fn token_header(token: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::from_str(token.trim())
        .map_err(|_| anyhow!("the Vault token holds characters that no token has"))?;
    header.set_sensitive(true);
    Ok(header)
}
