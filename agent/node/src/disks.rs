//! The room left on the disks that a node writes to.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use kesbox_base::files::{self, MIB};
use kesbox_keystore::StoreSettings;
use nix::sys::statvfs::statvfs;

use crate::config::Config;
use crate::status::DiskStatus;

pub struct Disks {
    state: PathBuf,
    /// The folder of an SQLite store.
    store: Option<PathBuf>,
}

impl Disks {
    pub fn of(config: &Config) -> Self {
        let store = match &config.store {
            StoreSettings::Sqlite { path } => Some(files::folder_of(path).to_owned()),
            StoreSettings::Etcd(_) => None,
        };
        Self { state: config.state.clone(), store }
    }

    /// A folder that cannot be measured is left out: the checks of what it holds name that fault.
    pub fn measure(&self) -> Vec<DiskStatus> {
        let store = self.store.as_deref().and_then(|folder| measure("store", folder));
        self.state().into_iter().chain(store).collect()
    }

    pub(crate) fn state(&self) -> Option<DiskStatus> {
        measure("state", &self.state)
    }
}

impl DiskStatus {
    /// Says so if less than a tenth is free, and less than 1 GiB.
    pub fn warning(&self) -> Option<String> {
        let (free, size) = (ByteSize(self.free_bytes), ByteSize(self.size_bytes));
        (self.free_bytes < (self.size_bytes / 10).min(1024 * MIB)).then(|| {
            format!("the disk of the {} is nearly full: {free} of {size} is free", self.holds)
        })
    }
}

fn measure(holds: &str, folder: &Path) -> Option<DiskStatus> {
    let disk = statvfs(folder).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    let (free_bytes, size_bytes) = (bytes(disk.blocks_available()), bytes(disk.blocks()));
    Some(DiskStatus { holds: holds.into(), free_bytes, size_bytes })
}
