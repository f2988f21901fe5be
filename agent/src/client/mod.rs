//! A blocking client for kesbox and any other server with KES's API.

mod api_key;
mod connection;
mod credentials;
mod failure;

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kesbox_policy::{Identity, Operation};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;
use reqwest::header::{ACCEPT, HeaderMap};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use api_key::{ApiKey, CertificateSpec};
pub use connection::{AccessArgs, ConnectionArgs, CredentialArgs};
pub use credentials::{KEY_PASSWORD_VARIABLE, key_password};
pub use failure::Refused;
pub use reqwest::Method;
pub use reqwest::blocking::Response;

use crate::files::MIB;
use crate::inert::Inert;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// Room for three million key names of the greatest length.
const REPLY_LIMIT: u64 = 256 * MIB;
const LINE_LIMIT: u64 = MIB;

/// The path of an operation on a name, an identity or a listing pattern.
pub fn route(operation: Operation, argument: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    format!("{}{}", operation.path(), utf8_percent_encode(argument, ESCAPED))
}

/// Sends each request to the first of its servers that accepts a connection. A request that may
/// have arrived is never repeated. Any status but 200 is a [`Refused`] error.
#[derive(Clone)]
pub struct Client {
    http: reqwest::blocking::Client,
    servers: Vec<Url>,
    identity: Identity,
    headers: HeaderMap,
    timeout: Duration,
}

impl Client {
    fn new(servers: Vec<Url>, tls: rustls::ClientConfig, identity: Identity) -> Result<Self> {
        let http = reqwest::blocking::Client::builder()
            .tls_backend_preconfigured(tls)
            .user_agent(concat!("kesbox/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(None);
        let (headers, timeout) = (HeaderMap::new(), REPLY_TIMEOUT);
        Ok(Self { http: http.build()?, servers, identity, headers, timeout })
    }

    /// One client for each server, with its address, for what must reach all of them.
    pub fn each_server(&self) -> impl Iterator<Item = (String, Self)> {
        let only = |server: &Url| Self { servers: vec![server.clone()], ..self.clone() };
        self.servers.iter().map(move |server| (address_of(server), only(server)))
    }

    /// The same client, sending this header with each request.
    pub fn with_header(mut self, name: &'static str, value: &str) -> Result<Self> {
        self.headers.insert(name, value.parse()?);
        Ok(self)
    }

    /// The same client, waiting only this long for a reply.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        read_json(self.send(Method::GET, path, Vec::new())?)
    }

    pub fn get_bytes(&self, path: &str) -> Result<Vec<u8>> {
        read_body(self.send(Method::GET, path, Vec::new())?)
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.post_bytes(path, serde_json::to_vec(body)?)
    }

    pub fn post_bytes<T: DeserializeOwned>(&self, path: &str, body: Vec<u8>) -> Result<T> {
        read_json(self.send(Method::POST, path, body)?)
    }

    /// For routes whose reply is empty.
    pub fn send(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response> {
        self.exchange(method, path, body, Some(self.timeout))
    }

    /// Hands each line of an endless reply to `each`. The stream's end is an error.
    pub fn follow(&self, path: &str, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut stream = BufReader::new(self.exchange(Method::GET, path, Vec::new(), None)?);
        let mut line = Vec::new();
        loop {
            line.clear();
            let read = stream.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line);
            ensure!(read.unwrap_or(0) as u64 != LINE_LIMIT, "a line of {path} is over 1 MiB");
            ensure!(
                line.ends_with(b"\n"),
                "the server ended the stream: it stopped, or this reader fell behind"
            );
            each(&line)?;
        }
    }

    fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        timeout: Option<Duration>,
    ) -> Result<Response> {
        let mut unreachable = Vec::new();
        for server in &self.servers {
            let url = server.join(path)?;
            // URLs fold `.` and `..` away, which would turn the request into another one.
            ensure!(url.path() == path, "`.` and `..` are not valid names");
            let mut request = self
                .http
                .request(method.clone(), url)
                .headers(self.headers.clone())
                .body(body.clone());
            if let Some(timeout) = timeout {
                request = request.timeout(timeout);
            }
            match request.header(ACCEPT, "application/json, */*").send() {
                Ok(response) if response.status() == 200 => return Ok(response),
                Ok(response) => return Err(Refused::read(response, self.identity).into()),
                Err(error) if error.is_connect() => {
                    unreachable.push(failure::explain(server, &error))
                }
                Err(error) => bail!(failure::explain(server, &error)),
            }
        }
        bail!(unreachable.join("\n"))
    }
}

/// Reads a reply's body, up to the limit.
pub fn read_body(response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    response.take(REPLY_LIMIT + 1).read_to_end(&mut body).context("the reply was cut short")?;
    ensure!(body.len() as u64 <= REPLY_LIMIT, "the reply is over {} MiB", REPLY_LIMIT / MIB);
    Ok(body)
}

/// Parses JSON from a server. The parser's complaint may quote it, and so is made inert.
pub fn parse_reply<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| {
        anyhow::anyhow!("the reply is not what a KES server sends: {}", Inert(error))
    })
}

fn read_json<T: DeserializeOwned>(response: Response) -> Result<T> {
    parse_reply(&zeroize::Zeroizing::new(read_body(response)?))
}

/// With its port even if that is 443, since a forgotten port is the usual reason for it.
fn address_of(server: &Url) -> String {
    format!("https://{}:{}", server.host_str().unwrap_or_default(), server.port().unwrap_or(443))
}
