//! Settings as their author keeps them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Candidate, MAX_ARCHIVE_SIZE, Manifest, Trust};

use super::paths::{is_secret, own_path};
use super::rules::check;
use super::{CONFIG, SealingRecipient, Sheet, secrets};
use crate::files;

const MAX_FILES: usize = 1000;
const MAX_DEPTH: usize = 8;

pub struct Folder {
    pub sheet: Sheet,
    trust: Trust,
    files: BTreeMap<String, Vec<u8>>,
}

impl Folder {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = || {
            let mut files = BTreeMap::new();
            collect(folder, "", &mut files)?;
            files.iter().try_for_each(|(path, content)| check(path, content))?;
            ensure!(files.keys().any(|path| own_path(path) == CONFIG), "there is no {CONFIG}");
            let (sheet, trust) = super::parse(|path| files.get(path).map(Vec::as_slice))?;
            Ok(Self { sheet, trust, files })
        };
        read().with_context(|| folder.display().to_string())
    }

    pub fn to_bundle(
        &self,
        manifest: &Manifest,
        seal_to: &[SealingRecipient],
    ) -> Result<Candidate> {
        let mut files = BTreeMap::new();
        for (path, content) in &self.files {
            let (path, content) = match is_secret(path) {
                true => secrets::seal(path, content, &self.trust, seal_to)?,
                false => (path.clone(), content.clone()),
            };
            ensure!(!files.contains_key(&path), "{path} is there both sealed and in the clear");
            files.insert(path, content);
        }
        Ok(Candidate::of_files(manifest, files)?)
    }
}

fn collect(folder: &Path, prefix: &str, files: &mut BTreeMap<String, Vec<u8>>) -> Result<()> {
    ensure!(prefix.matches('/').count() < MAX_DEPTH, "{prefix} is over {MAX_DEPTH} folders deep");
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        if files::is_leftover(&name) {
            continue;
        }
        if entry.path().is_dir() {
            collect(&entry.path(), &format!("{prefix}{name}/"), files)?;
        } else {
            ensure!(files.len() < MAX_FILES, "there are over {MAX_FILES} files");
            let content = files::read(&entry.path(), MAX_ARCHIVE_SIZE)?;
            files.insert(format!("{prefix}{name}"), tidy(content));
        }
    }
    Ok(())
}

/// Vendors' libraries are less forgiving of what editors do to text than we are.
pub fn tidy(content: Vec<u8>) -> Vec<u8> {
    match str::from_utf8(&content) {
        Ok(text) if !text.contains('\0') => {
            text.trim_start_matches('\u{feff}').replace("\r\n", "\n").into()
        }
        _ => content,
    }
}
