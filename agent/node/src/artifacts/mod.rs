//! The artifact store, where bundles are published and nodes fetch them.
//!
//! It holds `bundles/<digest>.tar.gz` and a pointer `fleets/<fleet>`. Nothing in it is trusted:
//! what comes out of here is bytes, for the caller to verify.

mod copy_place;
mod folder;
mod kms_probe;
mod s3;
mod web;

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use kesbox_policy::{Digest, is_valid_name};

pub use copy_place::copy_place;
pub use s3::S3Settings;

/// How long one operation may take, retries included.
const DEADLINE: Duration = Duration::from_secs(60);
const POINTER_LIMIT: u64 = 1024;
const LISTING_LIMIT: usize = 1_000_000;
const BUNDLES: &str = "bundles";
const FLEETS: &str = "fleets";
const BUNDLE_SUFFIX: &str = ".tar.gz";

/// Where an artifact store is.
#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Folder(PathBuf),
    /// `s3://bucket/prefix`
    S3 {
        bucket: String,
        prefix: String,
    },
    /// `https://host/path`, which can only be read.
    Https(reqwest::Url),
}

impl Location {
    /// Makes a relative folder start from `base`.
    pub fn relative_to(self, base: &Path) -> Self {
        match self {
            Self::Folder(path) => Self::Folder(base.join(path)),
            remote => remote,
        }
    }
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let expected = "an artifact store is a folder, s3://BUCKET/PREFIX or https://HOST/PATH";
        match text.split_once("://") {
            None if !text.is_empty() => Ok(Self::Folder(text.into())),
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
                ensure!(!bucket.is_empty() && bucket.chars().all(allowed), expected);
                Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() })
            }
            Some(("https", _)) => Ok(Self::Https(text.parse().context(expected)?)),
            _ => bail!(expected),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            // Without the user, password and query, which may be secrets.
            Self::Https(url) => write!(f, "{}{}", url.origin().ascii_serialization(), url.path()),
        }
    }
}

/// What it takes to open an artifact store.
#[derive(Clone)]
pub struct ArtifactSettings {
    pub location: Location,
    /// PEM certificates to trust instead of the system's, for S3 and HTTPS.
    pub ca: Option<PathBuf>,
    pub s3: S3Settings,
}

impl ArtifactSettings {
    /// A store with no settings of its own.
    pub fn at(location: Location) -> Self {
        Self { location, ca: None, s3: S3Settings::default() }
    }
}

/// A folder, an S3 bucket or a web server that holds published bundles.
pub struct ArtifactStore {
    location: Location,
    backend: Backend,
}

enum Backend {
    Folder(folder::Folder),
    S3(Box<s3::Bucket>),
    Web(web::Site),
}

impl ArtifactStore {
    /// Checks the settings. The store itself is not asked, and may be down.
    pub fn open(settings: &ArtifactSettings) -> Result<Self> {
        let ArtifactSettings { location, ca, s3 } = settings;
        let backend = match location {
            Location::Folder(path) => Ok(Backend::Folder(folder::Folder::new(path))),
            Location::S3 { bucket, prefix } => {
                s3::Bucket::open(bucket, prefix, s3, ca.as_deref()).map(|it| Backend::S3(it.into()))
            }
            Location::Https(url) => web::Site::open(url, ca.as_deref()).map(Backend::Web),
        };
        let backend = backend.with_context(|| format!("artifact store {location}"))?;
        Ok(Self { location: location.clone(), backend })
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The digest that a fleet's pointer names, or `None` if nothing is published for the fleet.
    pub async fn pointer(&self, fleet: &str) -> Result<Option<Digest>> {
        let path = pointer_path(fleet)?;
        let read = async { self.read(&path, POINTER_LIMIT).await?.map(parse_pointer).transpose() };
        self.attempt("read", &path, read).await
    }

    /// A stored bundle's bytes, unverified, or `None` if there is no such bundle.
    pub async fn bundle(&self, digest: &Digest, limit: u64) -> Result<Option<Vec<u8>>> {
        let path = bundle_path(digest);
        self.attempt("read", &path, self.read(&path, limit)).await
    }

    /// The digests of all stored bundles, sorted. Files with other names are no bundles.
    pub async fn digests(&self) -> Result<Vec<Digest>> {
        let list = async {
            match &self.backend {
                Backend::Folder(folder) => folder.list(BUNDLES).await,
                Backend::S3(bucket) => bucket.list(BUNDLES).await,
                Backend::Web(_) => Err(read_only()),
            }
        };
        let mut names = self.attempt("list", BUNDLES, list).await?;
        ensure!(
            names.len() <= LISTING_LIMIT,
            "artifact store {} is over the limit of {LISTING_LIMIT} bundles",
            self.location
        );
        names.sort();
        let digest_of = |name: &String| {
            let hex = name.strip_suffix(BUNDLE_SUFFIX)?;
            hex.parse().ok().filter(|digest: &Digest| digest.to_string() == hex)
        };
        Ok(names.iter().filter_map(digest_of).collect())
    }

    /// Stores a bundle, or replaces it in one step.
    pub async fn put_bundle(&self, digest: &Digest, archive: Vec<u8>) -> Result<()> {
        let path = bundle_path(digest);
        let write = async {
            match &self.backend {
                Backend::Folder(folder) => folder.write(&path, archive).await,
                Backend::S3(bucket) => bucket.write(&path, archive).await,
                Backend::Web(_) => Err(read_only()),
            }
        };
        self.attempt("write", &path, write).await
    }

    /// Points a fleet at `to`, unless someone has moved its pointer away from `from`.
    pub async fn move_pointer(&self, fleet: &str, from: Option<Digest>, to: &Digest) -> Result<()> {
        let path = pointer_path(fleet)?;
        let content = format!("{to}\n").into_bytes();
        let unmoved = move |current: Option<Vec<u8>>| {
            ensure!(current.map(parse_pointer).transpose()? == from, POINTER_MOVED);
            Ok(())
        };
        let write = async {
            match &self.backend {
                Backend::Folder(folder) => folder.replace(&path, content, unmoved).await,
                Backend::S3(bucket) => bucket.replace(&path, content, unmoved).await,
                Backend::Web(_) => Err(read_only()),
            }
        };
        self.attempt("write", &path, write).await
    }

    async fn read(&self, path: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        match &self.backend {
            Backend::Folder(folder) => folder.read(path, limit).await,
            Backend::S3(bucket) => bucket.read(path, limit).await,
            Backend::Web(site) => site.read(path, limit).await,
        }
    }

    /// Gives an operation its deadline, and its error the store and the path.
    async fn attempt<T>(
        &self,
        verb: &str,
        path: &str,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::time::timeout(DEADLINE, operation)
            .await
            .unwrap_or_else(|_| bail!("no answer within {} s", DEADLINE.as_secs()))
            .with_context(|| format!("cannot {verb} {path} in artifact store {}", self.location))
    }
}

const POINTER_MOVED: &str = "someone else published at the same time; try again";

fn read_only() -> anyhow::Error {
    anyhow!("HTTPS can only be read; give the folder or the s3:// address behind it")
}

fn bundle_path(digest: &Digest) -> String {
    format!("{BUNDLES}/{digest}{BUNDLE_SUFFIX}")
}

fn pointer_path(fleet: &str) -> Result<String> {
    ensure!(is_valid_name(fleet), "{fleet:?} is not a valid fleet name");
    Ok(format!("{FLEETS}/{fleet}"))
}

fn parse_pointer(content: Vec<u8>) -> Result<Digest> {
    let text = String::from_utf8_lossy(&content);
    let digest = text.trim_start_matches('\u{feff}').trim().parse();
    digest.map_err(|_| anyhow!("it is not a digest of 64 hex digits; remove it and publish again"))
}

/// Gathers a download, whatever length the other side has announced.
async fn download<E>(body: impl Stream<Item = Result<Bytes, E>>, limit: u64) -> Result<Vec<u8>>
where
    anyhow::Error: From<E>,
{
    let append = |mut content: Vec<u8>, chunk: Bytes| async move {
        let length = (content.len() + chunk.len()) as u64;
        ensure!(length <= limit, "it is over the limit of {limit} bytes");
        content.extend_from_slice(&chunk);
        Ok(content)
    };
    body.map_err(anyhow::Error::from).try_fold(Vec::new(), append).await
}
