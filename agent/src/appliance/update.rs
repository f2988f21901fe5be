//! A bundle of kind `update`, which names the files of a system image by their hashes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Candidate, Digest, Manifest, Quoted};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::files::MIB;

pub const KIND: &str = "update";
const LISTING: &str = "update.json";
/// The size of a system slot.
pub const FILE_LIMIT: u64 = 512 * MIB;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    /// The SHA-256 of each file, by name.
    pub files: BTreeMap<String, Digest>,
}

impl Update {
    /// Reads the `update` folder of a built image, and returns its version too.
    pub fn of_folder(folder: &Path) -> Result<(u64, Self)> {
        let hint = || format!("{} is not the `update` folder of an image", folder.display());
        let mut files = BTreeMap::new();
        for entry in folder.read_dir().with_context(hint)? {
            let name = entry?.file_name().display().to_string();
            if name.starts_with("kesbox_") {
                files.insert(name.clone(), hash_of(&folder.join(name))?);
            }
        }
        let version =
            |name: &String| name.strip_prefix("kesbox_")?.strip_suffix(".efi")?.parse().ok();
        let version = files.keys().find_map(version).with_context(hint)?;
        let update = Self { files };
        update.check(version).with_context(hint)?;
        Ok((version, update))
    }

    pub fn of_bundle(bundle: &Candidate) -> Result<Self> {
        let listing = bundle.files().find(|(path, _)| *path == LISTING);
        let (_, listing) = listing.context("the bundle is not an update")?;
        let update: Self = serde_json::from_slice(listing).context(LISTING)?;
        update.check(bundle.manifest().version)?;
        Ok(update)
    }

    pub fn to_bundle(&self, manifest: &Manifest) -> Result<Candidate> {
        let listing = serde_json::to_string_pretty(self)? + "\n";
        Ok(Candidate::of_files(manifest, [(LISTING.to_owned(), listing.into_bytes())].into())?)
    }

    /// Checks that `folder` holds the very files that the bundle names.
    pub fn require_files_in(&self, folder: &Path) -> Result<()> {
        self.files.iter().try_for_each(|(name, hash)| {
            ensure!(
                hash_of(&folder.join(name))? == *hash,
                "{name} is not the file that was signed"
            );
            Ok(())
        })
    }

    /// One kernel, one root and one hash tree, all of this version and with plain names.
    fn check(&self, version: u64) -> Result<()> {
        let part = |name: &str| {
            let is_uuid = |text: &str| text.bytes().all(|c| c.is_ascii_hexdigit() || c == b'-');
            match name.strip_prefix(&format!("kesbox_{version}."))?.split('.').collect::<Vec<_>>()[..]
            {
                ["efi"] => Some("efi"),
                ["root", uuid, "raw", "gz"] if is_uuid(uuid) => Some("root"),
                ["verity", uuid, "raw", "gz"] if is_uuid(uuid) => Some("verity"),
                _ => None,
            }
        };
        let parts = self.files.keys().map(|name| {
            part(name).with_context(|| format!("{} is no part of image {version}", Quoted(name)))
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        ensure!(parts == ["efi", "root", "verity"], "an image has one kernel, root and hash tree");
        Ok(())
    }
}

fn hash_of(path: &Path) -> Result<Digest> {
    let mut file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (mut hash, mut chunk) = (Sha256::new(), vec![0; MIB as usize]);
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(Digest::from_bytes(hash.finalize().into())),
            length => hash.update(&chunk[..length]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_names_exactly_the_three_files_of_its_version() {
        let check = |names: &[&str]| {
            let files = names.iter().map(|name| (name.to_string(), Digest::of(b""))).collect();
            Update { files }.check(7)
        };
        let [efi, root, verity] =
            ["kesbox_7.efi", "kesbox_7.root.ab.raw.gz", "kesbox_7.verity.cd.raw.gz"];
        check(&[efi, root, verity]).unwrap();
        assert!(check(&[efi, root]).is_err());
        assert!(check(&["kesbox_6.efi", root, verity]).is_err());
        assert!(check(&[efi, root, verity, "kesbox_7.root.ef.raw.gz"]).is_err());
        assert!(check(&[efi, "kesbox_7.root./etc/x.raw.gz", verity]).is_err());
    }
}
