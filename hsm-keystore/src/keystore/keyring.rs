//! The configured HSMs, each matched to the wrapping key that it holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use zeroize::Zeroizing;

use super::error::{KeyError, Result};
use super::format::{
    Authenticator, Blob, Header, Id, Protection, Recovery, StoredVersion, Wrapping,
};
use super::key::Version;
use crate::hsm::{Hsm, HsmError};
use crate::recovery::Sealer;

/// HSM calls in flight for one job, which leaves sessions free for other keys.
const CALLS_AT_ONCE: usize = 4;

pub struct Keyring {
    handles: Mutex<Arc<Handles>>,
    sealer: Mutex<Option<Sealer>>,
    unwraps: AtomicU64,
}

struct Handles {
    all: Vec<Hsm>,
    matched: Mutex<HashMap<Id, Hsm>>,
}

/// Wraps and seals secrets the way that one header prescribes.
pub struct Protector {
    hsm: Hsm,
    wrapping: Id,
    sealer: Option<Sealer>,
}

impl Keyring {
    pub fn new(hsms: Vec<Hsm>) -> Self {
        Self { handles: Handles::new(hsms).into(), sealer: None.into(), unwraps: 0.into() }
    }

    pub fn replace(&self, hsms: Vec<Hsm>) {
        *self.handles.lock() = Handles::new(hsms);
    }

    /// Whether an HSM in use is down, going by its latest call. It asks none of them.
    pub fn has_met_a_fault(&self) -> bool {
        let handles = self.handles.lock().clone();
        let matched = handles.matched.lock();
        matched.is_empty() || matched.values().any(|hsm| hsm.health().is_err())
    }

    /// How many key versions have been unwrapped.
    pub fn unwraps(&self) -> u64 {
        self.unwraps.load(Relaxed)
    }

    /// Unwraps the store key with whichever wrapping key of an unchecked header is at hand.
    pub async fn unlock(&self, header: &Header) -> Result<Authenticator> {
        let open = async |wrapping: &Wrapping| {
            let hsm = self.holder_of(wrapping).await?;
            let binding = header.store.store_key_binding(header.epoch());
            let key = hsm.unwrap(&wrapping.store_key, &binding).await;
            Authenticator::of(header, &key.map_err(refused("the store's header".into()))?)
        };
        match (open(&header.wrapping).await, &header.previous) {
            (Err(error), Some(previous)) => open(previous).await.map_err(|_| error),
            (result, _) => result,
        }
    }

    pub async fn holder_of(&self, wrapping: &Wrapping) -> Result<Hsm> {
        let handles = self.handles.lock().clone();
        if let Some(hsm) = handles.matched.lock().get(&wrapping.id) {
            return Ok(hsm.clone());
        }
        let mut failure = None;
        for hsm in &handles.all {
            match hsm.opens(&wrapping.canary).await {
                Ok(true) => {
                    hsm.set_canary(wrapping.canary.clone());
                    handles.matched.lock().insert(wrapping.id, hsm.clone());
                    return Ok(hsm.clone());
                }
                Ok(false) => {}
                Err(error) => failure = failure.or(Some(error.into())),
            }
        }
        Err(failure.unwrap_or_else(|| {
            KeyError::Setup(
                "the configured HSM does not hold this store's wrapping key; check that `hsm` names \
                 the token and key that belong to this store, and that `hsm.next` names the new \
                 key if a rewrap has begun"
                    .into(),
            )
        }))
    }

    pub async fn protector(&self, header: &Header) -> Result<Protector> {
        let hsm = self.holder_of(&header.wrapping).await?;
        let sealer = match &header.recovery {
            Some(recovery) => Some(self.sealer(&hsm, header.store, recovery).await?),
            None => None,
        };
        Ok(Protector { hsm, wrapping: header.wrapping.id, sealer })
    }

    pub async fn reveal(
        &self,
        header: &Header,
        name: &str,
        version: &StoredVersion,
    ) -> Result<Version> {
        let StoredVersion { info, secret } = version;
        let which = format!("version {} of key {name:?}", info.number);
        let Some(wrapping) = header.wrappings().find(|known| known.id == secret.wrapping) else {
            return Err(KeyError::Damaged(format!("{which} needs a retired wrapping key")));
        };
        let hsm = self.holder_of(wrapping).await?;
        let bytes = hsm.unwrap(&secret.wrapped, &info.binding(header.store, name)).await;
        let version = Version::from_secret(info, &bytes.map_err(refused(which))?);
        self.unwraps.fetch_add(1, Relaxed);
        version
    }

    async fn sealer(&self, hsm: &Hsm, store: Id, recovery: &Recovery) -> Result<Sealer> {
        if let Some(known) = self.sealer.lock().as_ref().filter(|s| *s.info() == recovery.info) {
            return Ok(known.clone());
        }
        let binding = store.binding(Header::SEALING_SECRET);
        let secret: Zeroizing<_> = (hsm.unwrap(&recovery.sealing_secret, &binding).await)
            .map_err(refused("the store's recovery key".into()))?;
        let sealer = Sealer::new(recovery.info.clone(), &secret)
            .map_err(|error| KeyError::Damaged(error.to_string()))?;
        Ok(self.sealer.lock().insert(sealer).clone())
    }
}

impl Handles {
    fn new(all: Vec<Hsm>) -> Arc<Self> {
        Arc::new(Self { all, matched: Mutex::default() })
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
        let wrapping = Wrapping { id: Id::random(), canary, store_key };
        Ok((Self { hsm: hsm.clone(), wrapping: wrapping.id, sealer }, wrapping))
    }

    /// The same recovery key with another wrapping key.
    pub fn with_wrapping(self, hsm: &Hsm, wrapping: Id) -> Self {
        Self { hsm: hsm.clone(), wrapping, ..self }
    }

    /// The same wrapping key with another recovery key.
    pub fn with_sealer(self, sealer: &Sealer) -> Self {
        Self { sealer: Some(sealer.clone()), ..self }
    }

    /// The header's description of the recovery key.
    pub async fn recovery(&self, auth: &Authenticator) -> Result<Option<Recovery>> {
        let Some(sealer) = &self.sealer else { return Ok(None) };
        let binding = |purpose| auth.store().binding(purpose);
        Ok(Some(Recovery {
            info: sealer.info().clone(),
            sealing_secret: self
                .hsm
                .wrap(sealer.expose(), &binding(Header::SEALING_SECRET))
                .await?,
            sealed_store_key: Blob(
                sealer.seal(auth.expose(), &auth.store().store_key_binding(auth.epoch())),
            ),
        }))
    }

    /// The HSM handle unwraps and compares what it has wrapped before it returns.
    pub async fn protect(&self, store: Id, name: &str, version: &Version) -> Result<StoredVersion> {
        let (secret, binding) = (version.secret(), version.info.binding(store, name));
        let protection = Protection {
            wrapping: self.wrapping,
            wrapped: self.hsm.wrap(&secret, &binding).await?,
            seal: self.sealer.as_ref().map(|sealer| Blob(sealer.seal(&secret, &binding))),
        };
        Ok(StoredVersion { info: version.info.clone(), secret: protection })
    }

    /// Whether a secret needs neither an earlier wrapping key nor an earlier recovery key.
    pub fn is_current(&self, secret: &Protection) -> bool {
        let is_sealed_by =
            |sealer: &Sealer| secret.seal.as_ref().is_some_and(|seal| sealer.is_current(&seal.0));
        secret.wrapping == self.wrapping && self.sealer.as_ref().is_none_or(is_sealed_by)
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

/// An HSM that works and still refuses a secret has been given a damaged one.
fn refused(what: String) -> impl FnOnce(HsmError) -> KeyError {
    move |error| match error {
        HsmError::RecordRefused => KeyError::Damaged(format!("the HSM does not open {what}")),
        other => other.into(),
    }
}
