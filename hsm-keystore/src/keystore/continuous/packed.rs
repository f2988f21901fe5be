//! A continuous copy in one file, still encrypted: a backup whose entries are the copy's files.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::listing::FAMILY;
use super::{ContinuousCopy, Destination, Stamp};
use crate::keystore::Backup;
use crate::keystore::error::{KeyError, Result};
use crate::store::Scratch;

struct Packed(Scratch);

impl ContinuousCopy {
    /// Needs no key, and so checks nothing.
    pub async fn pack(&self) -> Result<Backup> {
        let entries = Scratch::new()?;
        for name in self.listing.files.keys().filter(|name| name.starts_with(FAMILY)) {
            let gone = || KeyError::Copy("the copy has just been compacted; try again".into());
            entries.put(name, &self.destination.get(name).await?.ok_or_else(gone)?)?;
        }
        Ok(Backup::new(entries, self.written_at()))
    }
}

impl Backup {
    /// The files in it, if it was made by [`ContinuousCopy::pack`].
    pub fn as_packed(&self) -> Result<Option<Arc<dyn Destination>>> {
        let is_packed = self.entries.count(FAMILY)? == self.entries.count("")?.max(1);
        Ok(is_packed.then(|| Arc::new(Packed(self.entries.clone())) as _))
    }
}

impl Destination for Packed {
    fn place(&self) -> &str {
        "the packed copy"
    }

    fn list(&self) -> BoxFuture<'_, Result<BTreeMap<String, Stamp>>> {
        let stamps = self.0.under("").map(|entry| {
            let (name, file) = entry?;
            Ok((name, Stamp { size: file.len() as u64, modified: SystemTime::UNIX_EPOCH }))
        });
        ready(stamps.collect()).boxed()
    }

    fn has<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<bool>> {
        self.get(name).map(|file| Ok(file?.is_some())).boxed()
    }

    fn get<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Vec<u8>>>> {
        ready(self.0.get(name).map_err(Into::into)).boxed()
    }

    fn create(&self) -> BoxFuture<'_, Result<()>> {
        read_only()
    }

    fn put<'a>(&'a self, _: &'a str, _: Vec<u8>) -> BoxFuture<'a, Result<()>> {
        read_only()
    }

    fn remove<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<()>> {
        read_only()
    }

    fn master_key(&self) -> BoxFuture<'_, Result<Option<String>>> {
        ready(Ok(None)).boxed()
    }
}

fn read_only() -> BoxFuture<'static, Result<()>> {
    ready(Err(KeyError::Copy("a packed copy can only be read".into()))).boxed()
}
