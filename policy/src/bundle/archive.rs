//! The `.tar.gz` around a bundle's files. It is never extracted to disk.

use std::collections::BTreeMap;
use std::io::{self, Read};

use flate2::bufread::GzDecoder;
use flate2::{Compression, GzBuilder};
use tar::{EntryType, Header};

use super::Files;
use super::error::{BundleError, MAX_ARCHIVE_SIZE, MAX_ENTRIES, MAX_UNPACKED_SIZE};

/// What a tar header holds without extensions.
const MAX_PATH_LENGTH: usize = 100;

/// Packs files in path order, with no time, owner or other trace of the machine.
pub(super) fn pack(files: &BTreeMap<&str, &[u8]>) -> Vec<u8> {
    let write = || -> io::Result<Vec<u8>> {
        let mut tar = tar::Builder::new(GzBuilder::new().write(Vec::new(), Compression::new(6)));
        for (path, content) in files {
            let mut header = Header::new_ustar();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            tar.append_data(&mut header, path, *content)?;
        }
        tar.into_inner()?.finish()
    };
    write().expect("the paths were checked, and writing to memory cannot fail")
}

pub(super) fn unpack(archive: &[u8]) -> Result<Files, BundleError> {
    if archive.len() as u64 > MAX_ARCHIVE_SIZE {
        return Err(BundleError::TooLarge);
    }
    let mut inflated = GzDecoder::new(archive).take(MAX_UNPACKED_SIZE + 1);
    let files = read_entries(&mut inflated);
    // Whatever else went wrong was caused by the stream being cut at the limit.
    if inflated.limit() == 0 {
        return Err(BundleError::InflatesPastLimit);
    }
    let files = files?;
    if !inflated.into_inner().into_inner().is_empty() {
        return Err(BundleError::TrailingData);
    }
    Ok(files)
}

fn read_entries(inflated: impl Read) -> Result<Files, BundleError> {
    let mut tar = tar::Archive::new(inflated);
    let mut files = Files::new();
    for (index, entry) in tar.entries()?.enumerate() {
        if index == MAX_ENTRIES {
            return Err(BundleError::TooManyFiles);
        }
        let mut entry = entry?;
        let spelled = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        // `tar -C folder .` puts `./` before each path, and lists the folders.
        let path = spelled.strip_prefix("./").unwrap_or(&spelled);
        match entry.header().entry_type() {
            EntryType::Directory
                if entry.size() == 0 && matches!(path, "" | "policies/" | "signatures/") => {}
            EntryType::Regular if !is_plain_path(path) => {
                return Err(BundleError::UnsafePath(spelled));
            }
            EntryType::Regular => {
                let mut content = Vec::new();
                entry.read_to_end(&mut content)?;
                if files.insert(path.to_owned(), content).is_some() {
                    return Err(BundleError::RepeatedFile(path.to_owned()));
                }
            }
            _ => return Err(BundleError::NotRegularFile(spelled)),
        }
    }
    // Reading on checks gzip's CRC, and finds files hidden behind the end of the archive.
    let mut padding = Vec::new();
    tar.into_inner().read_to_end(&mut padding)?;
    if padding.iter().any(|&byte| byte != 0) { Err(BundleError::TrailingData) } else { Ok(files) }
}

pub(super) fn is_plain_path(path: &str) -> bool {
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    path.len() <= MAX_PATH_LENGTH && path.split('/').all(is_plain)
}
