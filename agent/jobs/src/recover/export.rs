//! Writing keys out, in the clear, as a KES `fs` store.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kesbox_base::files;
use kesbox_keystore::kes_file::{self, KesKey};
use kesbox_keystore::{Progress, Unsealed, Version};
use kesbox_policy::{Quoted, is_valid_name};

use super::inventory::Inventory;

pub struct Exported {
    pub inventory: Inventory,
    /// Files in [`Exported::STORE`].
    pub written: usize,
    /// Names with several live versions, of which KES gets only the current one.
    pub rotated: Vec<String>,
}

impl Exported {
    /// The folder for KES's `keystore.fs.path`.
    pub const STORE: &str = "keys";
    /// The folder for the live versions that KES cannot hold, as `NAME.vNUMBER`.
    pub const OLDER: &str = "older-versions";
}

/// Creates `folder` with every live key in it. It appears whole or not at all.
pub fn export_to_kes(
    copy: &Unsealed,
    folder: &Path,
    progress: impl Fn(Progress),
) -> Result<Exported> {
    ensure!(!folder.exists(), "{} exists already; name a new folder", folder.display());
    // KES takes a missing file for a key that was never made, so half a store is worse than none.
    let write_all = || -> Result<Exported> {
        let parent = files::folder_of(folder);
        let mut unfinished = tempfile::Builder::new().prefix("unfinished-").tempdir_in(parent)?;
        let exported = fill(copy, unfinished.path(), progress)?;
        nix::unistd::syncfs(File::open(unfinished.path())?)?;
        std::fs::rename(unfinished.path(), folder)?;
        unfinished.disable_cleanup(true);
        File::open(parent)?.sync_all()?;
        Ok(exported)
    };
    write_all().with_context(|| format!("cannot write {}", folder.display()))
}

fn fill(copy: &Unsealed, folder: &Path, progress: impl Fn(Progress)) -> Result<Exported> {
    let [store, older] = [Exported::STORE, Exported::OLDER].map(|name| folder.join(name));
    for folder in [&store, &older] {
        DirBuilder::new().mode(0o700).create(folder)?;
    }
    let (mut written, mut rotated) = (0, Vec::new());
    let inventory = Inventory::visiting(copy, progress, |name, versions| {
        ensure!(is_valid_name(name), "{} cannot be the name of a file", Quoted(name));
        let live = Vec::from_iter(versions.iter().filter(|version| version.info.deleted.is_none()));
        for version in &live {
            let path = match version.info.current {
                true => store.join(name),
                false => older.join(format!("{name}.v{}", version.info.number)),
            };
            write_new(&path, &as_kes_key(version, &live))?;
        }
        written += live.iter().filter(|version| version.info.current).count();
        rotated.extend(live.iter().any(|version| !version.info.current).then(|| name.to_owned()));
        Ok(())
    })?;
    Ok(Exported { inventory, written, rotated })
}

/// The HMAC key, date and owner are the ones that the API shows: those of the oldest version.
fn as_kes_key(version: &Version, live: &[&Version]) -> KesKey {
    KesKey {
        master: version.master.clone(),
        hmac: live.iter().filter(|it| !it.info.old_hmac).find_map(|version| version.hmac.clone()),
        created_at: live[0].info.created_at,
        created_by: live[0].info.created_by.clone(),
    }
}

/// Never replaces: on a file system that ignores case, `Key` must not overwrite `key`.
fn write_new(path: &Path, key: &KesKey) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(kes_file::write(key).as_bytes())
}
