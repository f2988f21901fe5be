//! Creating a store, joining a node to one, and opening it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};

use super::backup::absence_of;
use super::cache::{Cache, CacheSettings};
use super::edits::Edits;
use super::error::{KeyError, Result};
use super::follow::Follower;
use super::format::{Authenticator, Header, Tip, path};
use super::health::{self, Health};
use super::keyring::{Keyring, Protector};
use super::seen::{Mark, SeenLog};
use super::{Backup, Inner, Keystore};
use crate::hsm::Hsm;
use crate::recovery::Sealer;
use crate::store::{Store, StoreError, StoreSettings, Transaction};

impl Keystore {
    /// Refuses if [`Keystore::init`] would: there is a store, or this node has belonged to one.
    pub async fn check_unused(settings: &StoreSettings, state: &Path) -> Result<()> {
        let store = Store::open(settings).await?;
        if holds_anything(&store).await? {
            return Err(match absence_of(&store).await {
                half @ StoreError::Unfinished(_) => half.into(),
                _ => already_there(settings),
            });
        }
        if Self::has_joined(state).await? {
            return Err(KeyError::Setup(format!(
                "this node has used a key store before, and a new one would have none of its keys; \
                 put that store back at {settings}, or remove {} to give it up",
                SeenLog::path(state).display()
            )));
        }
        Ok(())
    }

    /// Whether the node with this state folder belongs to a store.
    pub async fn has_joined(state: &Path) -> Result<bool> {
        Ok(SeenLog::open(state).await?.find_mark().await?.is_some())
    }

    /// Refuses, as [`Keystore::open`] would, a node that belongs to no store.
    pub async fn check_joined(settings: &StoreSettings, state: &Path) -> Result<()> {
        mark_for(&Store::open(settings).await?, &SeenLog::open(state).await?).await.map(drop)
    }

    /// Creates the wrapping key, or adopts it, and then the store and this node's memory of it.
    pub async fn init(
        settings: &StoreSettings,
        hsm: &Hsm,
        sealer: Option<&Sealer>,
        state: &Path,
    ) -> Result<()> {
        Self::check_unused(settings, state).await?;
        hsm.create_or_adopt_keys().await?;
        let auth = Authenticator::for_new_store();
        let (protector, wrapping) = Protector::adopt(hsm, sealer.cloned(), &auth).await?;
        let header = Header {
            store: auth.store(),
            revision: 1,
            wrapping,
            standbys: Vec::new(),
            previous: None,
            recovery: protector.recovery(&auth).await?,
            custodians: None,
            documents: BTreeMap::new(),
            epoch: Some(auth.describe()),
            resumes: None,
            continuous_copy: None,
        };
        let header = auth.encode(path::HEADER, &header);
        let tip = Tip::first(&auth, 0, &header, 0);

        let seen = SeenLog::create(state).await?;
        let transaction = Transaction {
            expect: vec![(path::HEADER.into(), None), (path::RESTORING.into(), None)],
            write: vec![(path::HEADER.into(), Some(header)), (tip.path(), Some(tip.stored))],
        };
        if !Store::create(settings).await?.commit(transaction).await? {
            return Err(already_there(settings));
        }
        let is_first = seen.reset(None, auth.store(), tip.position, &Edits::new()?).await?;
        is_first.then_some(()).ok_or(KeyError::Conflict)
    }

    /// Makes this node a member of an existing store, which it takes as it is now.
    pub async fn join(settings: &StoreSettings, hsms: Vec<Hsm>, state: &Path) -> Result<()> {
        // Joining again would be a way to forget a loss without having been shown it.
        if Self::has_joined(state).await? {
            return Err(KeyError::Setup(format!(
                "this node has joined a key store already ({} records it); if that store went \
                 back, run `kesbox store accept`",
                SeenLog::path(state).display()
            )));
        }
        let copy = Backup::of_store(settings).await?;
        let auth = Keyring::new(hsms).unlock(&copy.unchecked_header()?).await?;
        let contents = copy.contents(&auth)?;
        // What the journal shows to be lost must not pass for absent, or for current.
        contents.lost.iter().try_for_each(|(subject, edit)| contents.edits.put(subject, edit))?;
        let seen = SeenLog::create(state).await?;
        let is_first = seen.reset(None, auth.store(), contents.position, &contents.edits).await?;
        is_first.then_some(()).ok_or(KeyError::Conflict)
    }

    /// Opens the store with whichever of `hsms` hold its wrapping keys, and starts the health checks on
    /// the current runtime. An HSM or an etcd that is down only makes it not ready.
    pub async fn open(
        settings: &StoreSettings,
        hsms: Vec<Hsm>,
        cache: CacheSettings,
        state: &Path,
    ) -> Result<Self> {
        let (store, seen) = (Store::open(settings).await?, SeenLog::open(state).await?);
        let mark = mark_for(&store, &seen).await?;
        let inner = Arc::new_cyclic(|own| Inner {
            own: own.clone(),
            store,
            seen,
            keyring: Keyring::new(hsms),
            missing_copies: 0.into(),
            cache: Cache::new().into(),
            unreadable: Default::default(),
            usage: Default::default(),
            copier: Default::default(),
            runtime: Handle::current(),
            view: None.into(),
            follower: Follower::new(mark).into(),
            remembered: None.into(),
            has_remembered: false.into(),
            writer: Mutex::default(),
            key_writers: Mutex::default(),
            groups: Default::default(),
            confirmations: watch::Sender::default(),
            health: Health::new(cache).into(),
        });
        let checks = health::start(&inner).await?;
        if inner.view().is_ok_and(|view| view.tip.is_ok()) {
            // A node must start on a full disk. Without this, a move only counts as a rebuild.
            inner.seen.keep_store_place(settings).await.ok();
        }
        Ok(Self { inner, approver: None, _checks: checks.into() })
    }

    /// Takes up a reloaded configuration's HSMs. Warm keys stay.
    pub fn set_hsms(&self, hsms: Vec<Hsm>) {
        self.inner.keyring.replace(hsms);
    }

    /// Takes up a reloaded configuration's certificates for etcd.
    pub async fn renew_tls(&self, settings: &StoreSettings) -> Result<()> {
        Ok(self.inner.store.renew_tls(settings).await?)
    }
}

pub(super) async fn holds_anything(store: &Store) -> Result<bool> {
    match store.page("", "", 1).await {
        Err(StoreError::Missing(_)) => Ok(false),
        entries => Ok(!entries?.is_empty()),
    }
}

async fn mark_for(store: &Store, seen: &SeenLog) -> Result<Mark> {
    match seen.mark().await {
        // Someone who has not run `init` at all is better told about the store.
        Err(_) if matches!(holds_anything(store).await, Ok(false)) => {
            Err(StoreError::Missing(store.place().into()).into())
        }
        Err(_) if let half @ StoreError::Unfinished(_) = absence_of(store).await => {
            Err(half.into())
        }
        mark => mark,
    }
}

fn already_there(settings: &StoreSettings) -> KeyError {
    KeyError::Setup(format!(
        "there is a key store at {settings} already; to add this node to it, run \
         `kesbox init --join`"
    ))
}
