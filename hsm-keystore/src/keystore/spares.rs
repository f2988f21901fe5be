//! A version's copies under the wrapping keys other than the one in its record: reading, writing
//! and removing them.
//!
//! The HSM ties a copy to its version, so its tag only has to show damage. One from any epoch
//! counts, and a new store key leaves the copies as they are.

use super::Inner;
use super::access::Attempts;
use super::error::Result;
use super::format::{Id, StoredVersion, path};
use super::key::Version;
use super::spare_changes::{ROOM, Spare, SpareChanges};
use super::view::View;
use super::write::{MOST_RECORDS, Write};
use crate::hsm::Wrapped;
use crate::store::{MOST_BYTES, MOST_WRITES};

impl Inner {
    /// Opens a version with the first HSM that has a copy of it and answers.
    pub(super) async fn reveal(
        &self,
        view: &View,
        name: &str,
        stored: &StoredVersion,
    ) -> Result<Version> {
        let spare_under = |own| async move {
            Ok(self.read_spares(view, &[(own, stored.info.id)]).await?.remove(0))
        };
        self.keyring.reveal(view, name, stored, spare_under).await
    }

    /// The copy for each wrapping key and version. A damaged one is as missing, and is made again.
    pub(super) async fn read_spares(
        &self,
        view: &View,
        wanted: &[(Id, Id)],
    ) -> Result<Vec<Option<Wrapped>>> {
        let mut found = Vec::new();
        for some in wanted.chunks(MOST_WRITES) {
            let paths =
                Vec::from_iter(some.iter().map(|(under, version)| path::copy(*under, *version)));
            let values = self.store.read(paths.clone()).await?;
            let open = |(path, stored): (&String, Option<Vec<u8>>)| {
                Some(view.auth.decode_dated(path, &stored?).ok()?.0)
            };
            found.extend(paths.iter().zip(values).map(open));
        }
        Ok(found)
    }

    /// Commits a write that was prepared under `view`, and the changes to its copies. Returns false
    /// if the header or anything that the write read has changed since.
    pub(super) async fn commit(&self, view: &View, write: &Write) -> Result<bool> {
        let SpareChanges { added, removed } = &write.spares;
        if added.is_empty() && removed.is_empty() {
            return self.commit_once(view, write).await;
        }
        if SpareChanges::fit_beside(write.entries.len(), &[&write.spares]) {
            let mut whole = write.clone();
            whole.entries.extend(added.iter().map(|spare| spare.entry(view)));
            whole.entries.extend(removed.iter().map(|path| (path.clone(), None)));
            return self.commit_once(view, &whole).await;
        }
        if !self.commit_once(view, write).await? {
            return Ok(false);
        }
        // The write stands whatever happens now, and servers count and make the missing copies.
        self.remove_spares(removed).await.ok();
        self.store_spares(added).await.ok();
        Ok(true)
    }

    /// Leaves out those whose version has been purged, or whose wrapping key has been removed.
    pub(super) async fn store_spares(&self, mut spares: &[Spare]) -> Result<()> {
        let mut attempts = Attempts::new();
        while !spares.is_empty() {
            let mut names =
                Vec::from_iter(spares.iter().take(MOST_RECORDS).map(|it| it.name.clone()));
            names.dedup();
            let (view, found) = self.find_all(&names).await?;
            let (mut write, mut size, mut taken) = (Write::default(), 0, 0);
            for found in &found {
                size += found.size();
                if taken > 0 && size > MOST_BYTES / 2 {
                    break;
                }
                write.rests_on(found);
                let versions =
                    Vec::from_iter(found.record.iter().flatten().flat_map(|it| &it.versions));
                let rest = spares.iter().take(MOST_RECORDS).skip(taken);
                for spare in rest.take_while(|spare| spare.name == found.name) {
                    let is_kept = versions.iter().any(|it| it.info.id == spare.version);
                    write.entries.extend(
                        (is_kept && view.header.knows(spare.wrapping)).then(|| spare.entry(&view)),
                    );
                    taken += 1;
                }
            }
            if write.entries.is_empty() || self.commit_once(&view, &write).await? {
                (spares, attempts) = (&spares[taken..], Attempts::new());
            }
            attempts.again()?;
        }
        Ok(())
    }

    /// Removes the copies under wrapping keys that the store no longer has. No purge would.
    pub(super) async fn sweep_spares(&self) -> Result<()> {
        let mut start = String::new();
        loop {
            let page = self.store.page(path::COPIES, &start, ROOM).await?;
            let Some((first, _)) = page.first() else { return Ok(()) };
            // After the page, so that it knows each wrapping key that was added before it.
            let view = self.sync().await?;
            let folders =
                Vec::from_iter(view.header.wrappings().map(|it| path::copies_under(it.id)));
            let folder_of = |path: &str| folders.iter().find(|folder| path.starts_with(*folder));
            if let Some(folder) = folder_of(first) {
                // Above every hexadecimal digit.
                start = format!("{folder}g");
                continue;
            }
            let strays = page.iter().map(|(path, _)| path).filter(|path| folder_of(path).is_none());
            self.remove_spares(&Vec::from_iter(strays.cloned())).await?;
        }
    }

    async fn remove_spares(&self, paths: &[String]) -> Result<()> {
        for some in paths.chunks(ROOM) {
            let (mut write, attempts) = (Write::default(), Attempts::new());
            write.entries.extend(some.iter().map(|path| (path.clone(), None)));
            while !self.commit_once(&*self.sync().await?, &write).await? {
                attempts.again()?;
            }
        }
        Ok(())
    }
}
