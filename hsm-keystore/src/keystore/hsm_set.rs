//! Changing which wrapping keys the store has: adding one, removing one, and replacing one.
//!
//! A key that leaves first becomes the header's `previous`. Every write is conditional on the
//! header, so from then on nothing new needs it. It is dropped once no version does, and the store
//! key, which it could open, is replaced in the same write. None of this needs its HSM, as long as
//! the others have a copy of each version.

use super::access::Attempts;
use super::error::{KeyError, Result};
use super::format::{Header, Id, MOST_HSMS, Wrapping};
use super::view::View;
use super::write::Write;
use super::{Keystore, Progress, Rewrapped};
use crate::hsm::Hsm;

impl Keystore {
    /// The wrapping key in force that `hsm` holds, if any.
    pub async fn key_in(&self, hsm: &Hsm) -> Result<Option<Id>> {
        let view = self.inner.sync().await?;
        Ok(self.held_by(&view, hsm).await?.filter(|id| view.header.ids_in_force().contains(id)))
    }

    /// Refuses if [`Keystore::add_hsm`] would, so that no key is made in a token in vain.
    pub async fn check_room_for_hsm(&self) -> Result<()> {
        require_room(&*self.inner.sync().await?)
    }

    /// Puts the key in `hsm` in force beside the others. New versions are wrapped under it at once,
    /// and the rest by [`Keystore::fill_copies`] or by any server that reaches it.
    pub async fn add_hsm(&self, hsm: &Hsm) -> Result<()> {
        let attempts = Attempts::new();
        loop {
            let view = self.inner.sync().await?;
            let (own, mut header) = (self.held_by(&view, hsm).await?, view.header.successor());
            if own.is_some_and(|id| header.ids_in_force().contains(&id)) {
                return Ok(());
            }
            require_room(&view)?;
            let returning = header.previous.take_if(|previous| Some(previous.id) == own);
            header
                .standbys
                .push(self.inner.keyring.protector(&view).await?.admit(hsm, returning).await?);
            if self.change_keys(&view, header).await? {
                return Ok(());
            }
            attempts.again()?;
        }
    }

    /// The wrapping keys, in force or on their way out, that none of `hsms` holds. All must answer.
    pub async fn keys_outside(&self, hsms: &[Hsm]) -> Result<Vec<Id>> {
        let view = self.inner.sync().await?;
        let held = self.held_by_all(&view, hsms).await?;
        Ok(view.header.wrapping_ids().into_iter().filter(|id| !held.contains(id)).collect())
    }

    /// Drops wrapping keys, whose HSMs may be gone for good. It can be repeated.
    pub async fn remove_hsms(&self, doomed: &[Id], progress: impl Fn(Progress)) -> Result<()> {
        self.require_copies(doomed).await?;
        let mut attempts = Attempts::new();
        loop {
            let view = self.inner.sync().await?;
            let (mut header, mut staying) = (view.header.successor(), view.header.in_force());
            let leaving = staying.iter().position(|it| doomed.contains(&it.id));
            match (&view.header.previous, leaving) {
                (None, None) => break,
                (None, Some(at)) => header.previous = Some(on_its_way_out(staying.remove(at))),
                (Some(previous), _) if !doomed.contains(&previous.id) => return Err(another_move()),
                (Some(_), None) => break,
                // The store key cannot be replaced while one that is gone is still in force.
                (Some(_), Some(at)) => {
                    self.rewrap_all(&mut Rewrapped::default(), &progress).await?;
                    header.previous = Some(on_its_way_out(staying.remove(at)));
                    attempts = Attempts::new();
                }
            }
            if staying.is_empty() {
                return Err(KeyError::Setup("that would leave the store without an HSM".into()));
            }
            header.put_in_force(staying);
            if !self.change_keys(&view, header).await? {
                attempts.again()?;
            }
        }
        self.drop_previous(
            |header| !header.ids_in_force().iter().any(|id| doomed.contains(id)),
            progress,
        )
        .await
        .map(drop)
    }

    /// Moves the store from the wrapping key in `old`, which need not answer, to that in `next`.
    /// It resumes an unfinished move to that key, and reverses an unfinished move away from it.
    pub async fn rewrap(
        &self,
        old: &Hsm,
        next: &Hsm,
        standbys: &[Hsm],
        progress: impl Fn(Progress),
    ) -> Result<Rewrapped> {
        let attempts = Attempts::new();
        let (target, retired) = loop {
            let view = self.inner.sync().await?;
            let (own, mut header) = (self.held_by(&view, next).await?, view.header.successor());
            let kept = self.held_by_all(&view, standbys).await?;
            let is_kept = |it: &Wrapping| Some(it.id) == own || kept.contains(&it.id);
            let (mut staying, mut leaving): (Vec<_>, Vec<_>) =
                header.in_force().into_iter().partition(is_kept);
            let in_force = own.filter(|id| header.ids_in_force().contains(id));
            if let (Some(target), []) = (in_force, &leaving[..]) {
                break (target, header.previous.map(|previous| previous.id));
            }
            let returning = match header.previous.take() {
                Some(previous) if Some(previous.id) != own => return Err(another_move()),
                Some(previous) => Some(previous),
                None => view.require_format_2("a rewrap").map(|()| None)?,
            };
            let in_old = self.held_by(&view, old).await;
            if !matches!(&leaving[..], [one] if in_old.as_ref().map_or(true, |id| *id == Some(one.id)))
            {
                return Err(KeyError::Setup(
                    "a rewrap replaces the key in `hsm` and no other, so `hsm.standby` must name each \
                     of the store's other wrapping keys, and not that one"
                        .into(),
                ));
            }
            if in_force.is_none() {
                let protector = self.inner.keyring.protector(&view).await?;
                staying.insert(0, protector.admit(next, returning).await?);
            }
            let target = in_force.unwrap_or(staying[0].id);
            header.put_in_force(staying);
            header.previous = leaving.pop().map(on_its_way_out);
            let retired = header.previous.as_ref().map(|previous| previous.id);
            if self.change_keys(&view, header).await? {
                break (target, retired);
            }
            attempts.again()?;
        };
        let is_as_meant = |header: &Header| {
            let in_force = header.ids_in_force();
            in_force.contains(&target) && retired.is_none_or(|id| !in_force.contains(&id))
        };
        self.drop_previous(is_as_meant, progress).await
    }

    /// `is_as_meant` tells whether someone else has turned the move another way.
    async fn drop_previous(
        &self,
        is_as_meant: impl Fn(&Header) -> bool,
        progress: impl Fn(Progress),
    ) -> Result<Rewrapped> {
        let mut moved = Rewrapped::default();
        loop {
            let view = self.rewrap_all(&mut moved, &progress).await?;
            if !is_as_meant(&view.header) {
                return Err(another_move());
            }
            let mut header = view.header.successor();
            if header.previous.take().is_none() {
                self.inner.sweep_spares().await?;
                return Ok(moved);
            }
            if !header.standbys.is_empty() {
                self.require_copies(&[]).await?;
            }
            // Only now, since until now the store key had to be under the old HSM too. In format 1
            // this ends a move that the first release began, and the upgrade replaces the key.
            let write = match view.auth.format() {
                1 => Write::of_header(header),
                _ => {
                    self.with_new_key(&view, header, &self.inner.keyring.protector(&view).await?)
                        .await?
                }
            };
            self.inner.commit(&view, &write.outdating_backups()).await?;
        }
    }

    /// A key leaves only once those that stay each have every version.
    async fn require_copies(&self, leaving: &[Id]) -> Result<()> {
        match self.fill_all_but(leaving, |_| {}).await? {
            0 => Ok(()),
            lacking => Err(KeyError::Setup(format!(
                "{lacking} key versions could not be wrapped under each HSM that stays. If only the \
                 one that leaves has them, put it back in the configuration and run `kesbox hsm \
                 add`; if it is lost, `kesbox recover` opens them"
            ))),
        }
    }

    async fn change_keys(&self, view: &View, header: Header) -> Result<bool> {
        self.inner.commit(view, &Write::of_header(header).outdating_backups()).await
    }

    async fn held_by(&self, view: &View, hsm: &Hsm) -> Result<Option<Id>> {
        let keyring = &self.inner.keyring;
        keyring.ring(view).key_in(&keyring.path_of(hsm)).await
    }

    async fn held_by_all(&self, view: &View, hsms: &[Hsm]) -> Result<Vec<Id>> {
        let mut held = Vec::new();
        for hsm in hsms {
            held.extend(self.held_by(view, hsm).await?);
        }
        Ok(held)
    }
}

fn require_room(view: &View) -> Result<()> {
    view.require_format_2("a standby HSM")?;
    if view.header.ids_in_force().len() < MOST_HSMS {
        return Ok(());
    }
    Err(KeyError::Setup(format!(
        "the store has {MOST_HSMS} wrapping keys, which is the most; take the HSM that is to go, and \
         the new one, out of the configuration, and run `kesbox hsm remove` first"
    )))
}

/// It seals nothing any more.
fn on_its_way_out(wrapping: Wrapping) -> Wrapping {
    Wrapping { sealing_secret: None, ..wrapping }
}

fn another_move() -> KeyError {
    KeyError::Setup(
        "a rewrap to another key is unfinished, or a removal is; set `hsm.next` to that key and \
         finish it first, or run `kesbox hsm remove` again"
            .into(),
    )
}
