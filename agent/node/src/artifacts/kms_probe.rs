//! Asking an S3 service for the name of the key that it gets from a key server.
//!
//! MinIO needs that key to start, whether or not a bucket is encrypted. It names the key when it is
//! asked to encrypt an object.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use object_store::aws::AmazonS3Builder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService,
};
use object_store::path::Path as Key;
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig};
use parking_lot::Mutex;

pub struct Probe {
    pub builder: AmazonS3Builder,
    pub http: reqwest::Client,
}

/// Keeps the head of the first reply, which the library does not hand on.
#[derive(Clone, Debug)]
struct Witness(reqwest::Client, Arc<Mutex<Option<(StatusCode, HeaderMap)>>>);

impl Probe {
    pub async fn master_key(&self, object: &Key) -> Result<Option<String>> {
        let witness = Witness(self.http.clone(), Arc::default());
        let client = (self.builder.clone().with_http_connector(witness.clone()))
            .with_config("server_side_encryption".parse()?, "aws:kms")
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .build()?;
        if client.put(object, "probe".into()).await.is_ok() {
            client.delete(object).await.ok();
        }
        let (status, headers) = witness.1.lock().take().context("it does not answer")?;
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        // Without a key server MinIO answers 501. Other services refuse in ways of their own.
        let has_failed = status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED;
        ensure!(
            !(has_failed && text("server") == Some("MinIO")),
            "MinIO's key server fails; if that is this server, the copy must go elsewhere"
        );
        let id = text("x-amz-server-side-encryption-aws-kms-key-id");
        Ok(id.and_then(|id| id.rsplit(':').next()).map(str::to_owned))
    }
}

impl HttpConnector for Witness {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl HttpService for Witness {
    fn call<'own: 'call, 'call>(
        &'own self,
        request: HttpRequest,
    ) -> BoxFuture<'call, Result<HttpResponse, HttpError>> {
        async move {
            let reply = self.0.call(request).await?;
            self.1.lock().get_or_insert_with(|| (reply.status(), reply.headers().clone()));
            Ok(reply)
        }
        .boxed()
    }
}
