//! An artifact store behind any HTTPS server.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use futures_util::TryStreamExt;
use reqwest::header::CACHE_CONTROL;
use reqwest::{Client, StatusCode, Url};

use super::download;
use crate::tls::client::{Trust, explain};

pub struct Site {
    http: Client,
    base: Url,
}

impl Site {
    pub fn open(base: &Url, ca: Option<&Path>) -> Result<Self> {
        let tls = Trust::authorities(ca)?.into_tls(None)?;
        let http = Client::builder().https_only(true).tls_backend_preconfigured(tls);
        Ok(Self { http: http.build()?, base: base.clone() })
    }

    pub async fn read(&self, path: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{path}", self.base.path().trim_end_matches('/')));
        // Pointers move and bundles are re-signed in place, so no cache may answer for the server.
        let request = self.http.get(url).header(CACHE_CONTROL, "no-cache");
        let response =
            request.send().await.map_err(|error| anyhow!(explain(&error.without_url())))?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(response.status() == StatusCode::OK, "the server answered {}", response.status());
        let body = response.bytes_stream().map_err(reqwest::Error::without_url);
        download(body, limit).await.map(Some)
    }
}
