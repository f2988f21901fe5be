//! A copy of the store as an operator names it: a backup file, or a continuous copy's place.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use kesbox_keystore::recovery::{RecoveryInfo, RecoveryKey};
use kesbox_keystore::{Backup, ContinuousCopy, Destination};
use kesbox_node::artifacts::{ArtifactSettings, Location, copy_place};
use kesbox_node::config::Config;
use tokio::runtime::{Builder, Runtime};

use crate::Session;

pub enum Source {
    Whole(Backup),
    /// It is encrypted, so it takes the shares or the HSM to read more than its recovery key.
    Continuous(Box<ContinuousCopy>, Runtime),
}

impl Source {
    /// A bucket is reached as `config` reaches its own copy's, or else by the `AWS_*` variables.
    pub fn at(place: &Path, config: Option<&Config>) -> Result<Self> {
        let location = match place.to_str().filter(|text| text.starts_with("s3://")) {
            Some(bucket) => bucket.parse()?,
            None if place.is_dir() => Location::Folder(place.into()),
            None => {
                let backup = File::open(place).and_then(Backup::read);
                return Self::of(backup.context(format!("cannot read {}", place.display()))?);
            }
        };
        let settings = match config.and_then(|config| config.backup.clone()) {
            Some(own) => ArtifactSettings { location, ..own },
            None => ArtifactSettings::at(location),
        };
        Self::in_place(copy_place(&settings))
    }

    pub fn of(backup: Backup) -> Result<Self> {
        backup.as_packed()?.map_or(Ok(Self::Whole(backup)), Self::in_place)
    }

    /// One file's worth, which any command takes in this one's place.
    pub fn pack(self) -> Result<Backup> {
        match self {
            Self::Whole(_) => bail!("only a continuous copy needs packing"),
            Self::Continuous(copy, runtime) => Ok(runtime.block_on(copy.pack())?),
        }
    }

    fn in_place(place: Arc<dyn Destination>) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let copy = runtime.block_on(ContinuousCopy::find(place))?;
        Ok(Self::Continuous(copy.into(), runtime))
    }

    pub fn taken_at(&self) -> Timestamp {
        match self {
            Self::Whole(backup) => backup.taken_at(),
            Self::Continuous(copy, _) => copy.written_at(),
        }
    }

    /// What it says of its recovery key. Only putting that key together proves it.
    pub fn recovery(&self) -> Result<Option<RecoveryInfo>> {
        match self {
            Self::Whole(backup) => Ok(backup.recovery()?),
            Self::Continuous(copy, _) => Ok(copy.recovery()),
        }
    }

    pub fn require_recovery(&self) -> Result<RecoveryInfo> {
        self.recovery()?.context(
            "this store was made with --no-recovery, so only its HSM can open it; while that \
             works, `kesbox recover custodians` gives it a recovery key",
        )
    }

    pub fn open_with_hsm(self, session: &Session) -> Result<Backup> {
        match self {
            Self::Whole(backup) => Ok(backup),
            Self::Continuous(copy, runtime) => {
                session.create_state_folder()?;
                Ok(runtime.block_on(copy.open_with_hsms(session.hsms()?))?)
            }
        }
    }

    pub(crate) fn open_with_key(self, key: &RecoveryKey) -> Result<Backup> {
        match self {
            Self::Whole(backup) => Ok(backup),
            Self::Continuous(copy, runtime) => Ok(runtime.block_on(copy.open_with_key(key))?),
        }
    }
}
