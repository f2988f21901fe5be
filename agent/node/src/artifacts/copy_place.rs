//! The folder or bucket that holds the continuous copy of the key store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use kesbox_base::files::MIB;
use kesbox_base::inert::Inert;
use kesbox_keystore::{Destination, KeyError, Stamp};
use tokio::time::timeout;

use super::folder::Folder;
use super::s3::Bucket;
use super::{ArtifactSettings, DEADLINE, Location};

/// For one file. None that kesbox writes comes near the limit.
const PATIENCE: Duration = Duration::from_secs(15);
const FILE_LIMIT: u64 = 8 * MIB;

type Answer<'a, T> = BoxFuture<'a, Result<T, KeyError>>;

struct CopyPlace {
    place: String,
    /// Settings that do not work are a fault of the copy, and stop nothing else.
    backend: Result<Backend, String>,
}

enum Backend {
    Folder(Folder),
    S3(Box<Bucket>),
}

/// The place itself is not asked, and may be down.
pub fn copy_place(
    ArtifactSettings { location, ca, s3 }: &ArtifactSettings,
) -> Arc<dyn Destination> {
    let backend = match location {
        Location::Folder(path) => Ok(Backend::Folder(Folder::new(path))),
        Location::S3 { bucket, prefix } => {
            Bucket::open(bucket, prefix, s3, ca.as_deref()).map(|it| Backend::S3(it.into()))
        }
        Location::Https(_) => Err(anyhow!("it must be a folder or s3://BUCKET/PREFIX")),
    };
    let endpoint = s3.endpoint.as_ref().filter(|_| matches!(location, Location::S3 { .. }));
    let place = endpoint.map_or(location.to_string(), |at| format!("{location} at {at}"));
    Arc::new(CopyPlace { place, backend: backend.map_err(|error| format!("{error:#}")) })
}

impl CopyPlace {
    fn attempt<'a, T, Work: Future<Output = Result<T>> + Send>(
        &'a self,
        verb: &'static str,
        patience: Duration,
        work: impl FnOnce(&'a Backend) -> Work + Send + 'a,
    ) -> Answer<'a, T> {
        let fault = move |why: String| {
            let place = &self.place;
            KeyError::Copy(format!("cannot {verb} the continuous copy in {place}: {}", Inert(why)))
        };
        async move {
            let backend = self.backend.as_ref().map_err(|why| fault(why.clone()))?;
            match timeout(patience, work(backend)).await {
                Ok(result) => result.map_err(|error| fault(format!("{error:#}"))),
                Err(_) => Err(fault(format!("no answer in {patience:?}"))),
            }
        }
        .boxed()
    }
}

impl Destination for CopyPlace {
    fn place(&self) -> &str {
        &self.place
    }

    fn create(&self) -> Answer<'_, ()> {
        self.attempt("begin", PATIENCE, |backend| async move {
            match backend {
                Backend::Folder(folder) => folder.create().await,
                Backend::S3(_) => Ok(()),
            }
        })
    }

    fn list(&self) -> Answer<'_, BTreeMap<String, Stamp>> {
        self.attempt("list", DEADLINE, |backend| async move {
            match backend {
                Backend::Folder(folder) => folder.stamps().await,
                Backend::S3(bucket) => bucket.stamps().await,
            }
        })
    }

    fn has<'a>(&'a self, name: &'a str) -> Answer<'a, bool> {
        self.attempt("reach", PATIENCE, move |backend| async move {
            match backend {
                Backend::Folder(folder) => folder.has(name).await,
                Backend::S3(bucket) => bucket.has(name).await,
            }
        })
    }

    fn get<'a>(&'a self, name: &'a str) -> Answer<'a, Option<Vec<u8>>> {
        self.attempt("read", PATIENCE, move |backend| async move {
            match backend {
                Backend::Folder(folder) => folder.read(name, FILE_LIMIT).await,
                Backend::S3(bucket) => bucket.read(name, FILE_LIMIT).await,
            }
        })
    }

    fn put<'a>(&'a self, name: &'a str, content: Vec<u8>) -> Answer<'a, ()> {
        self.attempt("write", PATIENCE, move |backend| async move {
            match backend {
                Backend::Folder(folder) => folder.add(name, content).await,
                Backend::S3(bucket) => bucket.write(name, content).await,
            }
        })
    }

    fn remove<'a>(&'a self, name: &'a str) -> Answer<'a, ()> {
        self.attempt("compact", PATIENCE, move |backend| async move {
            match backend {
                Backend::Folder(folder) => folder.remove(name).await,
                Backend::S3(bucket) => bucket.remove(name).await,
            }
        })
    }

    fn master_key(&self) -> Answer<'_, Option<String>> {
        self.attempt("vet the place of", PATIENCE, |backend| async move {
            match backend {
                Backend::Folder(_) => Ok(None),
                Backend::S3(bucket) => bucket.master_key().await,
            }
        })
    }
}
