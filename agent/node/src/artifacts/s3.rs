//! An artifact store in an S3 bucket.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt};
use kesbox_keystore::Stamp;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpClient, HttpConnector};
use object_store::path::Path as Key;
use object_store::{
    ClientOptions, Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
};
use zeroize::Zeroizing;

use super::kms_probe::Probe;
use super::{LISTING_LIMIT, POINTER_LIMIT, POINTER_MOVED, download};
use crate::tls::client::{self, Trust};

/// How to reach S3. What is not given here comes from the standard `AWS_*` variables.
#[derive(Clone, Default)]
pub struct S3Settings {
    /// For MinIO and other services that are not Amazon's.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// The access key's ID and its secret.
    pub credentials: Option<(String, Zeroizing<String>)>,
}

pub struct Bucket {
    client: AmazonS3,
    /// Amazon's own service needs none.
    probe: Option<Probe>,
    prefix: String,
}

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

impl Bucket {
    pub fn open(
        name: &str,
        prefix: &str,
        settings: &S3Settings,
        ca: Option<&Path>,
    ) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        Key::parse(prefix).context("its prefix is not valid")?;

        // Given no key, the library would go looking for one at the cloud's metadata address.
        let ((id, secret), session) = match &settings.credentials {
            Some(credentials) => (credentials.clone(), None),
            None => {
                let secret = variable("AWS_SECRET_ACCESS_KEY").map(Zeroizing::new);
                let key = variable("AWS_ACCESS_KEY_ID").zip(secret).context(
                    "no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                )?;
                (key, variable("AWS_SESSION_TOKEN"))
            }
        };
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(name)
            .with_access_key_id(header_text("access key ID", &id)?)
            .with_secret_access_key(secret.trim());
        if let Some(session) = session {
            builder = builder.with_token(header_text("session token", &session)?);
        }
        let region = settings.region.clone().or_else(|| variable("AWS_REGION"));
        if let Some(region) = region.or_else(|| variable("AWS_DEFAULT_REGION")) {
            builder = builder.with_region(header_text("region", &region)?);
        }

        let mut allows_http = false;
        let endpoint = settings.endpoint.clone().or_else(|| variable("AWS_ENDPOINT_URL_S3"));
        let endpoint = endpoint.or_else(|| variable("AWS_ENDPOINT_URL"));
        if let Some(endpoint) = &endpoint {
            let url = reqwest::Url::parse(endpoint)
                .ok()
                .filter(|url| matches!(url.scheme(), "http" | "https"))
                .with_context(|| format!("{endpoint:?} is not an endpoint like https://s3:9000"))?;
            // Bundles are signed, the copy is encrypted, and requests never carry the secret key.
            allows_http = url.scheme() == "http";
            builder = builder.with_endpoint(url);
        }
        let ca = ca.map(PathBuf::from).or_else(|| variable("AWS_CA_BUNDLE").map(Into::into));
        // The store is not trusted, and a redirect would take the session token to any host.
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(Trust::authorities(ca.as_deref())?.into_tls(None)?)
            .redirect(reqwest::redirect::Policy::none())
            .https_only(!allows_http)
            .connect_timeout(Duration::from_secs(5))
            .timeout(Duration::from_secs(30))
            .build()?;
        let builder = builder.with_http_connector(Connector(http.clone()));
        let retry = RetryConfig {
            max_retries: 2,
            retry_timeout: Duration::from_secs(10),
            ..RetryConfig::default()
        };
        let builder = builder.with_allow_http(allows_http);
        let probe = endpoint.map(|_| Probe { builder: builder.clone(), http });
        Ok(Self { client: builder.with_retry(retry).build()?, probe, prefix: prefix.to_owned() })
    }

    pub async fn read(&self, path: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        Ok(self.get(path, limit).await?.map(|(content, _)| content))
    }

    /// The names directly under `path`, up to one more than the limit.
    pub async fn list(&self, path: &str) -> Result<Vec<String>> {
        let folder = self.key(path)?;
        let objects = self.client.list(Some(&folder)).take(LISTING_LIMIT + 1).map_err(explain);
        let name = |key: &Key| key.as_ref().get(folder.as_ref().len() + 1..).map(str::to_owned);
        objects.map_ok(|object| name(&object.location).unwrap_or_default()).try_collect().await
    }

    pub async fn write(&self, path: &str, content: Vec<u8>) -> Result<()> {
        self.client.put(&self.key(path)?, content.into()).await.map(drop).map_err(explain)
    }

    /// The objects directly under the prefix.
    pub async fn stamps(&self) -> Result<BTreeMap<String, Stamp>> {
        let folder = Key::parse(&self.prefix)?;
        let objects =
            self.client.list_with_delimiter(Some(&folder)).await.map_err(explain)?.objects;
        ensure!(objects.len() <= LISTING_LIMIT, "it has over {LISTING_LIMIT} objects");
        let stamped = objects.into_iter().filter_map(|object| {
            let stamp = Stamp { size: object.size, modified: object.last_modified.into() };
            Some((object.location.filename()?.to_owned(), stamp))
        });
        Ok(stamped.collect())
    }

    pub async fn has(&self, path: &str) -> Result<bool> {
        match self.client.head(&self.key(path)?).await {
            Err(Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).map_err(explain),
        }
    }

    pub async fn remove(&self, path: &str) -> Result<()> {
        self.client.delete(&self.key(path)?).await.map_err(explain)
    }

    pub async fn master_key(&self) -> Result<Option<String>> {
        let Some(probe) = &self.probe else { return Ok(None) };
        probe.master_key(&self.key("kesbox-probe")?).await
    }

    /// Writes a pointer if `check` accepts its present content, and that is still there.
    pub async fn replace(
        &self,
        path: &str,
        content: Vec<u8>,
        check: impl FnOnce(Option<Vec<u8>>) -> Result<()>,
    ) -> Result<()> {
        let (current, version) = self.get(path, POINTER_LIMIT).await?.unzip();
        check(current)?;
        let mode = version.map_or(PutMode::Create, PutMode::Update);
        match self.client.put_opts(&self.key(path)?, content.into(), mode.into()).await {
            Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => bail!(POINTER_MOVED),
            result => result.map(drop).map_err(explain),
        }
    }

    async fn get(&self, path: &str, limit: u64) -> Result<Option<(Vec<u8>, UpdateVersion)>> {
        let object = match self.client.get(&self.key(path)?).await {
            // A missing bucket is a 404 too, but is a mistake and not an empty store.
            Err(error @ Error::NotFound { .. }) if !error.to_string().contains("NoSuchBucket") => {
                return Ok(None);
            }
            object => object.map_err(explain)?,
        };
        let version = UpdateVersion { e_tag: object.meta.e_tag.clone(), version: None };
        Ok(Some((download(object.into_stream(), limit).await?, version)))
    }

    fn key(&self, path: &str) -> Result<Key> {
        Ok(Key::parse(format!("{}/{path}", self.prefix))?)
    }
}

/// The library panics on a value that cannot go into a header.
fn header_text<'a>(what: &str, value: &'a str) -> Result<&'a str> {
    Some(value.trim())
        .filter(|value| value.bytes().all(|byte| byte.is_ascii_graphic()))
        .with_context(|| format!("the S3 {what} holds a space or a character outside ASCII"))
}

/// The innermost cause, short and printable: each layer repeats it, and it quotes the server.
fn explain(error: Error) -> anyhow::Error {
    let cause = client::explain(&error);
    anyhow!(cause.chars().filter(|c| !c.is_control()).take(500).collect::<String>())
}
