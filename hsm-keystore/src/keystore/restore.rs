//! Making a store of a copy, and holding it back until its rules have been signed for again.

use std::path::Path;

use super::access::Attempts;
use super::error::{KeyError, Result};
use super::format::{Digest, Header, Id, path};
use super::keyring::Keyring;
use super::seen::{Mark, SeenLog};
use super::setup::holds_anything;
use super::write::Write;
use super::{Backup, Keystore};
use crate::hsm::Hsm;
use crate::store::{MOST_BYTES, MOST_WRITES, Store, StoreSettings, Transaction};

impl Backup {
    /// Refuses if [`Backup::restore`] would.
    pub async fn check_vacant(settings: &StoreSettings) -> Result<()> {
        claim_on(&Store::open(settings).await?).await.map(drop)
    }

    /// Writes the copy into a store of either kind that is empty, or holds an unfinished restore.
    ///
    /// The header goes last, so an interrupted restore is no store at all, and can be repeated.
    pub async fn restore(&self, settings: &StoreSettings) -> Result<()> {
        let (header, store) = (self.stored_header()?, Store::create(settings).await?);
        let commit = async |claim: &Option<Vec<u8>>, write| {
            let expect = vec![(path::HEADER.into(), None), (path::RESTORING.into(), claim.clone())];
            let is_ours = store.commit(Transaction { expect, write }).await?;
            is_ours.then_some(()).ok_or_else(|| occupied(&store))
        };

        // A restore that is still running loses its claim, and so writes nothing more.
        let claim = Some(Id::random().to_string().into_bytes());
        commit(&claim_on(&store).await?, vec![(path::RESTORING.into(), claim.clone())]).await?;
        loop {
            let left = store.page("", "", MOST_WRITES).await?.into_iter().map(|(path, _)| path);
            let left = Vec::from_iter(left.filter(|it| it != path::RESTORING).map(|it| (it, None)));
            if left.is_empty() {
                break;
            }
            commit(&claim, left).await?;
        }

        let (mut batch, mut size) = (Vec::new(), 0);
        for entry in self.entries.under("") {
            let (path, value) = entry?;
            if batch.len() == MOST_WRITES || size + value.len() > MOST_BYTES {
                commit(&claim, std::mem::take(&mut batch)).await?;
                size = 0;
            }
            if ![path::HEADER, path::RESTORING].contains(&&*path) {
                size += value.len();
                batch.push((path, Some(value)));
            }
        }
        commit(&claim, batch).await?;
        commit(&claim, vec![(path::HEADER.into(), Some(header)), (path::RESTORING.into(), None)])
            .await
    }

    /// Whether restoring the copy as `target` only moves the store that this node last used.
    ///
    /// A node may have been away while others wrote, so what it remembers is not enough. That store
    /// must still answer, and end with the same write.
    pub async fn is_a_move(&self, target: &StoreSettings, state: &Path) -> Result<bool> {
        let (seen, (number, last)) = (SeenLog::open(state).await?, self.last_entry()?);
        let is_as_seen = |mark: Mark| mark.position.digest == Digest::of(&last);
        if !seen.find_mark().await?.is_some_and(is_as_seen) {
            return Ok(false);
        }
        let Some(source) = seen.store_place().await? else { return Ok(false) };
        let end = path::journal(number);
        let reading = async {
            Store::open(&source.reached_like(target)).await?.page(path::JOURNAL, &end, 2).await
        };
        Ok(reading.await.is_ok_and(|entries| entries == [(end, last)]))
    }

    /// Prepares a copy that may be out of date for becoming a store. With `must_resume`, that
    /// store will await a bundle that names a new random ID. It keeps a continuous copy only once
    /// one of its own nodes has begun one. Returns the keys whose last change the copy leaves in doubt.
    pub async fn start_afresh(&self, hsms: Vec<Hsm>, must_resume: bool) -> Result<Vec<String>> {
        if !must_resume && self.unchecked_header()?.continuous_copy.is_none() {
            return Ok(Vec::new());
        }
        let keyring = Keyring::new(hsms);
        let auth = keyring.unlock(&self.unchecked_header()?).await?;
        let in_doubt = self.supersede_rivals(&keyring, &auth).await?;
        let old = auth.decode_header(&self.stored_header()?)?;
        let header = Header {
            resumes: must_resume.then(Id::random),
            continuous_copy: None,
            ..old.successor()
        };
        let header = auth.encode(path::HEADER, &header);
        // A journal whose end is unusable stays so, until that loss is accepted.
        if let Some(last) = self.tip(&auth)? {
            let tip = last.next(&auth, &header, 0, Vec::new(), Vec::new());
            self.entries.put(&tip.path(), &tip.stored)?;
        }
        self.entries.put(path::HEADER, &header)?;
        Ok(in_doubt)
    }

    /// The ID that a bundle must name before a store with these contents serves.
    pub fn awaits(&self) -> Result<Option<String>> {
        Ok(self.unchecked_header()?.resumes.map(|id| id.to_string()))
    }
}

impl Keystore {
    /// See [`Backup::awaits`]. It changes only with the documents' generation.
    pub async fn awaits(&self) -> Result<Option<String>> {
        Ok(self.inner.read(&[]).await?.0.header.resumes.map(|id| id.to_string()))
    }

    /// Ends the wait, if it is for `id`. The caller has recorded a bundle that names it.
    pub async fn resume(&self, id: &str) -> Result<()> {
        let attempts = Attempts::new();
        loop {
            let view = self.inner.sync().await?;
            let write = Write::of_header(Header { resumes: None, ..view.header.successor() });
            if view.header.resumes.is_none_or(|awaited| awaited.to_string() != id)
                || self.inner.commit(&view, &write).await?
            {
                return Ok(());
            }
            attempts.again()?;
        }
    }
}

/// The claim of an unfinished restore, or `None` for an empty store.
async fn claim_on(store: &Store) -> Result<Option<Vec<u8>>> {
    if !holds_anything(store).await? {
        return Ok(None);
    }
    match store.get([path::HEADER, path::RESTORING]).await? {
        [None, claim @ Some(_)] => Ok(claim),
        _ => Err(occupied(store)),
    }
}

fn occupied(store: &Store) -> KeyError {
    KeyError::Setup(format!(
        "{} is not empty, and a restore or a recovery overwrites nothing; move the file aside, or \
         give `keystore` another path or prefix",
        store.place()
    ))
}
