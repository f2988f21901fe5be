//! A plain HTTPS client that shares no code with the product's, and hides nothing of a reply.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::blocking::{Body, RequestBuilder};
use reqwest::header::HeaderMap;
use reqwest::{Method, Version};
use rustls::ClientConfig;
use serde_json::{Value, json};

use crate::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
}

/// Clones share their connections. Redirects are not followed.
#[derive(Clone)]
pub struct Client {
    http: reqwest::blocking::Client,
    url: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub version: Version,
    pub headers: HeaderMap,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DataKey {
    pub plaintext: Vec<u8>,
    pub ciphertext: Vec<u8>,
}

impl Client {
    pub fn new(url: &str, mut tls: ClientConfig, protocol: Protocol) -> Self {
        tls.alpn_protocols = vec![protocol.alpn().to_vec()];
        let http = reqwest::blocking::Client::builder()
            .tls_backend_preconfigured(tls)
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .timeout(PATIENCE);
        Self { http: http.build().unwrap(), url: url.to_owned() }
    }

    /// A request to finish by hand, for headers, streamed replies and failing connections.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url))
    }

    pub fn try_send(
        &self,
        method: Method,
        path: &str,
        body: impl Into<Body>,
    ) -> reqwest::Result<Reply> {
        let response = self.request(method, path).body(body).send()?;
        let (status, version) = (response.status().as_u16(), response.version());
        Ok(Reply { status, version, headers: response.headers().clone(), text: response.text()? })
    }

    #[track_caller]
    pub fn send(&self, method: Method, path: &str, body: impl Into<Body>) -> Reply {
        self.try_send(method, path, body).expect("the request got no reply")
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send(Method::GET, path, "")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send(Method::POST, path, body.to_string())
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Reply {
        self.send(Method::DELETE, path, "")
    }

    /// Creates a key and expects success.
    #[track_caller]
    pub fn create_key(&self, name: &str) {
        self.send(Method::POST, &format!("/v1/key/create/{name}"), "").ok();
    }

    /// Generates a data key and expects success.
    #[track_caller]
    pub fn generate(&self, name: &str, context: &[u8]) -> DataKey {
        let reply =
            self.post(&format!("/v1/key/generate/{name}"), json!({"context": b64(context)}));
        DataKey { plaintext: reply.bytes("plaintext"), ciphertext: reply.bytes("ciphertext") }
    }

    /// Asks for a decryption; `.bytes("plaintext")` is its result.
    #[track_caller]
    pub fn decrypt(&self, name: &str, ciphertext: &[u8], context: &[u8]) -> Reply {
        let body = json!({"ciphertext": b64(ciphertext), "context": b64(context)});
        self.post(&format!("/v1/key/decrypt/{name}"), body)
    }
}

impl Reply {
    /// Expects status 200.
    #[track_caller]
    pub fn ok(&self) -> &Self {
        assert_eq!(self.status, 200, "{}", self.text);
        self
    }

    /// Expects status 200 and returns the body.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.ok().text).expect("the reply is not JSON")
    }

    /// Expects status 200 and decodes a base64 field of the body.
    #[track_caller]
    pub fn bytes(&self, field: &str) -> Vec<u8> {
        unb64(&self.json()[field])
    }

    /// Expects exactly this error.
    #[track_caller]
    pub fn is_error(&self, status: u16, message: &str) {
        let body = serde_json::from_str(&self.text).unwrap_or_else(|_| json!(self.text));
        assert_eq!((self.status, body), (status, json!({"message": message})));
        assert_eq!(self.header("content-type"), Some("application/json"));
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl Protocol {
    pub fn alpn(self) -> &'static [u8] {
        match self {
            Self::Http1 => b"http/1.1",
            Self::Http2 => b"h2",
        }
    }
}

pub fn b64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// Decodes a JSON string that holds base64.
#[track_caller]
pub fn unb64(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().expect("not a string")).expect("not base64")
}
