//! The configured HSMs, and wrapping a secret under each of the store's wrapping keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::error::{KeyError, Result};
use super::failover::{HsmPath, Ring, first_answer, refused};
use super::format::{
    Authenticator, Blob, Header, Id, Protection, Recovery, StoredVersion, Wrapping,
};
use super::key::Version;
use super::view::View;
use crate::hsm::{Hsm, Wrapped};
use crate::recovery::{RecoveryInfo, Sealer};

/// HSM calls in flight for one job, which leaves sessions free for other keys.
const CALLS_AT_ONCE: usize = 4;

pub struct Keyring {
    /// In the order of preference.
    paths: Mutex<Vec<Arc<HsmPath>>>,
    sealer: Mutex<Option<Sealer>>,
    unwraps: AtomicU64,
}

/// Wraps and seals secrets the way that one header prescribes.
pub struct Protector {
    ring: Ring,
    in_force: Vec<Id>,
    sealer: Option<Sealer>,
}

impl Keyring {
    pub fn new(hsms: Vec<Hsm>) -> Self {
        let paths = Vec::from_iter(hsms.into_iter().map(HsmPath::new));
        Self { paths: paths.into(), sealer: None.into(), unwraps: 0.into() }
    }

    pub fn replace(&self, hsms: Vec<Hsm>) {
        let paths = hsms.iter().map(|hsm| self.path_of(hsm)).collect();
        *self.paths.lock() = paths;
    }

    pub fn paths(&self) -> Vec<Arc<HsmPath>> {
        self.paths.lock().clone()
    }

    /// With what is known of that HSM, if it is among this keyring's.
    pub fn path_of(&self, hsm: &Hsm) -> Arc<HsmPath> {
        let known = self.paths().into_iter().find(|path| path.hsm == *hsm);
        known.unwrap_or_else(|| HsmPath::new(hsm.clone()))
    }

    pub fn ring(&self, view: &View) -> Ring {
        let wrappings = view.header.wrappings().cloned().collect();
        Ring { paths: self.paths(), wrappings, auth: view.auth.clone() }
    }

    /// How many key versions have been unwrapped.
    pub fn unwraps(&self) -> u64 {
        self.unwraps.load(Relaxed)
    }

    /// `spare_under` finds the version's copy under another wrapping key than its record's.
    pub async fn reveal<Spare: Future<Output = Result<Option<Wrapped>>>>(
        &self,
        view: &View,
        name: &str,
        StoredVersion { info, secret }: &StoredVersion,
        spare_under: impl Fn(Id) -> Spare + Copy,
    ) -> Result<Version> {
        let which = &format!("version {} of key {name:?}", info.number);
        if !view.header.knows(secret.wrapping) {
            return Err(KeyError::Damaged(format!("{which} needs a retired wrapping key")));
        }
        let (ring, binding) = (&self.ring(view), &info.binding(view.header.store, name));
        let bytes = first_answer(ring.paths.clone(), move |path| async move {
            let wrapped = match ring.key_in(&path).await? {
                Some(own) if own == secret.wrapping => Some(secret.wrapped.clone()),
                Some(own) => spare_under(own).await?,
                None => None,
            };
            let Some(wrapped) = wrapped else { return Ok(None) };
            path.hsm.unwrap(&wrapped, binding).await.map(Some).map_err(refused(which))
        });
        let version = Version::from_secret(info, &bytes.await?);
        self.unwraps.fetch_add(1, Relaxed);
        version
    }

    /// Unwraps the store key with whichever wrapping key of an unchecked header is at hand.
    pub async fn unlock(&self, header: &Header) -> Result<Authenticator> {
        let wrappings = &Vec::from_iter(header.wrappings().cloned());
        let binding = &header.store.store_key_binding(header.epoch());
        first_answer(self.paths(), |path| async move {
            let proof = path.prove(wrappings, binding).await?;
            proof.map(|proof| Authenticator::of(header, proof.store_key.expose())).transpose()
        })
        .await
    }

    pub async fn protector(&self, view: &View) -> Result<Protector> {
        let (ring, header) = (self.ring(view), &view.header);
        let sealer = match &header.recovery {
            Some(recovery) => Some(self.sealer(&ring, header, &recovery.info).await?),
            None => None,
        };
        Ok(Protector { ring, in_force: header.ids_in_force(), sealer })
    }

    async fn sealer(&self, ring: &Ring, header: &Header, info: &RecoveryInfo) -> Result<Sealer> {
        if let Some(known) = self.sealer.lock().as_ref().filter(|known| known.info() == info) {
            return Ok(known.clone());
        }
        let (in_force, binding) =
            (&header.in_force(), &header.store.binding(Header::SEALING_SECRET));
        let secret = first_answer(self.paths(), |path| async move {
            let id = ring.key_in(&path).await?;
            let own = in_force.iter().find(|wrapping| Some(wrapping.id) == id);
            let Some(wrapped) = own.and_then(|own| own.sealing_secret.as_ref()) else {
                return Ok(None);
            };
            let secret = path.hsm.unwrap(wrapped, binding).await;
            secret.map(Some).map_err(refused("the store's recovery key"))
        });
        let sealer = Sealer::new(info.clone(), &secret.await?)
            .map_err(|error| KeyError::Damaged(error.to_string()))?;
        Ok(self.sealer.lock().insert(sealer).clone())
    }
}

impl Protector {
    /// Takes up a wrapping key that the store has not used, and describes it for the header.
    pub async fn adopt(
        hsm: &Hsm,
        sealer: Option<Sealer>,
        auth: &Authenticator,
    ) -> Result<(Self, Wrapping)> {
        let canary = hsm.new_canary().await?;
        hsm.set_canary(canary.clone());
        let store_key =
            hsm.wrap(auth.expose(), &auth.store().store_key_binding(auth.epoch())).await?;
        let wrapping = Wrapping { id: Id::random(), canary, store_key, sealing_secret: None };
        let (paths, wrappings) = (vec![HsmPath::new(hsm.clone())], vec![wrapping.clone()]);
        let ring = Ring { paths, wrappings, auth: auth.clone().into() };
        Ok((Self { ring, in_force: vec![wrapping.id], sealer }, wrapping))
    }

    /// The same wrapping keys with another recovery key.
    pub fn with_sealer(self, sealer: &Sealer) -> Self {
        Self { sealer: Some(sealer.clone()), ..self }
    }

    /// Describes the key in `hsm` as one in force. It is the key on its way out, or a new one.
    pub async fn admit(&self, hsm: &Hsm, returning: Option<Wrapping>) -> Result<Wrapping> {
        let auth = &self.ring.auth;
        let mut wrapping = match returning {
            Some(wrapping) => wrapping,
            None => Self::adopt(hsm, None, auth).await?.1,
        };
        if let Some(sealer) = &self.sealer {
            let binding = auth.store().binding(Header::SEALING_SECRET);
            wrapping.sealing_secret = Some(hsm.wrap(sealer.expose(), &binding).await?);
        }
        Ok(wrapping)
    }

    /// The header's description of the recovery key.
    pub async fn recovery(&self, auth: &Authenticator) -> Result<Option<Recovery>> {
        let Some(sealer) = &self.sealer else { return Ok(None) };
        Ok(Some(Recovery {
            info: sealer.info().clone(),
            sealing_secret: self.sealing_secret(self.in_force[0], sealer).await?,
            sealed_store_key: Blob(
                sealer.seal(auth.expose(), &auth.store().store_key_binding(auth.epoch())),
            ),
        }))
    }

    /// Writes this recovery key and `auth`'s store key into a header that has the same wrapping
    /// keys in force. It needs every one of them, or that one could no longer open the store.
    pub async fn describe(&self, header: &mut Header, auth: &Authenticator) -> Result<()> {
        let binding = header.store.store_key_binding(auth.epoch());
        let Header { wrapping, standbys, previous, .. } = header;
        for own in [wrapping].into_iter().chain(standbys).chain(previous) {
            own.store_key = self.ring.wrap_under(own.id, auth.expose(), &binding).await?;
        }
        if let Some(sealer) = &self.sealer {
            for standby in &mut header.standbys {
                standby.sealing_secret = Some(self.sealing_secret(standby.id, sealer).await?);
            }
        }
        header.recovery = self.recovery(auth).await?;
        Ok(())
    }

    /// Wraps under every key in force that is within reach, and fails only if none is. Each HSM
    /// handle unwraps and compares what it has wrapped before it returns.
    pub async fn protect(&self, store: Id, name: &str, version: &Version) -> Result<StoredVersion> {
        let (secret, binding) = (&version.secret(), &version.info.binding(store, name));
        let has_one = &CancellationToken::new();
        let attempts = self.in_force.iter().copied().map(|id| async move {
            let given_up = async {
                sleep(self.ring.patience_for(id)).await;
                has_one.cancelled().await;
            };
            tokio::select! {
                biased;
                wrapped = self.ring.wrap_under(id, secret, binding) => {
                    Some(wrapped.inspect(|_| has_one.cancel()).map(|wrapped| (id, wrapped)))
                }
                () = given_up => None,
            }
        });
        let mut results = Vec::from_iter(join_all(attempts).await.into_iter().flatten());
        // The record gets that of the HSM which is asked first, as that spares a cold key a read.
        let place = |id| self.ring.paths.iter().position(|path| path.known_key() == Some(id));
        results.sort_by_cached_key(|it| (it.is_err(), it.as_ref().ok().map(|(id, _)| place(*id))));
        let (wrapping, wrapped) = results.remove(0)?;
        let seal = self.sealer.as_ref().map(|sealer| Blob(sealer.seal(secret, binding)));
        let new_copies = results.into_iter().flatten().collect();
        let secret = Protection { wrapping, wrapped, seal, new_copies };
        Ok(StoredVersion { info: version.info.clone(), secret })
    }

    /// Whether a secret needs neither an earlier wrapping key nor an earlier recovery key.
    pub fn is_current(&self, secret: &Protection) -> bool {
        let is_sealed_by =
            |sealer: &Sealer| secret.seal.as_ref().is_some_and(|seal| sealer.is_current(&seal.0));
        self.in_force.contains(&secret.wrapping) && self.sealer.as_ref().is_none_or(is_sealed_by)
    }

    async fn sealing_secret(&self, under: Id, sealer: &Sealer) -> Result<Wrapped> {
        let binding = self.ring.auth.store().binding(Header::SEALING_SECRET);
        self.ring.wrap_under(under, sealer.expose(), &binding).await
    }
}

/// Runs HSM jobs a few at a time. The results keep their order, and an error ends it early.
pub async fn overlapped<T>(jobs: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    let mut results = Vec::with_capacity(jobs.len());
    let mut running = stream::iter(jobs).buffered(CALLS_AT_ONCE);
    while let Some(result) = running.next().await {
        results.push(result?);
    }
    Ok(results)
}
