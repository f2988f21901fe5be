//! A small blocking client for HashiCorp Vault's HTTP API.

use std::collections::BTreeSet;
use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{HeaderValue, RETRY_AFTER};
use reqwest::{Method, StatusCode, Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use zeroize::Zeroizing;

mod settings;

pub use settings::VaultSettings;

use crate::files::MIB;
use crate::tls::client::explain;

/// How long one request waits for a rate limit or a lagging replica.
const PATIENCE: Duration = Duration::from_secs(120);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Room for a listing of a million long names.
const REPLY_LIMIT: u64 = 128 * MIB;

/// No answer came, or only part of one. Find it with `anyhow::Error::is`.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach Vault at {address}: {why}")]
pub struct VaultUnreachable {
    address: Url,
    why: String,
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
    retries: u32,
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
            .tls_backend_preconfigured(settings.tls()?)
            .timeout(settings.timeout.unwrap_or(Duration::from_secs(60)))
            .redirect(redirect::Policy::limited(1))
            .https_only(address.scheme() == "https");
        if let Some(proxy) = &settings.proxy {
            let proxy = reqwest::Proxy::all(proxy).ok().context("VAULT_PROXY_ADDR is not a URL")?;
            http = http.proxy(proxy);
        }
        Ok(Self {
            http: http.build().context("cannot set up TLS for Vault")?,
            address,
            token: settings.token.as_deref().map(|token| token_header(token)).transpose()?,
            namespace: settings.namespace.clone(),
            retries: settings.retries.unwrap_or(2),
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
        // An OpenBao policy can cut each listing short, with no sign of it. Vault ignores `after`.
        let (mut names, mut query) = (BTreeSet::new(), "list=true".to_owned());
        loop {
            let known = names.len();
            let page = self.read(path, &query)?.map_or_else(Vec::new, |page: Listing| page.keys);
            if let Some(last) = page.last() {
                query = format!("list=true&after={}", utf8_percent_encode(last, NON_ALPHANUMERIC));
            }
            names.extend(page);
            if names.len() == known {
                return Ok(names.into_iter().collect());
            }
        }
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
        let unreachable = |error: &(dyn std::error::Error + 'static)| VaultUnreachable {
            address: self.address.clone(),
            why: explain(error),
        };
        let retries = if method == Method::GET { self.retries } else { 0 };
        let response = persist(&request, retries).map_err(|error| unreachable(&error))?;
        let status = response.status();
        // Sized up front, so that growing leaves no copy of a secret behind.
        let expected = response.content_length().unwrap_or(0).min(REPLY_LIMIT);
        let mut reply = Zeroizing::new(Vec::with_capacity(expected as usize + 1));
        response
            .take(REPLY_LIMIT + 1)
            .read_to_end(&mut reply)
            .map_err(|error| unreachable(&error))?;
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

/// Sends the request until Vault takes it up. After an outage, which leaves open whether it did,
/// it is sent again only `retries` times.
fn persist(request: &RequestBuilder, mut retries: u32) -> reqwest::Result<Response> {
    let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
    loop {
        let outcome = request.try_clone().expect("no body is a stream").send();
        let status = outcome.as_ref().map(Response::status).ok();
        let asked = outcome
            .as_ref()
            .ok()
            .and_then(|response| response.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok());
        let wait = pause.max(Duration::from_secs(asked.unwrap_or(0)).min(LONGEST_PAUSE));
        match status {
            Some(status) if is_put_off(status) && started.elapsed() < PATIENCE => {}
            _ if retries > 0 && status.is_none_or(|status| status.is_server_error()) => {
                retries -= 1
            }
            _ => return outcome,
        }
        std::thread::sleep(wait);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// A rate limit, or a replica that has not caught up.
fn is_put_off(status: StatusCode) -> bool {
    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::PRECONDITION_FAILED)
}

/// Whether the fault is Vault's, and not that of the path, so that trying others is pointless.
pub fn is_outage(error: &anyhow::Error) -> bool {
    let is_of_vault = |it: &VaultRefusal| it.status.is_server_error() || is_put_off(it.status);
    error.is::<VaultUnreachable>() || error.downcast_ref().is_some_and(is_of_vault)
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
