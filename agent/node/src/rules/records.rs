//! Where a fleet's last accepted bundle and its blocks are kept.
//!
//! The key store's documents are authenticated and shared, and so are what nodes agree on. Each
//! node also keeps its own copies, so that a key store put back to a snapshot neither brings back
//! an older bundle nor lifts a block.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kesbox_keystore::KeyError;
use kesbox_policy::{MAX_UNPACKED_SIZE, UnverifiedBundle, is_valid_name};

use super::blocks::Blocks;
use super::{Parts, RulesError};
use crate::bundle_files::read_bundle;
use kesbox_base::files::{self, Access};

/// Followed by the fleet's name. The document is the archive, whose manifest gives its format.
pub(super) const BUNDLE_DOCUMENT: &str = "bundle/";
pub(super) const BLOCKS_DOCUMENT: &str = "blocks/";
/// Follows the fleet's name in that of a node's own copy.
const BUNDLE_FILE: &str = ".tar.gz";

/// One fleet's records. A write succeeds only over what was last read here.
pub(super) struct Records {
    parts: Arc<Parts>,
    fleet: String,
    bundle: Place,
    blocks: Place,
}

struct Place {
    document: String,
    revision: Option<u64>,
    own_copy: PathBuf,
}

pub(super) async fn any_bundle_was_accepted(parts: &Parts) -> Result<bool> {
    let unknown = "cannot tell whether the key store has accepted a bundle";
    Ok(parts.folder.try_exists().context(unknown)?
        || !parts.keystore.document_names(BUNDLE_DOCUMENT).await.context(unknown)?.is_empty())
}

impl Records {
    pub(super) fn of(parts: Arc<Parts>, fleet: &str) -> Self {
        let place = |prefix: &str, suffix: &str| Place {
            document: format!("{prefix}{fleet}"),
            revision: None,
            own_copy: parts.folder.join(format!("{fleet}{suffix}")),
        };
        let (bundle, blocks) =
            (place(BUNDLE_DOCUMENT, BUNDLE_FILE), place(BLOCKS_DOCUMENT, ".blocks.json"));
        Self { parts, fleet: fleet.to_owned(), bundle, blocks }
    }

    /// For a node that is starting. A key store that is down is asked when its bundle is read.
    pub(super) async fn require_one_fleet(&self) -> Result<()> {
        let folder = &self.parts.folder;
        if folder.try_exists()? {
            let names = fs::read_dir(folder)?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
            let names: Vec<String> = names.collect::<Result<_>>()?;
            let fleets = names.iter().filter_map(|name| name.strip_suffix(BUNDLE_FILE));
            self.require_among(folder.display(), fleets.filter(|name| is_valid_name(name)))?;
        }
        let documents = self.parts.keystore.document_names(BUNDLE_DOCUMENT).await;
        documents.map_or(Ok(()), |documents| self.require_among_documents(&documents))
    }

    pub(super) async fn bundle(&mut self) -> Result<Option<UnverifiedBundle>> {
        let read = self.bundle.read(&self.parts, |archive| Ok(UnverifiedBundle::read(archive)?));
        let bundle = read.await.context("cannot read the record of the last bundle")?;
        self.require_own_store().await.map(|()| bundle)
    }

    pub(super) async fn blocks(&mut self) -> Result<Blocks> {
        let read = self.blocks.read(&self.parts, Blocks::parse).await;
        Ok(read.context("cannot read the record of blocked identities")?.unwrap_or_default())
    }

    pub(super) async fn put_bundle(&mut self, bundle: &UnverifiedBundle) -> Result<(), RulesError> {
        let archive = bundle.to_archive();
        // Packed by us it may be past a limit, and a record that cannot be read stops every node.
        UnverifiedBundle::read(&archive)?;
        self.require_own_store().await?;
        self.bundle.write(&self.parts, &archive, "the bundle").await
    }

    pub(super) async fn put_blocks(&mut self, blocks: &Blocks) -> Result<(), RulesError> {
        self.blocks.write(&self.parts, &blocks.to_json()?, "the blocked identities").await
    }

    pub(super) fn own_bundle(&self) -> Result<Option<UnverifiedBundle>> {
        self.bundle.read_own(read_bundle)
    }

    /// The file is not authenticated, so it can add a block and never lift one.
    pub(super) fn own_blocks(&self) -> Result<Blocks> {
        let read = |path: &Path| Blocks::parse(&files::read(path, MAX_UNPACKED_SIZE)?);
        Ok(self.blocks.read_own(read)?.unwrap_or_default().without_lifted())
    }

    pub(super) fn keep_own_bundle(&self, bundle: &UnverifiedBundle) -> Result<()> {
        self.bundle.write_own(&bundle.to_archive())
    }

    pub(super) fn keep_own_blocks(&self, blocks: &Blocks) -> Result<()> {
        self.blocks.write_own(&blocks.to_json()?)
    }

    async fn require_own_store(&self) -> Result<()> {
        if self.bundle.revision.is_some() {
            return Ok(());
        }
        self.require_among_documents(&self.parts.keystore.document_names(BUNDLE_DOCUMENT).await?)
    }

    fn require_among_documents(&self, documents: &[String]) -> Result<()> {
        let fleets = documents.iter().filter_map(|name| name.strip_prefix(BUNDLE_DOCUMENT));
        self.require_among("the key store", fleets)
    }

    /// Under another name a node would have no last version and no blocks, and the same keys.
    /// Earlier releases let a store take several fleets, and each of those keeps its place.
    fn require_among<'a>(
        &self,
        place: impl Display,
        fleets: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let (fleets, own) = (Vec::from_iter(fleets), self.fleet.as_str());
        ensure!(
            fleets.is_empty() || fleets.contains(&own),
            "{place} belongs to fleet {}, but `bundles.fleet` is {own}; \
             correct it, or give that fleet a key store and a state folder of its own",
            fleets.join(" and ")
        );
        Ok(())
    }
}

impl Place {
    async fn read<T>(&mut self, parts: &Parts, parse: fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
        let document = parts.keystore.document(&self.document).await?;
        let value = document.as_ref().map(|document| parse(&document.value)).transpose()?;
        self.revision = document.map(|document| document.revision);
        Ok(value)
    }

    async fn write(&mut self, parts: &Parts, value: &[u8], what: &str) -> Result<(), RulesError> {
        let revision = match parts.keystore.put_document(&self.document, self.revision, value).await
        {
            Err(KeyError::Conflict) => return Err(RulesError::Conflict),
            written => written.with_context(|| format!("cannot record {what} in the key store"))?,
        };
        self.revision = Some(revision);
        Ok(())
    }

    fn read_own<T>(&self, read: impl FnOnce(&Path) -> Result<T>) -> Result<Option<T>> {
        let path = &self.own_copy;
        let read = || path.try_exists()?.then(|| read(path)).transpose();
        read().with_context(|| {
            format!(
                "this node's record {} is damaged; remove it to take the key store's",
                path.display()
            )
        })
    }

    fn write_own(&self, content: &[u8]) -> Result<()> {
        files::create_private_folder(files::folder_of(&self.own_copy))?;
        files::write(&self.own_copy, content, Access::Owner)
    }
}
