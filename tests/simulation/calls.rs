//! A door with no socket, and the record of what went through it.

use std::cell::{Cell, OnceCell};
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use kesbox_keystore::Moment;
use kesbox_policy::{Identity, Operation};

use super::signers::Release;
use super::world::World;
use crate::gate::{Allowed, Caller, Cipher, Exchange, KeyError, Result, VersionInfo};
use crate::status::Block;

#[derive(Clone, Debug)]
pub enum Ask {
    Generate(String),
    Decrypt(String, DataKey),
    Create(String),
    Import(String),
    Rewrap(String, DataKey),
    Rotate(String),
    RotateHmac(String),
    Retire(String, u32),
    Delete(String),
    Restore(String),
    Versions(String),
    Purge(String, Vec<String>),
    Push(Box<Release>),
    Block(Identity),
    Ready,
}

#[derive(Clone, Debug)]
pub enum Answer {
    Done,
    DataKey(DataKey),
    Plaintext(Vec<u8>),
    /// The number of the version that encrypts after a change.
    Current(u32),
    Versions(Vec<VersionInfo>),
    Block(Block),
}

#[derive(Clone, Default)]
pub struct DataKey {
    pub plaintext: Vec<u8>,
    ciphertext: Vec<u8>,
    pub version: u32,
}

#[derive(Debug)]
pub struct Event {
    pub node: usize,
    pub who: Identity,
    pub ask: Ask,
    /// When the whole request had reached the machine, whether or not the node was awake.
    pub start: Moment,
    pub end: Cell<Option<Moment>>,
    /// Empty for good if the node was killed first.
    pub outcome: OnceCell<Result<Answer>>,
}

impl World {
    /// Starts a call whose body follows its head after `delay`.
    pub fn send(&mut self, node: usize, who: Identity, ask: Ask, delay: Duration) -> Rc<Event> {
        let (start, end, outcome) = (Moment::now() + delay, None.into(), OnceCell::new());
        let event = Rc::new(Event { node, who, ask, start, end, outcome });
        self.events.push(event.clone());
        let process = self.machines[node].process.as_ref().expect("it is running");
        let (gate, own) = (process.gate.clone(), event.clone());
        process.runtime.spawn_local(async move {
            let answer = async |exchange: &Exchange| {
                own.outcome.set(own.perform(exchange).await).unwrap();
                own.end.set(Some(Moment::now()));
                http::Response::new(())
            };
            let caller = Caller::new(Some(who), [127, 0, 0, 1].into());
            gate.serve(&caller, "PUT", &own.ask.path(), answer).await;
        });
        event
    }

    /// Makes a call and waits for its end.
    #[track_caller]
    pub fn call(&mut self, node: usize, who: Identity, ask: Ask) -> Rc<Event> {
        let event = self.send(node, who, ask, Duration::ZERO);
        self.pass_until(|_| event.is_over());
        event
    }

    /// Makes a call that must succeed.
    #[track_caller]
    pub fn done(&mut self, node: usize, who: Identity, ask: Ask) -> Answer {
        let event = self.call(node, who, ask);
        event.answer().unwrap_or_else(|| panic!("{event:?}")).clone()
    }
}

impl Event {
    pub fn is_over(&self) -> bool {
        self.end.get().is_some()
    }

    pub fn answer(&self) -> Option<&Answer> {
        self.outcome.get()?.as_ref().ok()
    }

    pub fn failure(&self) -> Option<&crate::gate::Failure> {
        self.outcome.get()?.as_ref().err()
    }

    pub fn cut_short(&self) {
        self.end.set(self.end.get().or(Some(Moment::now())));
    }

    async fn perform(&self, exchange: &Exchange<'_>) -> Result<Answer> {
        let allowed = exchange.allow().await?;
        while Moment::now() < self.start {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        match (allowed, &self.ask) {
            (Allowed::KeyGenerate(pass), _) => {
                let mut key = DataKey::default();
                let take = |plaintext: &[u8], ciphertext: &[u8], _| {
                    (key.plaintext, key.ciphertext) = (plaintext.into(), ciphertext.into());
                };
                pass.generate(32, b"", take).await?;
                return Ok(Answer::DataKey(DataKey {
                    version: exchange.key_version().unwrap(),
                    ..key
                }));
            }
            (Allowed::KeyRewrap(pass), Ask::Rewrap(_, key)) => {
                let ciphertext = {
                    let item = [(&key.ciphertext[..], &b""[..])].into_iter();
                    let moved = pass.rewrap_each(item).await?.remove(0);
                    moved.ok_or(KeyError::NotAuthentic)?.ciphertext
                };
                let version = exchange.key_version().unwrap();
                return Ok(Answer::DataKey(DataKey { ciphertext, version, ..key.clone() }));
            }
            (Allowed::KeyDecrypt(pass), Ask::Decrypt(_, key)) => {
                return pass.decrypt(&key.ciphertext, b"").await.map(Answer::Plaintext);
            }
            (Allowed::KeyVersions(pass), _) => {
                let versions = pass.versions().await?.into_iter();
                return Ok(Answer::Versions(versions.map(|version| version.info).collect()));
            }
            (Allowed::IdentityBlock(pass), _) => {
                return pass.block(true).await.map(|blocked| Answer::Block(blocked.block));
            }
            (Allowed::KeyCreate(pass), _) => pass.create().await?,
            (Allowed::KeyImport(pass), _) => pass.import(Cipher::ChaCha20, &rand::random()).await?,
            (Allowed::KeyRotate(pass), _) => {
                return Ok(Answer::Current(pass.rotate().await?.key.current.number));
            }
            (Allowed::KeyRotateHmac(pass), _) => {
                return Ok(Answer::Current(pass.rotate().await?.key.current.number));
            }
            (Allowed::KeyRetire(pass), Ask::Retire(_, number)) => {
                drop(pass.retire(&[number.to_string()]).await?)
            }
            (Allowed::KeyDelete(pass), _) => pass.delete().await?,
            (Allowed::KeyRestore(pass), _) => {
                return Ok(Answer::Current(pass.restore(&[]).await?.key.current.number));
            }
            (Allowed::KeyPurge(pass), Ask::Purge(_, ids)) => drop(pass.purge(ids).await?),
            (Allowed::Ready(pass), _) => pass.readiness().await?,
            (Allowed::BundlePush(pass), Ask::Push(release)) => {
                pass.push(release.bundle().to_archive()).await?;
            }
            (Allowed::Rescue(pass), Ask::Push(release)) => {
                let bundle = release.bundle();
                pass.endorse(bundle.endorsement())?.push(bundle.to_archive()).await?;
            }
            _ => unreachable!("the path names the operation"),
        }
        Ok(Answer::Done)
    }
}

impl Ask {
    pub fn push(release: Release) -> Self {
        Self::Push(release.into())
    }

    pub fn key(&self) -> Option<&str> {
        let path = self.route();
        path.0.path().starts_with("/v1/key/").then_some(path.1)
    }

    fn path(&self) -> String {
        let (operation, name) = self.route();
        match self {
            Self::Block(identity) => format!("{}{identity}", operation.path()),
            _ => format!("{}{name}", operation.path()),
        }
    }

    fn route(&self) -> (Operation, &str) {
        match self {
            Self::Generate(name) => (Operation::KeyGenerate, name),
            Self::Decrypt(name, _) => (Operation::KeyDecrypt, name),
            Self::Create(name) => (Operation::KeyCreate, name),
            Self::Import(name) => (Operation::KeyImport, name),
            Self::Rotate(name) => (Operation::KeyRotate, name),
            Self::Rewrap(name, _) => (Operation::KeyRewrap, name),
            Self::RotateHmac(name) => (Operation::KeyRotateHmac, name),
            Self::Retire(name, _) => (Operation::KeyRetire, name),
            Self::Delete(name) => (Operation::KeyDelete, name),
            Self::Restore(name) => (Operation::KeyRestore, name),
            Self::Versions(name) => (Operation::KeyVersions, name),
            Self::Purge(name, _) => (Operation::KeyPurge, name),
            Self::Push(_) => (Operation::BundlePush, ""),
            Self::Block(_) => (Operation::IdentityBlock, ""),
            Self::Ready => (Operation::Ready, ""),
        }
    }
}

impl fmt::Debug for DataKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "data key {}", hex::encode(&self.plaintext[..4]))
    }
}
