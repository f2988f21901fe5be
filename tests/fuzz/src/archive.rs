//! A bundle's wrapping: gzip, tar, `checksums.txt` and the signature files.
//!
//! The input is tried as it is, and as a tar file whose headers' checksums are put right.

use std::io::Read;
use std::sync::LazyLock;

use flate2::read::GzDecoder;
use kesbox_policy::{Expected, UnverifiedBundle};

use crate::support::{TRUST, accepted, gzip};

const BLOCK: usize = 512;

/// The only content that the trusted keys have signed here.
static GENUINE: LazyLock<UnverifiedBundle> = LazyLock::new(|| {
    UnverifiedBundle::read(include_bytes!("../seeds/archive/signed.tar.gz")).unwrap()
});

pub fn check(input: &[u8]) -> bool {
    check_archive(input) | check_archive(&gzip(&with_header_checksums(input)))
}

fn check_archive(archive: &[u8]) -> bool {
    let Some(bundle) = accepted(UnverifiedBundle::read(archive)) else { return false };
    let repacked = bundle.to_archive();
    assert_eq!(UnverifiedBundle::read(&repacked).unwrap(), bundle);
    assert_eq!(regular_files(archive), regular_files(&repacked), "a file goes unseen");

    let is_verified = accepted(TRUST.verify(&bundle, Expected::policy(Some("prod")))).is_some();
    assert!(!is_verified || bundle.candidate().files().eq(GENUINE.candidate().files()));
    is_verified
}

/// What someone who unpacks the archive to inspect it would find.
fn regular_files(archive: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut blocks = Vec::new();
    GzDecoder::new(archive).read_to_end(&mut blocks).unwrap();
    blocks.resize(blocks.len().next_multiple_of(BLOCK), 0);
    let mut tar = tar::Archive::new(&*blocks);
    tar.set_ignore_zeros(true);
    let mut files = Vec::new();
    for entry in tar.entries().unwrap() {
        let (mut entry, mut content) = (entry.unwrap(), Vec::new());
        if !entry.header().entry_type().is_dir() {
            entry.read_to_end(&mut content).unwrap();
            let path = entry.path_bytes();
            files.push((path.strip_prefix(b"./").unwrap_or(&path).to_vec(), content));
        }
    }
    files.sort();
    files
}

fn with_header_checksums(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.as_chunks_mut::<BLOCK>().0 {
        let mut header = tar::Header::from_byte_slice(block).clone();
        if header.as_ustar().is_some() || header.as_gnu().is_some() {
            header.set_cksum();
            *block = *header.as_bytes();
        }
    }
    tar
}
