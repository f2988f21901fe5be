//! Settings as their author keeps them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Candidate, MAX_ARCHIVE_SIZE, Manifest};

use super::{CONFIG, SHEET, SealingRecipient, Sheet, TRUST, secrets};
use crate::files;

const MAX_FILES: usize = 1000;
const MAX_DEPTH: usize = 8;

pub struct Folder {
    pub sheet: Sheet,
    files: BTreeMap<String, Vec<u8>>,
}

impl Folder {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = || {
            let mut files = BTreeMap::new();
            collect(folder, "", &mut files)?;
            files.iter().try_for_each(|(path, content)| check(path, content))?;
            ensure!(files.keys().any(|path| own_path(path) == CONFIG), "there is no {CONFIG}");
            let (sheet, _) = super::parse(|path| files.get(path).map(Vec::as_slice))?;
            Ok(Self { sheet, files })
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
            let (path, content) = match secrets::is_secret(own_path(path)) {
                true => secrets::seal(path, content, seal_to)?,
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
        if name.starts_with(['.', '#']) || name.ends_with('~') {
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
fn tidy(content: Vec<u8>) -> Vec<u8> {
    match str::from_utf8(&content) {
        Ok(text) if !text.contains('\0') => {
            text.trim_start_matches('\u{feff}').replace("\r\n", "\n").into()
        }
        _ => content,
    }
}

fn check(path: &str, content: &[u8]) -> Result<()> {
    let own = own_path(path);
    ensure!(own == path || ![SHEET, TRUST].contains(&own), "{path}: a fleet has only one {own}");
    let is_private_key = memchr::memmem::find(content, b"PRIVATE KEY-----").is_some();
    ensure!(
        secrets::is_secret(own) || !is_private_key,
        "{path} holds a private key; move it into a folder named `secrets`"
    );
    if own == "secrets/environment" || own.ends_with("/worker.env") {
        // systemd would skip a bad line, and copy it into a log that operators read.
        for (line, number) in String::from_utf8_lossy(content).lines().map(str::trim).zip(1..) {
            let is_name = |name: &str| {
                name.starts_with(|c: char| !c.is_ascii_digit())
                    && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
            };
            let is_setting = line.split_once('=').is_some_and(|(name, _)| is_name(name.trim()));
            ensure!(
                is_setting || line.is_empty() || line.starts_with('#'),
                "{path}, line {number}: write NAME=value"
            );
        }
    }
    if let Some(name) = own.strip_prefix("network/") {
        ensure!(
            !name.contains('/') && (name.ends_with(".network") || name.ends_with(".netdev")),
            "{path}: `network` holds only systemd-networkd's .network and .netdev files"
        );
    }
    Ok(())
}

/// A path without the `nodes/NAME/` that confines it to one appliance.
fn own_path(path: &str) -> &str {
    path.strip_prefix("nodes/").and_then(|rest| rest.split_once('/')).map_or(path, |(_, own)| own)
}
