//! KES's store in AWS Secrets Manager: one secret a key, under the key's name.

use std::collections::HashSet;
use std::io::Read;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_jobs::migrate::{Entry, Source};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use reqwest::blocking::Client;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use zeroize::Zeroizing;

use crate::files::MIB;
use crate::inert::{Inert, excerpt};
use crate::migrate::kes_config::AwsStore;
use crate::tls::client::{Trust, explain};

const REPLY_LIMIT: u64 = 16 * MIB;
/// The pauses double from 100 ms, and so add up to 25 s.
const RETRIES: u32 = 8;

pub struct SecretsManager {
    http: Client,
    endpoint: Url,
    region: String,
    credential: AwsCredential,
}

/// AWS answered, and said no.
#[derive(Debug, Default, Deserialize, thiserror::Error)]
#[error("AWS answered {}: {}", Inert(excerpt(.kind)), Inert(.message))]
#[serde(default)]
struct Refusal {
    #[serde(rename = "__type")]
    kind: String,
    #[serde(alias = "Message")]
    message: String,
}

impl SecretsManager {
    /// Credentials come from the file or the usual variables, and never from a metadata address.
    pub fn new(settings: &AwsStore) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let own = &settings.credentials;
        let (key, token) = match own.accesskey.get().zip(own.secretkey.get()) {
            Some((id, secret)) => {
                (Some((id.into(), secret.into())), own.token.get().map(Into::into))
            }
            None => {
                let key = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"));
                (key, variable("AWS_SESSION_TOKEN"))
            }
        };
        let (key_id, secret_key) = key.context(
            "keystore.aws.secretsmanager has no credentials; set AWS_ACCESS_KEY_ID and \
             AWS_SECRET_ACCESS_KEY, as `aws configure export-credentials --format env` prints them",
        )?;
        let region = settings.region.get().context("keystore.aws.secretsmanager has no region")?;
        let address = settings.endpoint.get().unwrap_or_default();
        let scheme = if address.contains("://") { "" } else { "https://" };
        let endpoint = Url::parse(&format!("{scheme}{address}"))
            .with_context(|| format!("{address:?} is not an endpoint of Secrets Manager"))?;
        let ca = variable("AWS_CA_BUNDLE").map(std::path::PathBuf::from);
        let http = Client::builder()
            .tls_backend_preconfigured(Trust::authorities(ca.as_deref())?.into_tls(None)?)
            .redirect(reqwest::redirect::Policy::none())
            .build()?;
        let credential = AwsCredential { key_id, secret_key, token };
        Ok(Self { http, endpoint, region: region.into(), credential })
    }

    /// The outer error is the service's, and the inner one is about what was asked for.
    fn call<T: DeserializeOwned>(&self, action: &str, body: &Value) -> Result<Result<T, Refusal>> {
        let mut attempt = 0;
        loop {
            let (status, reply) = self.send(action, body.to_string())?;
            if status.is_success() {
                // serde's own message would quote the reply, which may hold a key.
                let parsed = serde_json::from_slice(&reply).ok();
                return parsed.map(Ok).context("the reply is not one of Secrets Manager's");
            }
            let unnamed = |_| Refusal { kind: status.to_string(), message: "no reason".into() };
            let refusal: Refusal = serde_json::from_slice(&reply).unwrap_or_else(unnamed);
            let may_pass = status.is_server_error()
                || status == StatusCode::TOO_MANY_REQUESTS
                || refusal.kind.ends_with("ThrottlingException");
            match may_pass {
                false => return Ok(Err(refusal)),
                true if attempt == RETRIES => bail!(refusal),
                true => thread::sleep(Duration::from_millis(100 << attempt)),
            }
            attempt += 1;
        }
    }

    fn send(&self, action: &str, body: String) -> Result<(StatusCode, Zeroizing<Vec<u8>>)> {
        let mut request = http::Request::post(self.endpoint.as_str())
            .header("Content-Type", "application/x-amz-json-1.1")
            .header("X-Amz-Target", format!("secretsmanager.{action}"))
            .body(body.clone().into())?;
        AwsAuthorizer::new(&self.credential, "secretsmanager", &self.region)
            .try_authorize(&mut request, None)
            .map_err(|_| anyhow!("the AWS credentials or region hold characters that none has"))?;
        let request = self.http.post(self.endpoint.clone()).headers(request.headers().clone());
        let response = (request.body(body).send())
            .map_err(|error| anyhow!("cannot reach {self}: {}", explain(&error)))?;
        let status = response.status();
        // Sized up front, so that growing leaves no copy of a key behind.
        let expected = response.content_length().unwrap_or(0).min(REPLY_LIMIT);
        let mut reply = Zeroizing::new(Vec::with_capacity(expected as usize + 1));
        response.take(REPLY_LIMIT).read_to_end(&mut reply).context("AWS's reply was cut short")?;
        Ok((status, reply))
    }
}

impl Source for SecretsManager {
    fn names(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Page {
            secret_list: Vec<Listed>,
            next_token: Option<String>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Listed {
            name: String,
        }

        let (mut names, mut tokens) = (Vec::new(), HashSet::new());
        let mut request = json!({"MaxResults": 100});
        loop {
            let page: Page = self.call("ListSecrets", &request)?.with_context(|| {
                format!("cannot list {self}, which takes the right secretsmanager:ListSecrets")
            })?;
            names.extend(page.secret_list.into_iter().map(|listed| listed.name));
            let Some(token) = page.next_token else { return Ok(names) };
            ensure!(tokens.insert(token.clone()), "the listing of {self} goes round in a circle");
            request["NextToken"] = token.into();
        }
    }

    fn read(&mut self, names: &[String]) -> Result<Vec<Entry>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Secret {
            secret_string: Option<Zeroizing<String>>,
            secret_binary: Option<Zeroizing<String>>,
        }

        let entry = |secret: Result<Secret, Refusal>| match secret? {
            Secret { secret_string: Some(text), .. } => Ok(text.as_bytes().to_vec().into()),
            Secret { secret_binary, .. } => {
                let bytes = secret_binary.and_then(|text| BASE64_STANDARD.decode(&*text).ok());
                bytes.map(Zeroizing::new).context("the secret has no value")
            }
        };
        let read = |name| self.call("GetSecretValue", &json!({"SecretId": name})).map(entry);
        names.iter().map(read).collect()
    }
}

impl fmt::Display for SecretsManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the AWS Secrets Manager at {}", self.endpoint.origin().ascii_serialization())
    }
}
