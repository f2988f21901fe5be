//! Finding the store's copy in the configured place, and beginning, moving, renewing or ending one.
//!
//! The header names the copy, so every node must write to the one place that has it. A place holds
//! one history: what is there is never added to or removed unless the store has all of it.

use std::sync::Arc;

use super::assemble::gather;
use super::listing::{Listing, mark_name, short};
use super::{Cursor, Destination};
use crate::Moment;
use crate::keystore::Inner;
use crate::keystore::error::{KeyError, Result};
use crate::keystore::format::{Digest, Header, Id, StoredVersion, Tip, path};
use crate::keystore::view::View;
use crate::keystore::write::Write;

impl Inner {
    /// Gives no cursor if no copy is kept. [`KeyError::Conflict`] asks for another call.
    pub(super) async fn locate(&self) -> Result<(Arc<View>, Option<Cursor>)> {
        let (view, destination) = (self.sync().await?, self.copier.destination());
        view.tip()?;
        let copy = view.header.continuous_copy;
        let is_free = self.may_choose_place(copy, destination.as_deref()).await?;
        let Some(destination) = destination else {
            return match copy {
                None => Ok((view, None)),
                Some(_) if is_free => {
                    tracing::warn!("`backup.to` was removed, so the continuous copy ends");
                    self.name_copy(&view, None).await.and(Err(KeyError::Conflict))
                }
                Some(_) => Err(KeyError::Copy(
                    "the store keeps a continuous copy, but this node has no `backup.to`; set it \
                     as on the other nodes"
                        .into(),
                )),
            };
        };
        view.require_format_2("a continuous copy")
            .map_err(|why| KeyError::Copy(why.to_string()))?;
        if is_free {
            destination.create().await?;
        }
        let listing = self.list_own_history(&*destination).await?;
        self.refuse_dependence(&*destination, is_free).await?;

        let place = destination.place();
        let Some(copy) = copy.filter(|copy| listing.is_place_of(&copy.to_string())) else {
            if !is_free {
                return Err(not_there(place));
            }
            let has_rivals = self.require_drafts(&*destination, &listing).await?;
            // This may be a trial recovery, beside the store that still writes there. But that
            // would have settled its rival drafts, and the version that superseded them needs a copy.
            if view.header.resumes.is_some() && !listing.segments.is_empty() && !has_rivals {
                return Err(KeyError::Copy(format!(
                    "this store takes over the copy in {place} once a bundle `resumes` it; until \
                     then, only an empty place will do for `backup.to`"
                )));
            }
            let copy = Id::random();
            destination.put(&mark_name(copy), Vec::new()).await?;
            self.name_copy(&view, Some(copy)).await?;
            tracing::info!("the continuous copy begins in {place}");
            return Err(KeyError::Conflict);
        };
        self.seen.keep_copy_place(copy, place).await?;

        let base = listing.base().filter(|base| base.copy == copy.to_string());
        // It is at least as new as the listing.
        let view = self.view()?;
        let reach = match base.map(|base| listing.reach(base)) {
            Some(number) => {
                let [stored] = self.store.get([&path::journal(number)]).await?;
                stored.and_then(|stored| Tip::decode(&view.auth, number, stored))
            }
            None => None,
        };
        let Some((base, Tip { position: reach, .. })) = base.zip(reach) else {
            let useless = listing.base().map(ToString::to_string);
            self.renew(&*destination, copy, useless.as_deref()).await?;
            return Err(KeyError::Conflict);
        };
        let (base, written) = (base.to_string(), Moment::now());
        let cursor = Cursor { destination, copy, base, reach, written };
        let is_same = view.header.continuous_copy == Some(copy);
        is_same.then_some((view, Some(cursor))).ok_or(KeyError::Conflict)
    }

    /// Writes a full segment to replace `base`, unless someone has done so meanwhile.
    pub(super) async fn renew(
        &self,
        destination: &dyn Destination,
        copy: Id,
        base: Option<&str>,
    ) -> Result<()> {
        let _turn = self.copier.renewing.lock().await;
        let listing = self.list_own_history(destination).await?;
        if listing.base().is_some_and(|now| Some(&*now.to_string()) != base) {
            return Ok(());
        }
        // Only a later header lets a segment replace the steps before it. Changing the header when
        // it is later already would only break off another node's renewal.
        let view = self.view()?;
        if view.header.continuous_copy == Some(copy)
            && listing.fulls().any(|full| full.revision == view.header.revision)
        {
            self.name_copy(&view, Some(copy)).await?;
        }
        self.write_full(destination, copy, &listing).await
    }

    pub(super) async fn list_own_history(&self, destination: &dyn Destination) -> Result<Listing> {
        let listing = Listing::of(destination).await?;
        let (view, segments) = (self.sync().await?, &listing.segments);
        view.tip()?;
        for last in segments.last().into_iter().chain(segments.iter().max_by_key(|it| it.to)) {
            let [entry] = self.store.get([&path::journal(last.to)]).await?;
            let is_own = entry.is_some_and(|entry| short(Digest::of(&entry)) == last.digest);
            if !is_own || last.revision > view.header.revision {
                return Err(newer_than_store(destination.place()));
            }
        }
        Ok(listing)
    }

    /// Before a place is taken over. The last versions of the store that wrote there may have
    /// encrypted, though the copy has them only as drafts and its journal does not show them.
    /// Returns whether some of them are rivals.
    pub(super) async fn require_drafts(
        &self,
        destination: &dyn Destination,
        listing: &Listing,
    ) -> Result<bool> {
        if listing.segments.is_empty() {
            return Ok(false);
        }
        let mut has_rivals = false;
        let auth = self.view()?.auth.accepting_from(0);
        let held = gather(destination, listing, &auth).await?.settle(&auth)?;
        for name in &held.drafted {
            let own = self.find(name).await?.1.record.ok().flatten();
            let is_own = |wanted: &StoredVersion| {
                own.iter().flat_map(|own| &own.versions).any(|it| it.info.id == wanted.info.id)
            };
            let Some(draft) = held.record(&auth, name)?? else { continue };
            if !draft.versions.iter().all(is_own) {
                return Err(newer_than_store(destination.place()));
            }
            has_rivals |= draft.ends_with_rivals();
        }
        Ok(has_rivals)
    }

    /// Such a service cannot start, or cannot read the copy, until this store has been recovered.
    pub(super) async fn refuse_dependence(
        &self,
        destination: &dyn Destination,
        is_new: bool,
    ) -> Result<()> {
        // A place that is in use has answered before, and need not fail with its own key server.
        let name =
            destination.master_key().await.or_else(|why| if is_new { Err(why) } else { Ok(None) });
        let Some(name) = name? else { return Ok(()) };
        if self.find(&name).await?.1.size() == 0 {
            return Ok(());
        }
        Err(KeyError::Copy(format!(
            "the service at {} takes its key {name:?} from a key server, and this store has that \
             key. A copy there would be lost together with the store; give `backup.to` a place \
             that does not depend on this server",
            destination.place()
        )))
    }

    /// Whether this node's configuration decides where the copy is: there is none, or `backup.to`
    /// has been changed here since this one was first seen. A node that merely differs does not.
    pub(super) async fn may_choose_place(
        &self,
        copy: Option<Id>,
        destination: Option<&dyn Destination>,
    ) -> Result<bool> {
        let Some(copy) = copy else { return Ok(true) };
        let place = destination.map(Destination::place);
        match (self.seen.copy_place(copy).await?, place) {
            (Some(earlier), _) => Ok(Some(&*earlier) != place),
            (None, Some(place)) => self.seen.keep_copy_place(copy, place).await.map(|()| false),
            (None, None) => Ok(false),
        }
    }

    async fn name_copy(&self, view: &View, continuous_copy: Option<Id>) -> Result<()> {
        let write = Write::of_header(Header { continuous_copy, ..view.header.successor() });
        self.commit(view, &write).await?.then_some(()).ok_or(KeyError::Conflict)
    }
}

fn newer_than_store(place: &str) -> KeyError {
    KeyError::Copy(format!(
        "the copy in {place} has writes that this store lacks, so it is another store's, or is \
         newer than this one; it is left as it is. Restore it, or give `backup.to` an empty place"
    ))
}

pub fn not_there(place: &str) -> KeyError {
    KeyError::Copy(format!(
        "the store's continuous copy is not in {place}; check that it is mounted, and is the same \
         place on every node. To begin a new copy, give `backup.to` another folder or prefix"
    ))
}
