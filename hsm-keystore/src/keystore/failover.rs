//! Learning which wrapping key each configured HSM holds, and asking several until one answers.
//!
//! The configuration only says where to look. An HSM is shown a secret only after it has unwrapped
//! the store key, which it can do only if a command has put its key into the header. A canary would
//! not do as proof, since its answer is public.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::error::{KeyError, Result};
use super::format::{Authenticator, Id, Wrapping};
use crate::Moment;
use crate::crypto::HmacKey;
use crate::hsm::{Hsm, HsmError, Wrapped};

/// After this silence, a new version goes without its copy under that HSM. A request has 15 s.
const HUNG: Duration = Duration::from_secs(5);

/// One configured way to a wrapping key. Several may lead to the same key.
pub struct HsmPath {
    pub hsm: Hsm,
    proof: Mutex<Option<Arc<Proof>>>,
    pub checks: Mutex<Checks>,
}

/// The store key that an HSM has unwrapped, and from what.
pub struct Proof {
    pub wrapping: Id,
    pub store_key: HmacKey,
    wrapped: Wrapped,
    binding: Vec<u8>,
}

#[derive(Default)]
pub struct Checks {
    pub is_running: bool,
    pub latest: Option<Checked>,
}

#[derive(Clone)]
pub struct Checked {
    pub began: Moment,
    /// The store's wrapping keys at the time.
    pub among: Vec<Id>,
    /// Which of them it holds.
    pub result: Result<Option<Id>>,
}

/// The configured HSMs, and the wrapping keys of one authentic header.
pub struct Ring {
    pub paths: Vec<Arc<HsmPath>>,
    pub wrappings: Vec<Wrapping>,
    pub auth: Arc<Authenticator>,
}

impl HsmPath {
    pub fn new(hsm: Hsm) -> Arc<Self> {
        Arc::new(Self { hsm, proof: None.into(), checks: Mutex::default() })
    }

    /// `None` if it works and holds none of `wrappings`. It asks the HSM once for each store key.
    pub async fn prove(
        &self,
        wrappings: &[Wrapping],
        binding: &[u8],
    ) -> Result<Option<Arc<Proof>>> {
        let earlier = self.proof.lock().clone();
        let mut own =
            wrappings.iter().find(|it| earlier.as_ref().is_some_and(|e| e.wrapping == it.id));
        if let Some((proof, own)) = earlier.zip(own)
            && (&proof.wrapped, &proof.binding[..]) == (&own.store_key, binding)
        {
            return Ok(Some(proof));
        }
        for wrapping in wrappings {
            if own.is_none() && self.hsm.opens(&wrapping.canary).await? {
                self.hsm.set_canary(wrapping.canary.clone());
                own = Some(wrapping);
            }
        }
        let Some(Wrapping { id, store_key: wrapped, .. }) = own else { return Ok(None) };
        let refusal = || refused("the store's header");
        let key = self.hsm.unwrap(wrapped, binding).await.map_err(refusal())?;
        let key = key[..].try_into().map_err(|_| refusal()(HsmError::RecordRefused))?;
        let (store_key, wrapped) = (HmacKey::from_bytes(key), wrapped.clone());
        let proof = Proof { wrapping: *id, store_key, wrapped, binding: binding.into() };
        Ok(Some(self.proof.lock().insert(proof.into()).clone()))
    }

    /// The wrapping key that it has last proved to hold.
    pub fn known_key(&self) -> Option<Id> {
        self.proof.lock().as_ref().map(|proof| proof.wrapping)
    }

    pub fn forget_key(&self) {
        *self.proof.lock() = None;
        self.hsm.forget_canary();
    }
}

impl Ring {
    pub async fn key_in(&self, path: &HsmPath) -> Result<Option<Id>> {
        let binding = self.auth.store().store_key_binding(self.auth.epoch());
        match path.prove(&self.wrappings, &binding).await? {
            Some(proof) if !self.auth.is_under(&proof.store_key) => {
                Err(HsmError::WrongKey(path.hsm.key().to_string()).into())
            }
            proof => Ok(proof.map(|proof| proof.wrapping)),
        }
    }

    /// Wraps through the first HSM that holds this key and answers.
    pub async fn wrap_under(&self, id: Id, secret: &[u8], binding: &[u8]) -> Result<Wrapped> {
        first_answer(self.paths_to(id), |path| async move {
            match self.key_in(&path).await? == Some(id) {
                true => Ok(Some(path.hsm.wrap(secret, binding).await?)),
                false => Ok(None),
            }
        })
        .await
    }

    /// Whether an HSM that may hold this key is connected and not hung.
    pub fn reaches(&self, id: Id) -> bool {
        self.paths_to(id).iter().any(|path| path.hsm.health().is_ok() && path.hsm.silence() < HUNG)
    }

    /// How much longer the HSMs that may hold this key are worth waiting for.
    pub fn patience_for(&self, id: Id) -> Duration {
        let silence = self.paths_to(id).iter().map(|path| path.hsm.silence()).min();
        HUNG.saturating_sub(silence.unwrap_or_default())
    }

    /// All but those that are known to hold another of the keys.
    fn paths_to(&self, id: Id) -> Vec<Arc<HsmPath>> {
        let is_another = |own| own != id && self.wrappings.iter().any(|it| it.id == own);
        self.paths
            .iter()
            .filter(|path| !path.known_key().is_some_and(is_another))
            .cloned()
            .collect()
    }
}

/// Asks the HSMs in their order, those in trouble last. The next is asked as soon as one fails,
/// has nothing to give (`None`) or is slow.
pub async fn first_answer<T, Attempt: Future<Output = Result<Option<T>>>>(
    mut paths: Vec<Arc<HsmPath>>,
    attempt: impl Fn(Arc<HsmPath>) -> Attempt,
) -> Result<T> {
    paths.sort_by_cached_key(|path| !path.hsm.is_prompt());
    let (mut waiting, mut running, mut faults) =
        (paths.into_iter(), FuturesUnordered::new(), vec![]);
    loop {
        if let Some(path) = waiting.next() {
            let answer = attempt(path.clone());
            running.push(async move { (answer.await, path) });
        }
        let ended = match waiting.len() {
            0 => Ok(running.next().await),
            _ => timeout(Hsm::PROMPT, running.next()).await,
        };
        match ended {
            Ok(Some((Ok(Some(answer)), _))) => return Ok(answer),
            Ok(Some((Err(fault), path))) => faults.push((path, fault)),
            Ok(Some((Ok(None), _))) | Err(_) => {}
            Ok(None) => return Err(most_telling(faults)),
        }
    }
}

/// Why none of several HSMs served. One that belongs to the store says most, and an outage comes
/// before any other fault, since waiting may end it.
pub fn most_telling(faults: Vec<(Arc<HsmPath>, KeyError)>) -> KeyError {
    let rank =
        |(path, fault): &(Arc<HsmPath>, KeyError)| (path.known_key().is_none(), !fault.is_outage());
    faults.into_iter().min_by_key(rank).map(|(_, fault)| fault).unwrap_or_else(|| {
        KeyError::Setup(
            "the configured HSM does not hold this store's wrapping key; check that `hsm` and \
             `hsm.standby` name the tokens and keys that belong to this store, and that `hsm.next` \
             names the new key if a rewrap has begun"
                .into(),
        )
    })
}

/// An HSM that works and still refuses a secret has been given a damaged one.
pub fn refused(what: &str) -> impl FnOnce(HsmError) -> KeyError {
    move |error| match error {
        HsmError::RecordRefused => KeyError::Damaged(format!("the HSM does not open {what}")),
        other => other.into(),
    }
}
