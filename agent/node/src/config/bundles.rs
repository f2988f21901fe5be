//! `bundles`: where signed policies come from, and whose signatures count.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use kesbox_policy::{Quoted, is_valid_name};
use serde::Deserialize;
use zeroize::Zeroizing;

use super::scalar::{Period, Scalar, duration};
use crate::artifacts::{ArtifactSettings, Location, S3Settings};

#[derive(Clone)]
pub struct BundleSettings {
    pub fleet: String,
    pub trust: PathBuf,
    /// Without a store, bundles arrive only by `bundle push`.
    pub store: Option<ArtifactSettings>,
    pub poll: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    fleet: Scalar<String>,
    trust: Scalar<PathBuf>,
    store: Option<Scalar<Location>>,
    poll: Option<Scalar<Period>>,
    ca: Option<Scalar<PathBuf>>,
    s3: Option<S3>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct S3 {
    endpoint: Option<Scalar<String>>,
    region: Option<Scalar<String>>,
    access_key: Option<Scalar<String>>,
    secret_key: Option<Scalar<String>>,
}

impl Section {
    pub(super) fn settings(self, base: &Path) -> Result<BundleSettings> {
        let Scalar(fleet) = self.fleet;
        ensure!(is_valid_name(&fleet), "bundles.fleet: {} is not a valid name", Quoted(&fleet));
        let poll = duration(self.poll).unwrap_or(Duration::from_secs(10));
        ensure!(!poll.is_zero(), "bundles.poll must be more than zero");
        let s3 = self.s3.unwrap_or_default().settings("bundles")?;
        let store = self.store.map(|Scalar(location)| ArtifactSettings {
            location: location.relative_to(base),
            ca: self.ca.map(|Scalar(ca)| base.join(ca)),
            s3,
        });
        Ok(BundleSettings { fleet, trust: base.join(self.trust.0), store, poll })
    }
}

impl S3 {
    pub(super) fn settings(self, section: &str) -> Result<S3Settings> {
        let Self { endpoint, region, access_key, secret_key } = self;
        ensure!(
            access_key.is_some() == secret_key.is_some(),
            "{section}.s3: set both `access_key` and `secret_key`, or neither"
        );
        let secret_key = secret_key.map(|Scalar(secret)| Zeroizing::new(secret));
        Ok(S3Settings {
            endpoint: endpoint.map(Scalar::into_inner),
            region: region.map(Scalar::into_inner),
            credentials: access_key.map(Scalar::into_inner).zip(secret_key),
        })
    }
}
