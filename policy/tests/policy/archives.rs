//! What a bundle's archive must be, and each way in which it can be wrong.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use kesbox_policy::*;
use tar::{EntryType, Header};

use crate::support::*;

const POLICY: &str = "policies/app.json";

type Entries = Vec<(EntryType, String, Vec<u8>)>;

pub fn entries(archive: &[u8]) -> Entries {
    let mut tar = tar::Archive::new(GzDecoder::new(archive));
    let entries = tar.entries().unwrap().map(Result::unwrap).map(|mut entry| {
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        (entry.header().entry_type(), entry.path().unwrap().display().to_string(), content)
    });
    entries.collect()
}

fn tar(entries: &Entries) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, path, content) in entries {
        let mut header = Header::new_gnu();
        // Written directly, since the builder refuses the paths under test.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, &content[..]).unwrap();
    }
    tar.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn good() -> Vec<u8> {
    signed(candidate(&manifest(1))).to_archive()
}

fn verify(archive: &[u8]) -> Result<Digest, BundleError> {
    Ok(*trust().verify(&UnverifiedBundle::read(archive)?, PROD)?.digest())
}

fn edited(edit: impl FnOnce(&mut Entries)) -> Result<Digest, BundleError> {
    let mut entries = entries(&good());
    edit(&mut entries);
    verify(&gzip(&tar(&entries)))
}

fn with_entry(kind: EntryType, path: &str) -> BundleError {
    edited(|entries| entries.push((kind, path.into(), Vec::new()))).unwrap_err()
}

fn replace(entries: &mut Entries, path: &str, from: &str, to: &str) {
    let (.., content) = entries.iter_mut().find(|entry| entry.1 == path).unwrap();
    let text = String::from_utf8(content.clone()).unwrap();
    assert!(text.contains(from), "{text}");
    *content = text.replace(from, to).into();
}

/// Changes a file and mends `checksums.txt`, as a forger would.
fn forged(path: &str, from: &str, to: &str) -> BundleError {
    let hash = |entries: &Entries| {
        Digest::of(&entries.iter().find(|e| e.1 == path).unwrap().2).to_string()
    };
    let forge = |entries: &mut Entries| {
        let before = hash(entries);
        replace(entries, path, from, to);
        replace(entries, "checksums.txt", &before, &hash(entries));
    };
    edited(forge).unwrap_err()
}

#[test]
fn the_layout_is_the_documented_one() {
    let files = entries(&good());
    let paths = [
        "checksums.txt",
        "manifest.json",
        POLICY,
        "signatures/primary.sig",
        "signatures/secondary.sig",
    ];
    assert_eq!(Vec::from_iter(files.iter().map(|file| &file.1)), paths);
    let checksums = format!(
        "{} manifest.json\n{} {POLICY}\n",
        Digest::of(&files[1].2),
        Digest::of(&files[2].2)
    );
    assert_eq!(files[0].2, checksums.as_bytes());
    assert_eq!(verify(&good()), Ok(Digest::of(checksums.as_bytes())));
    let signature: serde_json::Value = serde_json::from_slice(&files[3].2).unwrap();
    assert_eq!([&signature["signer"], &signature["key_version"]], ["policy-bundle-primary", "v3"]);
}

/// A change here changes what users' CI has published for unchanged sources.
#[test]
fn the_bytes_are_the_same_on_every_machine() {
    let bundle = UnverifiedBundle::from(candidate(&manifest(1)));
    assert_eq!(
        bundle.digest().to_string(),
        "e31f158a98fd364c7d35bf5d35354b42efa50f76e67f0a717268bf5b28d33d12"
    );
    assert_eq!(
        Digest::of(&bundle.to_archive()).to_string(),
        "e545da5dc3618ad2a3a24fd207a55a69425e3417e40ffc47e21707be6b2b6813"
    );
}

#[test]
fn repacking_with_another_tool_keeps_the_signatures_valid() {
    let repacked = edited(|entries| {
        entries.reverse();
        entries.push((EntryType::Directory, "policies/".into(), Vec::new()));
        entries.push((EntryType::Directory, String::new(), Vec::new()));
        entries.iter_mut().for_each(|entry| entry.1.insert_str(0, "./"));
    });
    assert_eq!(repacked.unwrap(), verify(&good()).unwrap());
}

#[test]
fn a_changed_file_is_refused() {
    let changed = edited(|entries| replace(entries, POLICY, "secret", "public"));
    assert_eq!(changed, Err(BundleError::ChangedFile(POLICY.into())));
    for forgery in [
        forged(POLICY, "secret", "public"),
        forged("manifest.json", "\"version\": 1", "\"version\": 9"),
    ] {
        assert!(
            matches!(forgery, BundleError::Signature { fault: SignatureFault::Invalid(..), .. }),
            "{forgery}"
        );
    }
}

#[test]
fn an_added_file_is_refused() {
    for path in ["policies/extra.json", "signatures/third.sig", "README"] {
        assert_eq!(with_entry(EntryType::Regular, path), BundleError::AddedFile(path.into()));
    }
    let signed_too =
        Candidate::of_files(&manifest(1), [("run.sh".into(), Vec::new())].into()).unwrap();
    assert_eq!(
        verify(&signed(signed_too).to_archive()),
        Err(BundleError::ForeignFile("run.sh".into()))
    );
}

#[test]
fn a_missing_file_is_refused() {
    for path in [POLICY, "manifest.json", "checksums.txt"] {
        let without = edited(|entries| entries.retain(|entry| entry.1 != path));
        assert_eq!(without, Err(BundleError::MissingFile(path.into())));
    }
}

#[test]
fn a_repeated_file_is_refused() {
    for path in [POLICY, "./policies/app.json"] {
        assert_eq!(with_entry(EntryType::Regular, path), BundleError::RepeatedFile(POLICY.into()));
    }
}

#[test]
fn links_and_special_entries_are_refused() {
    for kind in [EntryType::Symlink, EntryType::Link, EntryType::Fifo, EntryType::Directory] {
        assert_eq!(
            with_entry(kind, "policies/x.json"),
            BundleError::NotRegularFile("policies/x.json".into())
        );
    }
}

#[test]
fn paths_that_leave_the_bundle_are_refused() {
    for path in ["../x", "policies/../manifest.json", "/etc/x", "policies//x.json", "a\nb", "a\\b"]
    {
        assert_eq!(with_entry(EntryType::Regular, path), BundleError::UnsafePath(path.into()));
        let built = Candidate::of_files(&manifest(1), [(path.into(), Vec::new())].into());
        assert_eq!(built.unwrap_err(), BundleError::UnsafePath(path.into()));
    }
}

#[test]
fn nothing_may_follow_the_archive() {
    let plain = tar(&entries(&good()));
    for archive in [gzip(&plain.repeat(2)), good().repeat(2)] {
        assert_eq!(verify(&archive), Err(BundleError::TrailingData));
    }
}

#[test]
fn size_limits_hold_packed_and_unpacked() {
    assert_eq!(verify(&vec![0; MAX_ARCHIVE_SIZE as usize + 1]), Err(BundleError::TooLarge));
    let zeros = vec![0; MAX_UNPACKED_SIZE as usize];
    // A long name is read whole before its entry appears, and padding belongs to no entry.
    for kind in [EntryType::Regular, EntryType::GNULongName] {
        let bomb = edited(|entries| entries.insert(0, (kind, "big".into(), zeros.clone())));
        assert_eq!(bomb, Err(BundleError::InflatesPastLimit));
    }
    let padded = gzip(&[tar(&entries(&good())), zeros].concat());
    assert_eq!(verify(&padded), Err(BundleError::InflatesPastLimit));
    let many = (0..MAX_POLICIES + 20).map(|n| (EntryType::Regular, format!("f{n}"), Vec::new()));
    assert_eq!(edited(|entries| entries.extend(many)), Err(BundleError::TooManyFiles));
}

#[test]
fn an_oversized_manifest_is_refused_before_it_is_parsed() {
    let long_list = format!("\"purge\": [{}\"a\"], \"kind\"", "\"a\",".repeat(1 << 18));
    let error = forged("manifest.json", "\"kind\"", &long_list).to_string();
    assert!(error.contains("manifest.json") && error.contains("over the limit"), "{error}");
}

#[test]
fn a_manifest_that_cannot_be_understood_is_refused() {
    assert_eq!(
        forged("manifest.json", "\"format\": 1", "\"format\": 2"),
        BundleError::UnknownFormat(2)
    );
    let unknown = forged("manifest.json", "\"kind\"", "\"\\u001b[2J\": 1, \"kind\"").to_string();
    assert!(unknown.contains(r"unknown field `\u{1b}[2J`"), "{unknown}");
    for (from, to, expected) in
        [("Ann", "Ann\\r", "author"), ("prod", "../x", "fleet"), ("n\": 1", "n\": 0", "version")]
    {
        let error = forged("manifest.json", from, to);
        assert!(
            matches!(error, BundleError::Manifest { field, .. } if field == expected),
            "{error}"
        );
    }
}

#[test]
fn no_truncation_or_flipped_bit_yields_other_content() {
    let (archive, digest) = (good(), verify(&good()).unwrap());
    for index in 0..archive.len() {
        assert!(UnverifiedBundle::read(&archive[..index]).is_err(), "cut at {index}");
        for bit in 0..8 {
            let mut flipped = archive.clone();
            flipped[index] ^= 1 << bit;
            // gzip's header has fields, such as the time, that carry no content.
            if UnverifiedBundle::read(&flipped).is_ok() {
                assert_eq!(verify(&flipped), Ok(digest), "bit {bit} of byte {index}");
            }
        }
    }
}
